"""The 3-D mode, `task.volume=true`."""

import numpy as np
import pytest
import xarray as xr
from scipy import ndimage

import speckle_runner as sr
from speckle_runner.solvers.gamma import volume
from tests.support.speckle import draw_speckle

SHAPE = (7, 40, 48)


def draw_amplitude(rng, widths):
    field = ndimage.gaussian_filter(rng.normal(size=SHAPE), widths, mode="wrap")
    return 0.4 * np.exp(0.35 * field / field.std())


def compute_gain_db(amplitude, speckle):
    separate, joint = (
        sr.despeckle(amplitude * np.sqrt(speckle), domain="amplitude", band_axis=0, volume=is_joint)
        for is_joint in (False, True)
    )
    return 10 * np.log10(np.mean((separate - amplitude) ** 2) / np.mean((joint - amplitude) ** 2))


def test_neighbouring_slices_reduce_the_error(rng):
    assert compute_gain_db(draw_amplitude(rng, 3), draw_speckle(rng, 1, SHAPE)) > 1


def test_unrelated_slices_do_not_leak(rng):
    amplitude = draw_amplitude(rng, (0, 3, 3)) ** 2
    assert compute_gain_db(amplitude, draw_speckle(rng, 4, SHAPE)) > -0.3


def test_repeated_speckle_is_not_counted_as_looks(rng):
    amplitude = draw_amplitude(rng, (99, 3, 3))
    assert compute_gain_db(amplitude, draw_speckle(rng, 2, SHAPE[1:])) > -0.3


def test_nodata_and_tiles_do_not_change_the_result(rng, set_tile_size):
    f = draw_speckle(rng, 4, (5, 24, 150))
    f[2, :, :10] = f[4] = np.nan
    options = {"domain": "intensity", "volume": True}
    expected = sr.despeckle(f, "lee", **options)
    np.testing.assert_array_equal(np.isnan(expected), np.isnan(f))
    assert np.nanmean(expected[1, :, :10]) == pytest.approx(1, abs=0.1)
    set_tile_size(48)
    lazy = xr.DataArray(f, dims=("z", "y", "x")).chunk(z=1)
    for values in (f, lazy):
        np.testing.assert_allclose(sr.despeckle(values, "lee", **options), expected, rtol=0.05)


def test_each_slice_is_solved_alone_once_and_few_are_cached(rng, monkeypatch, run_cli):
    cache_sizes, solve_alone, update_cache = [], volume._solve_alone, volume._update_cache
    solved = []

    def record_cache_size(problem, *arguments):
        slices = update_cache(problem, *arguments)
        cache_sizes.append(len(problem.cache))
        return slices

    monkeypatch.setattr(volume, "_update_cache", record_cache_size)
    monkeypatch.setattr(volume, "_solve_alone", lambda *a: solved.append(1) or solve_alone(*a))
    np.save("cube.npy", draw_speckle(rng, 4, (16, 16, 16)))
    result = run_cli("task=sar solver=lee input=cube.npy task.volume=true task.domain=intensity")
    assert result.load_array("cube").std() < 0.1
    assert (len(solved), max(cache_sizes)) == (16, 2 * volume.RADIUS + 1)


def test_leading_axis_separates_volumes(rng):
    f = draw_speckle(rng, 4, (2, 3, 36, 40))
    options = {"domain": "intensity", "volume": True}
    np.testing.assert_array_equal(
        sr.despeckle(f, "lee", **options)[1], sr.despeckle(f[1], "lee", **options)
    )


def test_series_rejects_volume():
    with pytest.raises(sr.ParameterError, match="volume"):
        sr.Series(volume=True)


def test_log_compressed_slices_keep_their_levels_and_a_blank_slice_its_text(rng):
    means = np.array([0, 70, 110, 150, 190])[:, None, None]
    levels = (means + 16 * np.log(draw_speckle(rng, 1, (5, 48, 48)))).clip(0, 255).astype("u1")
    levels[0] = 0
    levels[0, 10:20:3, 10:30] = 255
    actual = sr.despeckle(levels, domain="log", volume=True)
    np.testing.assert_array_equal(actual[0], levels[0])
    np.testing.assert_allclose(actual.mean((1, 2)), levels.mean((1, 2)), atol=3)
