import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp
from rasterio.rpc import RPC

import speckle_runner as sr
from speckle_runner.io.gdal.geotiff_sink import GeoTiffSink
from tests.support.scenes import GEOREFERENCING, write_raster


@pytest.fixture
def intensity(image, rng):
    return ((0.1 + image) ** 2 * rng.gamma(4, 0.25, image.shape) / 20).astype(np.float32)


@pytest.fixture
def despeckle(run_cli):
    def despeckle_raster(name, overrides=""):
        result = run_cli(f"task=sar input={name} {overrides}")
        assert result.exit_code == 0, result.stderr
        return rasterio.open(result.output_directory / "arrays" / f"{Path(name).stem}.tif")

    return despeckle_raster


def test_all_domains_give_the_same_result(despeckle, intensity):
    write_raster("i.tif", intensity)
    write_raster("a.tif", np.sqrt(intensity))
    write_raster("d.tif", 10 * np.log10(intensity))
    write_raster("c.tif", np.sqrt(intensity) * np.complex64(0.6 + 0.8j))
    expected = 10 * np.log10(despeckle("i.tif", "task.domain=intensity").read(1))
    for actual in (
        20 * np.log10(despeckle("a.tif", "task.domain=amplitude").read(1)),
        despeckle("d.tif").read(1),
    ):
        np.testing.assert_allclose(actual, expected, atol=0.01)
    one_look = 10 * np.log10(despeckle("i.tif", "task.domain=intensity task.L=1").read(1))
    np.testing.assert_allclose(20 * np.log10(despeckle("c.tif").read(1)), one_look, atol=0.01)


@pytest.mark.parametrize(
    ("driver", "name"), [("COG", "s.TIFF"), ("ENVI", "s.img"), ("VRT", "s.vrt")]
)
def test_formats_give_the_same_result_and_keep_georeferencing(despeckle, intensity, driver, name):
    from rasterio.shutil import copy

    write_raster("plain.tif", (3000 * np.sqrt(intensity)).astype(np.uint16))
    copy("plain.tif", name, driver=driver)
    result = despeckle(name)
    np.testing.assert_array_equal(result.read(), despeckle("plain.tif").read())
    assert (result.crs.to_epsg(), result.transform) == (32633, GEOREFERENCING["transform"])


def test_window_of_complex_integers_shifts_control_points_and_rpcs(despeckle, rng):
    field = np.rint(100 * rng.standard_normal((64, 128))).view(complex)
    points = [GroundControlPoint(r, c, 10 + c / 99, 50 - r / 99) for r in (0, 64) for c in (0, 64)]
    ones = [1.0] + [0.0] * 19
    rpcs = RPC(0, 1, 50, 1, ones, ones, 32, 32, 10, 1, ones, ones, 32, 32)
    write_raster(
        "slc.tif",
        field,
        dtype="complex_int16",
        georeferencing={"gcps": points, "crs": "EPSG:4326", "rpcs": rpcs},
    )
    result = despeckle("slc.tif", "task.window=[8,16,48,40]")
    assert result.shape == (40, 48)
    assert (result.gcps[0][0].row, result.gcps[0][0].col, result.gcps[0][0].x) == (-16, -8, 10)
    assert (result.rpcs.line_off, result.rpcs.samp_off) == (16, 24)
    assert np.mean(result.read(1) ** 2) == pytest.approx(
        np.mean(abs(field[16:56, 8:56]) ** 2), rel=0.02
    )


def test_noise_is_estimated_per_band_and_angles_are_copied(run_cli, rng):
    angle = np.tile(np.linspace(30, 31, 96), (96, 1))
    bands = [rng.gamma(looks, 0.1 / looks, (96, 96)) for looks in (2, 12)]
    write_raster(
        "s.tif", *bands, angle, angle, attributes={"descriptions": ("VV", "VH", "angle", "")}
    )
    result = run_cli("task=sar input=s.tif task.domain=intensity")
    assert result.metrics.looks[0] == pytest.approx(2, rel=0.2)
    assert result.metrics.looks_band2[0] == pytest.approx(12, rel=0.2)
    assert result.metrics.enl_after[0] > 30 * result.metrics.enl_before[0]
    assert result.metrics.ratio_mean[0] == pytest.approx(1, abs=0.03)
    with rasterio.open(result.output_directory / "arrays" / "s.tif") as file:
        assert file.descriptions[:3] == ("VV", "VH", "angle")
        assert file.tags()["MISSION"] == "S1A"
        np.testing.assert_allclose(file.read((3, 4)), [angle, angle], rtol=1e-6)


def test_file_scale_and_task_scale_are_equivalent(despeckle, intensity):
    tenths = np.rint(100 * np.log10(intensity)).astype(np.int16)
    write_raster("given.tif", tenths)
    write_raster("stored.tif", tenths + 50, attributes={"scales": (0.1,), "offsets": (-5,)})
    given = despeckle("given.tif", "task.scale=0.1").read(1)
    np.testing.assert_allclose(given / 10, despeckle("stored.tif").read(1), atol=0.01)


@pytest.mark.parametrize("solver", ["learned", "bcd_log", "bcd", "lee"])
@pytest.mark.parametrize("nodata_type", ["tag", "nan", "mask", "alpha", "zeros"])
def test_nodata_is_preserved_and_does_not_bias_neighbours(despeckle, rng, solver, nodata_type):
    f = rng.gamma(4, 0.25, (96, 64)).astype(np.float32)
    f[:, :20] = {"tag": -9999, "nan": np.nan, "zeros": 0}.get(nodata_type, 1e-3)
    f[50, 50] = 0
    valid_mask = np.tile(np.arange(64) >= 20, (96, 1))
    if nodata_type == "alpha":
        write_raster(
            "s.tif",
            f,
            255 * valid_mask.astype("f4"),
            attributes={"colorinterp": (ColorInterp.gray, ColorInterp.alpha)},
        )
    else:
        write_raster("s.tif", f, nodata=-9999 if nodata_type == "tag" else None)
    if nodata_type == "mask":
        with rasterio.open("s.tif", "r+") as file:
            file.write_mask(valid_mask)
    u = despeckle("s.tif", f"task.domain=intensity solver={solver}").read(1, masked=True)
    np.testing.assert_array_equal(u.mask, ~valid_mask)
    assert u[:, 20:22].mean() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(
    ("transform_values", "overrides", "message"),
    [
        (lambda f: f, "", "task.domain=amplitude"),
        (lambda f: 10 * np.log10(f), "task.domain=intensity", "dB"),
        (lambda f: 100 * np.log10(f), "", "task.scale=0.1"),
        (lambda f: f * (-1) ** np.arange(64), "", "I or Q"),
        (lambda f: np.where(f > 0.04, -9999, f), "", "task.nodata=-9999"),
        (lambda f: f * np.nan, "", "no valid data"),
        (lambda f: f, "task.bands=[2]", "task.bands"),
        (lambda f: f, "task.window=[0,0,65,3]", "task.window"),
    ],
)
def test_invalid_scene_is_rejected_with_its_cause(
    run_cli, intensity, transform_values, overrides, message
):
    write_raster("s.tif", transform_values(intensity))
    assert message in run_cli(f"task=sar input=s.tif {overrides}").stderr


def test_truncated_empty_and_oversized_files_are_rejected(run_cli, intensity):
    write_raster("s.tif", intensity)
    Path("in").mkdir()
    Path("in/cut.tif").write_bytes(Path("s.tif").read_bytes()[:9000])
    Path("in/empty.tif").touch()
    band = '<VRTRasterBand dataType="UInt16" band="1"/>'
    Path("in/huge.vrt").write_text(
        f'<VRTDataset rasterXSize="9000000" rasterYSize="9000000">{band}</VRTDataset>'
    )
    reasons = run_cli("task=sar input=in task.domain=intensity").metrics.reason
    assert ["cannot be read" in reason for reason in reasons] == [True, True, False]
    assert "limits" in reasons[2]


@pytest.mark.parametrize("axis", [0, -1])
def test_arrays_keep_their_layout(run_cli, intensity, axis):
    stack = np.stack([intensity, intensity.T], axis)
    np.save("s.npy", np.asfortranarray(stack.astype(">f4")))
    result = run_cli("task=sar input=s.npy task.domain=intensity").load_array("s")
    np.testing.assert_allclose(
        result.take(0, axis), sr.despeckle(intensity, domain="intensity"), rtol=1e-4
    )


@pytest.mark.parametrize("solver", ["learned", "lee", "bcd_log"])
def test_tiled_result_matches_untiled(image, rng, set_tile_size, solver):
    f = np.tile(0.05 + image, (3, 8))[:, :501] ** 2 * rng.gamma(1, 1, (192, 501))
    f[40::50, 120::17] *= 3000
    untiled = sr.despeckle(f, solver, domain="intensity")
    set_tile_size(128)
    tiled = sr.despeckle(f, solver, domain="intensity")
    error_db = abs(10 * np.log10(tiled / untiled))
    # An iterative solver stops at a different iterate in each tile; column means expose seams.
    assert (error_db.mean(0) if solver == "bcd_log" else error_db).max() < 0.05


def test_failed_write_leaves_no_result(run_cli, intensity, monkeypatch):
    write_raster("s.tif", intensity)

    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(GeoTiffSink, "write_nodata_tag", raise_disk_full)
    result = run_cli("task=sar input=s.tif task.domain=intensity")
    assert (result.exit_code, list((result.output_directory / "arrays").iterdir())) == (1, [])


def test_result_exceeding_free_disk_space_is_rejected(run_cli, intensity, monkeypatch):
    write_raster("s.tif", intensity)
    usage = shutil.disk_usage(".")._replace(free=9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "are free" in run_cli("task=sar input=s.tif task.domain=intensity").stderr
