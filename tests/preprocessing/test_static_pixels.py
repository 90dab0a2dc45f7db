"""Constant areas and burned-in graphics are copied, and do not bias the speckle around them."""

import numpy as np
import pytest
import xarray as xr
from PIL import Image, ImageDraw

import speckle_runner as sr
from speckle_runner.preprocessing.static_pixels import StaticPixelDetector
from tests.support.speckle import draw_speckle

TISSUE = np.s_[30:94, 20:116]


def draw_frame(rng, background):
    """Return a B-mode frame with text and ticks beside it, and the mask of a cross over it."""
    frame = np.full((120, 150), background, "u1")
    frame[TISSUE] = (130 + 18 * np.log(draw_speckle(rng, 1, (64, 96)))).clip(1, 254)
    frame[30:94:8, 122:127] = 200
    cross_mask = np.zeros(frame.shape, bool)
    cross_mask[60, 55:66] = cross_mask[55:66, 60] = True
    frame[cross_mask] = 255
    image = Image.fromarray(frame)
    ImageDraw.Draw(image).text((6, 6), "ABD 3.5MHz G68 DR60", fill=255)
    ImageDraw.Draw(image).text((6, 103), "DEPTH 12.0cm", fill=150)
    return np.array(image), cross_mask


@pytest.mark.parametrize("background", [0, 16])
def test_graphics_and_background_are_unchanged(rng, background):
    frame, cross_mask = draw_frame(rng, background)
    actual = sr.despeckle(frame)
    outside_mask = np.ones(frame.shape, bool)
    outside_mask[TISSUE] = False
    np.testing.assert_allclose(actual[outside_mask], frame[outside_mask], atol=1)
    np.testing.assert_array_equal(actual[cross_mask], 255)
    tissue = actual[~outside_mask & ~cross_mask]
    assert tissue.mean() == pytest.approx(frame[TISSUE].mean(), abs=3)
    assert tissue.std() < 0.2 * frame[TISSUE].std()


@pytest.mark.parametrize(("text", "size", "level"), [("LIVER 12.5 cm", 11, 225), ("R", 20, 240)])
def test_anti_aliased_text_over_speckle_is_unchanged(rng, text, size, level):
    image = Image.fromarray(
        (130 + 18 * np.log(draw_speckle(rng, 1, (64, 112)))).clip(1).astype("u1")
    )
    coverage = Image.new("L", image.size)
    for target, fill in ((image, level), (coverage, 255)):
        ImageDraw.Draw(target).text((12, 8), text, fill=fill, font_size=size)
    frame, text_mask = np.array(image), np.array(coverage) > 64
    actual = sr.despeckle(frame, domain="log")
    assert np.mean(actual[text_mask] == frame[text_mask]) > 0.98
    assert actual[36:].std() < 0.2 * frame[36:].std()


@pytest.mark.parametrize(("width", "degrees"), [(8, 0), (5, 17), (4, 90), (30, 90)])
def test_bright_layers_are_not_text(rng, width, degrees):
    (rows, columns), angle = np.indices((96, 128)), np.radians(degrees)
    is_bright = (rows * np.cos(angle) + columns * np.sin(angle)) % (width + 20) < width
    levels = 90 + 80 * is_bright + 16 * np.log(draw_speckle(rng, 1, is_bright.shape))
    frame = levels.clip(1, 254).astype("u1")
    assert np.mean(sr.despeckle(frame, domain="log") == frame) < 0.01


def test_graphics_are_unchanged_in_a_series(rng):
    frames = np.array([draw_frame(rng, 0)[0] for _ in range(3)])
    np.testing.assert_array_equal(sr.despeckle_series(frames, "quegan")[:, :28], frames[:, :28])


@pytest.mark.parametrize(
    ("area", "level"), [(np.s_[:, :20], -80), (np.s_[20:27, 10:20], -80), (np.s_[:, 15:20], -3)]
)
def test_constant_area_is_copied_with_its_bounds(rng, area, level):
    values = 10 * np.log10(0.1 * draw_speckle(rng, 4, (48, 64)))
    values[area] = level
    result = sr.despeckle(values, domain="db", uncertainty=True)
    for actual in (result.estimate, *result.intervals):
        np.testing.assert_array_equal(actual[area], level)
    assert abs(result.estimate[:, 20:24] + 10).mean() < 0.5


@pytest.mark.parametrize("zoom", [1, 6, 16])
def test_upsampled_speckle_is_not_static(rng, zoom):
    values = np.kron(draw_speckle(rng, 4, (24, 24)), np.ones((zoom, zoom)))
    assert not StaticPixelDetector.from_samples([values]).compute_mask(values).any()


def test_result_is_independent_of_the_tiles(rng, set_tile_size):
    frame, _ = draw_frame(rng, 0)
    expected = sr.despeckle(frame, "lee")
    set_tile_size(32)
    np.testing.assert_allclose(sr.despeckle(frame, "lee"), expected, atol=2)


def test_lazy_oversampled_scene_equals_the_eager_one(rng, set_tile_size):
    values = np.kron(draw_speckle(rng, 4, (24, 96)), np.ones((4, 4)))
    scene = xr.DataArray(values, dims=("y", "x"))
    expected = sr.despeckle(scene, "lee", domain="intensity")
    set_tile_size(64)
    actual = sr.despeckle(scene.chunk(x=100), "lee", domain="intensity")
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
