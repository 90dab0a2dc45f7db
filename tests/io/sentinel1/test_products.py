import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
import torch

from speckle_runner.io.sentinel1.product import Product
from speckle_runner.io.sentinel1.source import open_product
from speckle_runner.io.source import Window
from speckle_runner.models import GammaProblem, Noise, Step
from speckle_runner.solvers.gamma.thermal_noise import solve_above_noise
from speckle_runner.studies.safe_product import SyntheticProduct

pytestmark = pytest.mark.usefixtures("disable_charts")

GRD = SyntheticProduct((96, 192), ("vh", "vv"))
SLC = SyntheticProduct((140, 96), swaths=("IW1", "IW2"), burst_rows=(0, 41, 80))
SEA = 0.002
"""About 3 dB below the thermal noise."""


def write_product(product=GRD, sigma0=0.1):
    return product.write(Path.cwd(), lambda rows, columns: sigma0)


def read_product(path, calibration="sigma0", swath=None, window=None):
    with open_product(Product(path), swath, calibration, False) as source:
        return source.read(0, window or Window.from_shape(source.shape))


def read_result(result, path, suffix=""):
    assert result.exit_code == 0, result.stderr
    return tifffile.imread(result.output_directory / "arrays" / f"{path.stem}{suffix}.tif")


def to_db(ratio):
    return 10 * np.log10(ratio)


@pytest.mark.parametrize(
    ("calibration", "factor"), [("sigma0", 1), ("gamma0", 0.9), ("beta0", 0.75)]
)
def test_calibration_divides_by_its_table(calibration, factor):
    path = write_product()
    power = tifffile.imread(next(path.glob("measurement/*vv*"))).astype(float) ** 2
    expected = power / (factor * GRD.compute_gain(np.arange(192))) ** 2
    np.testing.assert_allclose(read_product(path, calibration), expected, rtol=1e-5)
    np.testing.assert_allclose(read_product(path, "none"), power, rtol=1e-6)


def test_directory_manifest_and_archive_give_one_result(run_cli):
    path = write_product()
    archive = shutil.make_archive(f"zipped/{path.name}", "zip", ".", path.name)
    results = [
        run_cli(f"task=sar solver=lee input={name}")
        for name in (path, path / "manifest.safe", archive, ".", "zipped")
    ]
    for result in results:
        np.testing.assert_array_equal(read_result(result, path), read_result(results[0], path))
    with rasterio.open(results[0].output_directory / "arrays" / f"{path.stem}.tif") as dataset:
        assert dataset.descriptions == ("VV", "VH")
        assert dataset.tags()["CALIBRATION"] == "sigma0"
        points, crs = dataset.gcps
    assert crs == "EPSG:4326"
    assert (points[30].x, points[30].y) == pytest.approx(
        GRD.compute_coordinates(points[30].row, points[30].col)
    )
    report = (results[0].output_directory / "report.html").read_text()
    assert "(12.00000, 42.00000)" in report
    assert "<td>sigma0</td>" in report


@pytest.mark.parametrize(("solver", "has_azimuth_noise"), [("learned", True), ("lee", False)])
def test_sea_below_the_noise_floor_keeps_its_mean(run_cli, solver, has_azimuth_noise):
    path = write_product(SyntheticProduct((192, 192), has_azimuth_noise=has_azimuth_noise), SEA)
    u = read_result(run_cli(f"task=sar solver={solver} input={path}"), path)
    assert u.min() > 0
    for subswath in np.split(u, 3, axis=1):
        assert abs(to_db(subswath.mean() / SEA)) < 0.5
    kept = run_cli(f"task=sar solver=lee input={path} task.remove_thermal_noise=false")
    assert to_db(read_result(kept, path).mean() / SEA) > 4


@pytest.mark.parametrize(
    ("product", "suffix"),
    [
        (SyntheticProduct((64, 96), ("hh",), mode="EW"), ""),
        (SyntheticProduct((64, 96), ("hh",), ("EW5",), (0, 24), mode="EW"), "_EW5"),
        (SyntheticProduct((64, 96), mode="S3", has_azimuth_noise=False), ""),
        (SyntheticProduct((64, 96), swaths=("S3",), mode="S3"), "_S3"),
    ],
)
def test_extra_wide_and_stripmap_products_are_calibrated(run_cli, product, suffix):
    path = write_product(product, 0.01)
    u = read_result(run_cli(f"task=sar solver=lee input={path}"), path, suffix)
    assert np.nanmean(u) == pytest.approx(0.01, rel=0.1)


def test_coast_leaves_no_step_in_the_sea_at_a_subswath_border():
    expected = torch.where(torch.arange(64)[:, None] < 32, 100, 0.5).expand(64, 64)
    noise = torch.where(torch.arange(64) < 32, 1.0, 2.0).expand(64, 64)
    problem = GammaProblem(expected + noise, Noise(4.0), thermal_noise=noise)

    def average_rows(total):
        yield Step(1, total.f.mean(1, keepdim=True).expand_as(total.f))

    (step,) = solve_above_noise(problem, average_rows)
    torch.testing.assert_close(step.estimate[36:], expected[36:], rtol=0.02, atol=0)


def test_border_noise_is_masked_and_dark_sea_is_not(rng):
    path = write_product(SyntheticProduct((160, 192)), sigma0=0)
    numbers = tifffile.imread(file := next(path.glob("measurement/*")))
    expected = np.zeros(numbers.shape, bool)
    expected[:, :20] = expected[-9:] = True
    numbers[expected] = rng.integers(1, 20, expected.sum())
    numbers[:, :5] = 0
    tifffile.imwrite(file, numbers)
    mask = np.isnan(read_product(path))
    assert mask[expected].all()
    assert mask[~expected].mean() < 0.02
    window = Window(slice(70, 100), slice(10, 60))
    np.testing.assert_array_equal(np.isnan(read_product(path, window=window)), mask[window])


def test_bursts_are_merged_without_gaps_or_repeats(run_cli):
    path = SLC.write(Path.cwd(), lambda rows, columns: np.where(rows % 10 == 5, 1e4, 0.1))
    f = read_product(path, swath="IW2")
    assert f.shape == SLC.shape
    assert np.isnan(f).sum() == f.size - f[4:-4, 4:-4].size == f.size - np.isfinite(f).sum()
    assert list(np.flatnonzero(f[:, 4:-4].mean(1) > 100)) == list(range(5, 140, 10))
    result = run_cli(f"task=sar solver=lee input={path}")
    assert list(result.metrics.image) == [f"{path.stem}_IW1", f"{path.stem}_IW2"]
    with rasterio.open(result.output_directory / "arrays" / f"{path.stem}_IW1.tif") as dataset:
        for point in dataset.gcps[0]:
            assert (point.x, point.y) == pytest.approx(
                SLC.compute_coordinates(point.row, point.col)
            )


@pytest.mark.parametrize("override", ["task.swaths=[iw2]", "task.bbox=[12.014,41.99,12.02,41.995]"])
def test_swaths_are_selected_by_name_or_by_box(run_cli, override):
    path = write_product(SLC)
    result = run_cli(f"task=sar solver=lee input={path} {override}")
    assert list(result.metrics.image) == [f"{path.stem}_IW2"]
    assert np.nanmean(read_result(result, path, "_IW2")) == pytest.approx(0.1, rel=0.1)


@pytest.mark.parametrize(
    ("pattern", "action"),
    [
        ("annotation/calibration/calibration-*vh*", Path.unlink),
        ("annotation/calibration/noise-*vv*", Path.unlink),
        ("annotation/s1*vv*", lambda file: file.write_text("<root/>")),
        ("measurement/*vv*", lambda file: file.write_bytes(file.read_bytes()[:9000])),
    ],
)
def test_missing_or_corrupt_file_is_named(run_cli, pattern, action):
    path = write_product()
    action(file := next(path.glob(pattern)))
    result = run_cli(f"task=sar solver=lee input={path}")
    assert result.exit_code == 1
    assert file.name in result.stderr


def test_truncated_archive_fails_alone(run_cli):
    path = write_product()
    archive = Path(shutil.make_archive("part", "zip", ".", path.name))
    archive.write_bytes(archive.read_bytes()[:30_000])
    result = run_cli(f"task=sar solver=lee input=[part.zip,{path}]")
    assert list(result.metrics.status) == ["failed", "ok"]
    assert "part.zip: is truncated" in result.stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task=sar task.swaths=[IW1]", "since it is a GRD product"),
        ("task=sar task.domain=db", "task.domain=db: does not apply"),
        (
            "task=sar task.bbox=[3,4,5,6]",
            "outside the scene, whose corners are (12.00000, 42.00000)",
        ),
        ("task=series", "only task=sar reads"),
    ],
)
def test_inapplicable_settings_are_rejected(run_cli, overrides, message):
    assert message in run_cli(f"{overrides} input={write_product()}").stderr


def test_changed_measurement_is_not_resumed(run_cli):
    command = f"task=sar solver=lee input={(path := write_product())}"
    assert run_cli(command, output="out").exit_code == run_cli(command, output="out").exit_code == 0
    file = next(path.glob("measurement/*"))
    tifffile.imwrite(file, 2 * tifffile.imread(file))
    assert file.name in run_cli(command, output="out").stderr


def test_measurements_far_below_the_noise_table_are_a_poor_fit(run_cli):
    path = write_product(SLC)
    file = next(path.glob("measurement/*iw1*"))
    tifffile.imwrite(file, np.full_like(tifffile.imread(file), 2))
    metrics = run_cli(f"task=sar solver=lee input={path}").metrics
    assert list(metrics.status) == ["poor_fit", "ok"]
    assert "thermal noise" in metrics.reason[0]
