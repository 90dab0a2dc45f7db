"""Reading and validation of multilook measurement files."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.io import savemat

import speckle_runner as sr


@pytest.fixture
def arrays(image):
    return sr.simulate(image, sr.Ormm(block=8, L=12))


def reconstruct_file(run_cli, name, solver="average"):
    result = run_cli(f"task=multilook solver={solver} input={name}")
    assert result.exit_code == 0, result.stderr
    return result.load_array(Path(name).stem)


@pytest.mark.parametrize(
    "overrides",
    [
        "task=ormm",
        "task=ormm task.complex=true task.sigma_z=0.1",
        "task=ormm task.block=64",
        "task=brmm",
    ],
)
@pytest.mark.parametrize("solver", ["auto", "dipm3 solver.T=2 solver.T_inner=5"])
def test_saved_measurements_reproduce_simulation_at_any_scale(
    run_cli, image_path, overrides, solver
):
    if "block" in overrides and "dip" in solver:
        overrides = "task=grmm task.block=16"
    simulated = run_cli(f"{overrides} solver={solver} images={image_path} save_measurements=true")
    saved = dict(np.load(simulated.output_directory / "measurements" / "photo.npz"))
    np.savez("scaled.npz", **saved | {"y": 1e4 * saved["y"], "sigma_z": 1e4 * saved["sigma_z"]})
    np.testing.assert_allclose(
        reconstruct_file(run_cli, "scaled.npz", solver) / 1e4,
        simulated.load_array("photo"),
        atol=2e-3,
    )


def test_result_is_independent_of_byte_order_and_memory_order(run_cli, arrays):
    np.savez("clean.npz", **arrays)
    converted = {
        name: np.asfortranarray(arrays[name].astype(">f8")) for name in ("y", "A", "image_shape")
    }
    np.savez_compressed("converted.npz", **converted)
    Path("converted.npz").rename("converted.NPZ")
    np.testing.assert_allclose(
        reconstruct_file(run_cli, "converted.NPZ"),
        reconstruct_file(run_cli, "clean.npz"),
        atol=1e-5,
    )


def save_v73(name, arrays):
    with h5py.File(name, "w", userblock_size=512) as file:
        for key, value in arrays.items():
            is_text = isinstance(value, str)
            data = np.array([[ord(value)]], np.uint16) if is_text else np.atleast_2d(value).T
            file.create_dataset(key, data=data).attrs["MATLAB_class"] = np.bytes_(
                "char" if is_text else "double"
            )
    with Path(name).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.mark.parametrize("save", [savemat, save_v73])
def test_matlab_file_with_column_major_blocks_is_read(run_cli, arrays, save):
    column_major_matrix = arrays["A"].reshape(-1, 8, 8).transpose(0, 2, 1).reshape(-1, 64)
    save(
        "scan.mat",
        {
            "y": 2 * arrays["y"],
            "A": column_major_matrix,
            "order": "F",
            "image_shape": [64.0, 64.0],
            "sigma_w": 2.0,
        },
    )
    np.testing.assert_allclose(
        reconstruct_file(run_cli, "scan.mat"), sr.reconstruct(arrays, "average"), atol=1e-5
    )


def test_matlab_file_without_order_is_rejected(run_cli, arrays):
    savemat("scan.mat", {name: arrays[name] for name in ("y", "A", "image_shape")})
    assert "order" in run_cli("task=multilook input=scan.mat").stderr


@pytest.mark.parametrize(
    ("modify_arrays", "message"),
    [
        (lambda a: {"y": a["y"][1:]}, "y has shape"),
        (lambda a: {"y": a["y"].swapaxes(1, 2)}, "y has shape"),
        (lambda a: {"y": a["y"] * np.nan}, "NaN"),
        (lambda a: {"A": a["A"][:, 1:]}, "square block"),
        (lambda a: {"A": 0 * a["A"]}, "all zeros"),
        (lambda a: {"A": 1j * a["A"]}, "phase"),
        (lambda a: {"image_shape": [10**9, 10**9]}, "image_shape"),
        (lambda a: {"sigma_z": -1}, "sigma_z"),
        (lambda a: {"y": np.array([{}], object)}, "cannot be read"),
    ],
)
def test_invalid_array_is_rejected_with_file_name(run_cli, arrays, modify_arrays, message):
    np.savez("bad.npz", **arrays | modify_arrays(arrays))
    result = run_cli("task=multilook input=bad.npz")
    assert result.exit_code == 1
    assert message in result.metrics.reason[0]
    assert "bad.npz" in result.metrics.reason[0]


def test_duplicate_rows_do_not_change_estimate(arrays):
    doubled = {"y": np.tile(arrays["y"], (1, 2, 1)), "A": np.tile(arrays["A"], (2, 1))}
    np.testing.assert_allclose(sr.reconstruct(arrays | doubled), sr.reconstruct(arrays), atol=2e-3)


def test_reference_adds_scores_without_changing_estimate(run_cli, arrays, image_path):
    np.savez("scan.npz", **arrays)
    scored = run_cli(f"task=multilook input=scan.npz reference={image_path}")
    assert scored.metrics.psnr[0] > 18
    np.testing.assert_array_equal(
        scored.load_array("scan"), reconstruct_file(run_cli, "scan.npz", "auto")
    )
