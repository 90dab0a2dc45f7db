"""Holograms from camera frames: demodulation, focusing, files and errors."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import speckle_runner as sr
from speckle_runner.datasets.builtin import load_camera
from speckle_runner.preprocessing.holography.focusing import focus_frames
from speckle_runner.studies.camera_frames import (
    OPTICS,
    PITCH,
    WAVELENGTH,
    record_frame,
    simulate_defocused_field,
    simulate_lensless_field,
)

OPTICS_KEYS = f"task=holography task.wavelength={WAVELENGTH} task.pixel_pitch={PITCH}"


@pytest.fixture
def scene():
    return load_camera().clip(0.02)


def compute_coherence(first, second):
    return np.corrcoef(abs(first).ravel(), abs(second).ravel())[0, 1]


@pytest.mark.parametrize("carrier", [(0.25, 0.25), (-0.375, 0.25), (0, 0.375)])
@pytest.mark.parametrize("given_distance", [None, 0.006])
def test_angular_spectrum_recovers_defocused_field(scene, rng, carrier, given_distance):
    expected, on_sensor = simulate_defocused_field(scene, 0.006, 0.22, rng)
    settings = sr.Holography(**OPTICS, distance=given_distance)
    hologram = focus_frames(record_frame(on_sensor, carrier, rng)[None], settings)
    assert hologram.propagation == "angular_spectrum"
    assert hologram.distance == pytest.approx(0.006, abs=8e-4)
    assert compute_coherence(hologram.arrays["y"], expected) > 0.9
    assert hologram.arrays["sigma_z"] == pytest.approx(1.04, rel=0.1)


@pytest.mark.parametrize(("distance", "carrier"), [(0.06, (0.25, 0.25)), (0.2, (-0.3, 0.2))])
def test_fresnel_transform_focuses_lensless_hologram(scene, rng, distance, carrier):
    _, on_sensor = simulate_lensless_field(scene[::4, ::4], distance, 256, rng)
    hologram = focus_frames(record_frame(on_sensor, carrier, rng)[None], sr.Holography(**OPTICS))
    assert hologram.propagation == "fresnel"
    assert hologram.distance == pytest.approx(distance, rel=0.06)
    assert hologram.pixel_size[0] == pytest.approx(WAVELENGTH * hologram.distance / (256 * PITCH))


@pytest.mark.parametrize("sign", [1, -1])
def test_phase_shifted_sets_are_looks(scene, rng, sign):
    degrees = [0, 100, 250]
    fields = [simulate_lensless_field(scene[::4, ::4], 0.02, 80, rng) for _ in range(2)]
    frames = [
        record_frame(on_sensor, (0, 0), rng, sign * phase)
        for _, on_sensor in fields
        for phase in np.radians(degrees)
    ]
    settings = sr.Holography(**OPTICS, distance=0.02, phase_shifts=degrees)
    looks = focus_frames(np.stack(frames), settings).arrays["y"]
    for look, (expected, _) in zip(looks, fields, strict=True):
        assert compute_coherence(look, expected) > 0.98


def test_command_saves_field_and_geometry_and_matches_api(run_cli, scene, rng):
    fields = [simulate_lensless_field(scene[::8, ::8], 0.04, 128, rng)[1] for _ in range(2)]
    frames = np.stack([record_frame(field, (0.25, 0.25), rng) for field in fields])
    tifffile.imwrite("frames.tif", frames, photometric="minisblack")
    result = run_cli(f"{OPTICS_KEYS} input=frames.tif")
    row, amplitude = result.metrics.iloc[0], result.load_array("frames")
    assert (row.status, row.looks) == ("ok", 2)
    assert row.distance == pytest.approx(0.04, rel=0.06)
    assert row.pixel_width == pytest.approx(WAVELENGTH * row.distance / (128 * PITCH), rel=1e-3)
    field = np.load(result.output_directory / "field" / "frames.npy")
    assert (field.shape, field.dtype) == ((2, *amplitude.shape), np.complex64)
    matlab_frames = np.moveaxis(frames, 0, -1)
    np.testing.assert_allclose(sr.reconstruct({"y": matlab_frames}, **OPTICS), amplitude, 1e-3)


def test_frame_without_optics_names_the_keys(run_cli, rng):
    Image.fromarray(rng.integers(0, 255, (64, 64), np.uint8)).save("frame.bmp")
    reason = run_cli("task=holography input=frame.bmp").metrics.reason[0]
    assert "task.wavelength and task.pixel_pitch" in reason


def test_frames_without_fringes_are_rejected(scene, rng):
    _, field = simulate_defocused_field(scene, 0.003, 0.4, rng)
    for frame in (scene, abs(field) ** 2, record_frame(field, (0, 0), rng), np.ones((64, 64))):
        with pytest.raises(sr.ModelMismatchError, match="no off-axis fringes"):
            sr.reconstruct({"y": frame}, **OPTICS)


def test_object_of_low_contrast_is_focused(scene, rng):
    _, field = simulate_defocused_field(0.3 + 0.6 * scene, 0.008, 0.28, rng)
    hologram = focus_frames(record_frame(field, (-0.31, 0.22), rng)[None], sr.Holography(**OPTICS))
    assert hologram.distance == pytest.approx(0.008, abs=2.5e-3)


def test_profile_of_the_reference_does_not_bias_the_focus(scene, rng):
    _, field = simulate_defocused_field(scene, 0.008, 0.28, rng)
    profile = np.exp(-(np.linspace(-1, 1, len(scene)) ** 2))
    frame = np.outer(profile, profile) * record_frame(field, (0.27, -0.24), rng)
    hologram = focus_frames(frame[None], sr.Holography(**OPTICS))
    assert hologram.distance == pytest.approx(0.008, abs=8e-4)


def test_distance_in_millimetres_is_rejected_but_another_plane_is_not(scene, rng):
    _, field = simulate_lensless_field(scene[::8, ::8], 0.05, 128, rng)
    frames = record_frame(field, (0.25, 0.25), rng)[None]
    with pytest.raises(sr.ParameterError, match=r"distance=50.*metres.*distance=0\.0[45]"):
        focus_frames(frames, sr.Holography(**OPTICS, distance=50))
    assert focus_frames(frames, sr.Holography(**OPTICS, distance=0.1)).distance == 0.1


def test_featureless_object_has_no_focus(rng):
    _, field = simulate_defocused_field(np.ones((128, 128)), 0.003, 0.3, rng)
    with pytest.raises(sr.ModelMismatchError, match=r"no focus found.*distance"):
        sr.reconstruct({"y": record_frame(field, (0.25, 0.25), rng)}, **OPTICS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wavelength": 633}, "wavelength=633: must be in metres"),
        ({"wavelength": 633e-6}, "must be in metres"),
        ({"pixel_pitch": 5e-3}, "pixel_pitch=0.005: must be in metres"),
        ({"pixel_pitch": None}, "pixel_pitch=None"),
        ({"pixel_pitch": 5e-8, "phase_shifts": [0, 90, 180]}, "cannot form these fringes"),
        ({"distance": -1}, "zero or positive"),
        ({"phase_shifts": [0, 2.09, 4.19]}, "in degrees"),
        ({"phase_shifts": [0, 90, 180, 270]}, "frame count 3"),
    ],
)
def test_invalid_optics_are_rejected(rng, options, message):
    with pytest.raises(sr.ParameterError, match=message):
        sr.reconstruct({"y": rng.random((3, 64, 64))}, **OPTICS | options)
