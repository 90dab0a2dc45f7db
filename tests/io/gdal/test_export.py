from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from affine import Affine
from rasterio import warp

from speckle_runner.studies.safe_product import SyntheticProduct
from speckle_runner.version import VERSION

pytestmark = pytest.mark.usefixtures("disable_charts")

COMMAND = "task=sar solver=lee task.L=4"


def write_scene(rng, name="s.tif", shape=(64, 96), bands=("Sigma0_VV_intensity",), east=0):
    values = rng.gamma(4, 0.025, (len(bands), *shape)).astype(np.float32)
    values[..., :20] = 0
    transform = Affine(10, 0, 500_000 + east, 0, -10, 4_650_000)
    profile = {"crs": "EPSG:32633", "transform": transform, "dtype": "float32"}
    with rasterio.open(name, "w", "GTiff", *shape[::-1], len(bands), **profile) as dataset:
        dataset.write(values)
        dataset.descriptions = bands


def open_result(result, name="s", directory="arrays"):
    assert result.exit_code == 0, result.stderr
    return rasterio.open(result.output_directory / directory / f"{name}.tif")


def test_result_is_a_tagged_cog_that_tifffile_reads(rng, run_cli):
    write_scene(rng, shape=(40, 1100), bands=("VV", "VH"))
    command = f"{COMMAND} input=s.tif task.domain=intensity"
    with (
        open_result(run_cli(command)) as cog,
        open_result(run_cli(f"{command} cog=false")) as plain,
    ):
        structure = cog.tags(ns="IMAGE_STRUCTURE")
        assert (structure["LAYOUT"], structure["COMPRESSION"]) == ("COG", "DEFLATE")
        assert "PREDICTOR" not in structure
        assert (cog.overviews(1), plain.overviews(1)) == ([2, 4], [])
        np.testing.assert_array_equal(tifffile.imread(cog.name), plain.read())
        tags = [cog.tags()[f"SPECKLE_RUNNER_{key}"] for key in ("VERSION", "SOLVER", "LOOKS")]
        assert tags == [VERSION, "lee", "4,4"]
        assert [path.name for path in Path(cog.name).parent.iterdir()] == ["s.tif"]


def test_output_domain_converts_values_names_and_nodata(rng, run_cli):
    write_scene(rng)
    command = f"{COMMAND} input=s.tif"
    with open_result(run_cli(command)) as dataset:
        intensity = dataset.read(1, masked=True).filled(np.nan)
    with open_result(run_cli(f"{command} task.output_domain=amplitude")) as dataset:
        np.testing.assert_allclose(dataset.read(1) ** 2, intensity, rtol=1e-5)
    for dtype in ("float32", "int16"):
        result = run_cli(f"{command} task.output_domain=db task.output_dtype={dtype}")
        with open_result(result) as dataset:
            assert (*dataset.dtypes, *dataset.units) == (dtype, "dB")
            assert dataset.descriptions == ("Sigma0_VV_db",)
            values = dataset.read(1, masked=True).astype(float).filled(np.nan) * dataset.scales[0]
        np.testing.assert_allclose(values, 10 * np.log10(intensity), atol=0.0051)


def test_output_domain_applies_to_scaled_arrays_and_their_bounds(rng, run_cli):
    np.save("s.npy", 100 * np.log10(rng.gamma(4, 0.025, (48, 48))))
    options = "task.domain=db task.scale=0.1 task.output_domain=intensity uncertainty=true"
    result = run_cli(f"task=sar input=s.npy {options}")
    u, (lower, upper) = (
        result.load_array("s"),
        np.load(result.output_directory / "uncertainty/s.npy"),
    )
    assert u.mean() == pytest.approx(0.1, rel=0.05)
    assert ((lower > 0) & (lower < u) & (u < upper)).all()


def test_bbox_selects_the_matching_window(rng, run_cli):
    write_scene(rng)
    bounds = (500_300, 4_649_500, 500_800, 4_649_900)
    with open_result(run_cli(f"{COMMAND} input=s.tif task.window=[30,10,50,40]")) as dataset:
        expected = dataset.read()
    inset = warp.transform_bounds("EPSG:32633", "EPSG:4326", *np.add(bounds, (3, 3, -3, -3)))
    for box, crs in ((bounds, "EPSG:32633"), (inset, "null")):
        result = run_cli(f"{COMMAND} input=s.tif task.bbox_crs={crs}", f"task.bbox={list(box)}")
        with open_result(result) as dataset:
            assert dataset.bounds == bounds
            np.testing.assert_array_equal(dataset.read(), expected)
        assert result.metrics.window[0] == "[30,10,50,40]"


def test_bbox_applies_to_the_common_grid_of_a_series(rng, run_cli):
    for name, east in (("a", 100), ("b", 0), ("c", 0)):
        write_scene(rng, f"{name}.tif", east=east)
    bounds = (500_400, 4_649_500, 500_900, 4_649_900)
    command = "task=series solver=quegan input=[a.tif,b.tif,c.tif] task.bbox_crs=EPSG:32633"
    result = run_cli(command, f"task.bbox={list(bounds)}")
    for name in "abc":
        with open_result(result, name) as dataset:
            assert dataset.bounds == bounds


def test_bbox_applies_to_polarimetric_scenes(rng, run_cli):
    write_scene(rng, bands=("C11", "C12_real", "C12_imag", "C22"))
    with rasterio.open("s.tif", "r+") as dataset:
        dataset.write(dataset.read((2, 3)) / 100, (2, 3))
    bounds = (500_400, 4_649_500, 500_900, 4_649_900)
    command = "task=polsar solver=boxcar input=s.tif task.bbox_crs=EPSG:32633"
    with open_result(run_cli(command, f"task.bbox={list(bounds)}")) as dataset:
        assert dataset.bounds == bounds


@pytest.mark.parametrize("longitude", [12.0, 179.995])
@pytest.mark.parametrize("crs", ["utm", "EPSG:4326"])
def test_target_keeps_its_coordinates_when_cropped_and_warped(run_cli, longitude, crs):
    product = SyntheticProduct((128, 128), origin=(longitude, 42.0))
    path = product.write(
        Path.cwd(), lambda rows, columns: 0.1 + 900 * ((rows == 70) & (columns == 60))
    )
    x, y = product.compute_coordinates(70.5, 60.5)
    west, east = ((x + offset + 180) % 360 - 180 for offset in (-0.003, 0.002))
    bbox = f"task.bbox={[west, y - 0.002, east, y + 0.003]}"
    with open_result(
        run_cli(f"{COMMAND} input={path} task.output_crs={crs}", bbox), path.stem
    ) as dataset:
        values = dataset.read(1)
        assert max(values.shape) < 100
        assert dataset.res[0] == pytest.approx(10 if crs == "utm" else 1e-4, rel=0.11)
        peak = dataset.xy(*np.unravel_index(np.nanargmax(values), values.shape))
        (peak_x,), (peak_y,) = warp.transform(dataset.crs, "EPSG:4326", peak[:1], peak[1:])
    assert (peak_x % 360, peak_y) == pytest.approx((x % 360, y), abs=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("input=s.tif task.bbox=[1,2,3,4]", "is outside the scene"),
        ("input=s.tif task.bbox=[3,2,1,4]", "west < east"),
        ("input=s.tif task.bbox=[500000,4649000,501000,4650000]", "unless task.bbox_crs"),
        ("input=s.tif task.bbox=[1,2,3,4] task.window=[0,0,9,9]", "null if task.window"),
        ("input=s.tif task.output_crs=nowhere", "must be a CRS"),
        ("input=s.tif task.output_crs=EPSG:4326 task.output_pixel_size=10", "unit is the degree"),
        ("input=s.tif task.output_pixel_size=0.0001", "unit is the metre"),
        ("input=s.tif task.output_dtype=int16", "unless task.output_domain=db"),
        ("input=s.tif task.calibration=gamma0", "only to a Sentinel-1"),
        ("input=s.npy task.bbox=[1,2,3,4]", "use task.window"),
        ("input=s.npy task.output_crs=utm", "requires a GeoTIFF result"),
    ],
)
def test_invalid_map_settings_are_named(rng, run_cli, overrides, message):
    write_scene(rng)
    np.save("s.npy", rng.gamma(4, 1, (32, 32)))
    result = run_cli(f"{COMMAND} task.domain=intensity {overrides}")
    assert message in result.stderr
    assert not list(result.output_directory.glob("arrays/*"))
