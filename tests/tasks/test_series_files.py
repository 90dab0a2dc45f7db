"""Each file layout of a series gives the same result as a plain array."""

import re
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr
from dask.callbacks import Callback
from distributed import Client
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine

import speckle_runner as sr
from speckle_runner.api import dask as dask_api
from tests.support.scenes import (
    GEOREFERENCING,
    REFLECTIVITY,
    add_speckle,
    simulate_terrain,
    to_db,
    write_named_bands,
    write_raster,
)

QUEGAN = "task=series solver=quegan task.domain=intensity"
DAYS = ("20240102", "20240114", "20240126")


def apply_quegan(values, **options):
    return sr.despeckle_series(values, "quegan", domain="intensity", **options)


def read_raster(path):
    with rasterio.open(path) as file:
        return file.read(masked=True).astype("f4").filled(np.nan)


def translate_georeferencing(rows, columns):
    return GEOREFERENCING | {
        "transform": GEOREFERENCING["transform"] @ Affine.translation(columns, rows)
    }


@pytest.fixture
def vv(rng):
    return add_speckle(rng, np.array([REFLECTIVITY] * 3))


@pytest.fixture
def vh(rng):
    return add_speckle(rng, np.array([REFLECTIVITY[:, ::-1] / 5] * 3))


@pytest.fixture
def cube(vv, vh, rng):
    dims = ("time", "y", "x")
    times = np.array(["2024-01-02", "2024-01-14", "2024-01-26"], "datetime64[ns]")
    return xr.Dataset(
        {
            "VV": (dims, vv, {"note": "kept"}),
            "VH": (dims, vh),
            "dem": (dims[1:], simulate_terrain(rng)),
        },
        {"time": times, "y": -10.0 * np.arange(64), "x": 10.0 * np.arange(96)},
    )


def write_opera(vv, vh):
    for day, *images in zip(DAYS, vv, vh, strict=True):
        Path("site", day).mkdir(parents=True)
        stem = f"site/{day}/OPERA_L2_RTC-S1_T137_{day}T015914Z_S1A_30_v1.0"
        for name, image in zip(("VV", "VH"), images, strict=True):
            write_raster(f"{stem}_{name}.tif", image)
        write_raster(f"{stem}_mask.tif", np.ones(REFLECTIVITY.shape, np.uint8))
        Path(f"{stem}.h5").write_text("metadata")


def test_product_directory_gives_one_series_per_polarisation(run_cli, vv, vh):
    write_opera(vv, vh)
    cli_result = run_cli(f"{QUEGAN} input=site", output="site/out")
    assert cli_result.metrics.series.tolist() == ["VH"] * 3 + ["VV"] * 3
    assert "mask.tif" in cli_result.metrics.left_out[0]
    assert "change 0 to 12 dB" in (cli_result.output_directory / "report.html").read_text("utf-8")
    for name, stack in {"VV": vv, "VH": vh}.items():
        results = [
            read_raster(next(cli_result.output_directory.glob(f"arrays/{day}/*{name}.tif")))[0]
            for day in DAYS
        ]
        np.testing.assert_allclose(results, apply_quegan(stack), rtol=1e-5)

    deleted, retained = (
        next(cli_result.output_directory.glob(f"arrays/{DAYS[2]}/*{n}.tif")) for n in ("VV", "VH")
    )
    deleted.unlink()
    modification_time = retained.stat().st_mtime_ns
    assert run_cli(f"{QUEGAN} input=site", output="site/out").exit_code == 0
    assert (deleted.exists(), retained.stat().st_mtime_ns) == (True, modification_time)
    write_raster(next(Path("site").glob(f"{DAYS[1]}/*VV.tif")), vv[0])
    assert "VV has changed" in run_cli(f"{QUEGAN} input=site", output="site/out").stderr


def test_manual_flood_map_and_xarray_examples_run(run_cli, vv, vh, cube):
    vv[1:, 20:40, 10:40] *= 0.05
    write_opera(vv, vh)
    cube.to_zarr("cube.zarr", consolidated=False)
    page = (Path(__file__).parents[2] / "docs/series.md").read_text("utf-8")
    run_cli(re.search(r"speckle-run (.*) output=", page)[1], output="results/site")
    for block in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(block, {})
    expected = np.zeros(REFLECTIVITY.shape)
    expected[20:40, 10:40] = 1
    assert (read_raster("flood.tif")[0] != expected).sum() < 30
    assert xr.open_zarr("clean.zarr").VH.std() < cube.VH.std()


def test_bands_are_matched_by_name_and_derived_bands_are_recomputed(run_cli, vv, vh, rng):
    heights = simulate_terrain(rng).astype("f4")
    for n in range(3):
        bands = {"VV": vv[n], "VH": vh[n], "VV/VH": vv[n] / vh[n], "dem": heights}
        write_named_bands(f"{n}.tif", **(dict(reversed(bands.items())) if n == 0 else bands))
    cli_result = run_cli(f"{QUEGAN} input=*.tif")
    first, second = apply_quegan(vv)[1], apply_quegan(vh)[1]
    expected = [first, second, first / second, heights]
    np.testing.assert_allclose(
        read_raster(cli_result.output_directory / "arrays/1.tif"), expected, rtol=1e-5
    )


def test_passed_through_band_does_not_shift_band_positions(run_cli, vv, vh):
    for n in range(3):
        write_raster(f"{n}.tif", vv[n] if n else np.ones_like(vv[n]), vh[n])
    result = read_raster(run_cli(f"{QUEGAN} input=*.tif").output_directory / "arrays/0.tif")
    np.testing.assert_allclose(result[1], apply_quegan(vh)[0], rtol=1e-5)


def test_leading_channel_axis_is_not_the_time_axis(run_cli, cube, vv, vh):
    tifffile.imwrite("s.ome.tif", np.stack([vv, vh]), metadata={"axes": "CTYX"})
    result = tifffile.imread(
        run_cli(f"{QUEGAN} input=s.ome.tif").output_directory / "arrays/s.ome.tif"
    )
    np.testing.assert_allclose(result[1], apply_quegan(vh), rtol=1e-5)
    stacked = cube[["VV", "VH"]].to_dataarray("pol").rename(time="acquisition")
    np.testing.assert_allclose(apply_quegan(stacked)[1], apply_quegan(vh), rtol=1e-5)


def test_files_with_and_without_a_time_dimension_are_one_series(run_cli, cube, vv):
    for name, time in zip("abc", ([0], [1], 2), strict=True):
        cube.isel(time=time).to_netcdf(f"{name}.nc")
    with xr.open_dataset(
        run_cli(f"{QUEGAN} input=*.nc").output_directory / "arrays/c.nc"
    ) as result:
        np.testing.assert_allclose(result.VV, apply_quegan(vv)[2], rtol=1e-5)


def test_ambiguous_time_axis_requires_band_axis(vv):
    time_last = np.moveaxis(vv, 0, -1)
    with pytest.raises(sr.InputError, match="first or last: set band_axis=0"):
        apply_quegan(time_last)
    np.testing.assert_allclose(apply_quegan(time_last, band_axis=2)[..., 0], apply_quegan(vv)[0])


def test_distant_control_points_are_rejected(run_cli, vv):
    for name, acquisition, east in zip("abc", vv, (0, 2, 500), strict=True):
        corners = [(row, column) for row in (0, 64) for column in (0, 96)]
        points = [GroundControlPoint(r, c, (east + c) / 1e4, 50 - r / 1e4) for r, c in corners]
        write_raster(
            f"{name}.tif", acquisition, georeferencing={"crs": "EPSG:4326", "gcps": points}
        )
    assert re.search(
        "c is not on the grid of a: .* 500 pixels", run_cli(f"{QUEGAN} input=*.tif").stderr
    )


def test_single_file_may_store_acquisitions_as_bands_pages_or_an_axis(run_cli, vv, vh):
    stacks = {"VV": vv, "VH": vh}
    write_named_bands(
        "bands.tif", **{f"{p}_{day}": stacks[p][n] for n, day in enumerate(DAYS) for p in stacks}
    )
    result = read_raster(run_cli(f"{QUEGAN} input=bands.tif").output_directory / "arrays/bands.tif")
    np.testing.assert_allclose(result[1::2], apply_quegan(vh), rtol=1e-5)
    tifffile.imwrite("pages.tif", vv, photometric="minisblack")
    result = tifffile.imread(
        run_cli(f"{QUEGAN} input=pages.tif").output_directory / "arrays/pages.tif"
    )
    np.testing.assert_allclose(result, apply_quegan(vv), rtol=1e-5)
    for axis in (1, 3):
        np.testing.assert_allclose(
            apply_quegan(np.stack([vv, vh], axis)).take(1, axis), apply_quegan(vh)
        )
    np.save("long.npy", long_stack := add_speckle(np.random.default_rng(0), np.ones((40, 12, 16))))
    np.testing.assert_allclose(
        run_cli(f"{QUEGAN} input=long.npy").load_array("long"), apply_quegan(long_stack)
    )


@pytest.mark.parametrize("name", ["cube.nc", "cube.zarr"])
def test_container_keeps_its_format_and_dimension_order(run_cli, cube, name):
    cube = cube.transpose("y", "x", "time")
    cube.to_netcdf(name) if name.endswith("nc") else cube.to_zarr(name)
    with xr.open_dataset(
        run_cli(f"{QUEGAN} input={name}").output_directory / "arrays" / name
    ) as result:
        xr.testing.assert_allclose(result, apply_quegan(cube))


def test_acquisitions_may_differ_in_extent_domain_and_nodata(run_cli, vv):
    write_raster("a.tif", vv[0, :50, :80])
    write_raster("b.tif", to_db(vv[1, 10:, 6:]), georeferencing=translate_georeferencing(10, 6))
    write_raster("c.tif", np.where(REFLECTIVITY > 0.1, vv[2], -9999).astype("f4"), nodata=-9999)
    write_raster("d.tif", np.full_like(vv[0], np.nan))
    for name in "ac":
        with rasterio.open(f"{name}.tif", "r+") as file:
            file.units = ["intensity"]
    vv[0, 50:], vv[0, :, 80:], vv[1, :10], vv[1, :, :6], vv[2, REFLECTIVITY < 0.1] = [np.nan] * 5
    cli_result = run_cli("task=series solver=quegan input=*.tif task.window=[2,4,90,56]")
    assert cli_result.metrics.status.tolist() == ["ok"] * 3 + ["nothing_despeckled"]
    expected = to_db(apply_quegan(vv[:, 4:60, 2:92])[1, 6:, 4:])
    with rasterio.open(cli_result.output_directory / "arrays/b.tif") as file:
        assert file.transform == translate_georeferencing(10, 6)["transform"]
        np.testing.assert_allclose(file.read(1), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("georeferencing", "cause"),
    [
        (translate_georeferencing(0, 0.5), "0.50 of a pixel"),
        (GEOREFERENCING | {"crs": "EPSG:32634"}, "EPSG:32634"),
        (
            GEOREFERENCING | {"transform": GEOREFERENCING["transform"] @ Affine.scale(2)},
            "20 by -20",
        ),
        ({}, "georeferenced"),
    ],
)
def test_different_grid_is_rejected_by_name(run_cli, vv, georeferencing, cause):
    for name, acquisition in zip("abc", vv, strict=True):
        write_raster(
            f"{name}.tif",
            acquisition,
            georeferencing=georeferencing if name == "a" else GEOREFERENCING,
        )
    cli_result = run_cli(f"{QUEGAN} input=*.tif")
    assert re.search(f"a is not on the grid of b: .*{cause}", cli_result.stderr)
    assert not list(cli_result.output_directory.glob("arrays/*"))


def test_log_compressed_frames_share_one_scale_and_are_scored(run_cli, rng, image, save_png):
    for n in range(4):
        frame = 0.3 + 0.5 * image + 0.06 * np.log(rng.exponential(size=image.shape))
        save_png(f"frames/{n}.png", frame.clip(0.01, 1))
    save_png("mean.png", 0.265 + 0.5 * image)
    command_line = "task=series input=frames task.domain=log reference=mean.png"
    assert (
        run_cli(command_line).metrics.psnr > run_cli(f"{command_line} solver=learned").metrics.psnr
    ).all()


def test_xarray_keeps_its_labels(cube, vv, vh):
    result = apply_quegan(cube)
    xr.testing.assert_identical(result.drop_vars(["VV", "VH"]), cube.drop_vars(["VV", "VH"]))
    assert result.VV.attrs == {"note": "kept"}
    np.testing.assert_array_equal(result.VH, apply_quegan(vh))
    stacked = cube.rename(dem="angle").to_dataarray("band").transpose("x", "band", "time", "y")
    xr.testing.assert_allclose(
        apply_quegan(stacked),
        result.to_dataarray("band").transpose(*stacked.dims).assign_coords(band=stacked.band),
    )
    single = sr.despeckle(cube.VV[0], "lee", domain="intensity")
    np.testing.assert_array_equal(single, sr.despeckle(vv[0], "lee", domain="intensity"))
    assert single.time == cube.time[0]


def test_xarray_change_layers_equal_those_of_an_array(cube, vv, vh, set_tile_size):
    set_tile_size(64)
    stacked = cube[["VV", "VH"]].to_dataarray("band").transpose("x", "band", "time", "y")
    lazy, eager = (apply_quegan(data, full=True).layers for data in (cube.chunk(), stacked))
    for name, expected in apply_quegan(vh, full=True).layers.items():
        assert list(lazy[name]) == ["VV", "VH"]
        assert lazy[name].VH.chunks
        assert eager[name].dims == ("x", "band", "y")
        for layer in (lazy[name].VH, eager[name].sel(band="VH").T):
            np.testing.assert_array_equal(layer.x, cube.x)
            np.testing.assert_allclose(layer, expected, rtol=1e-3, atol=1e-3)


def test_dataset_may_have_one_variable_per_acquisition(cube, vh):
    variables = {
        f"{p}_{day}": cube[p][n].drop_vars("time")
        for n, day in enumerate(DAYS)
        for p in ("VV", "VH")
    }
    for dataset in (xr.Dataset(variables), xr.Dataset(variables).chunk()):
        np.testing.assert_allclose(
            apply_quegan(dataset)[f"VH_{DAYS[1]}"], apply_quegan(vh)[1], rtol=1e-5
        )
    mean = apply_quegan(dataset, full=True).layers["mean"]
    np.testing.assert_allclose(mean[f"VH_{DAYS[0]}"], apply_quegan(vh).mean(0), rtol=1e-5)


def test_empty_acquisition_of_a_lazy_cube_stays_empty(cube):
    cube.VV[1] = np.nan
    result = sr.despeckle(cube.VV.chunk(), "lee", domain="intensity")
    np.testing.assert_allclose(result, sr.despeckle(cube.VV.values, "lee", domain="intensity"))


def test_auxiliary_file_is_copied_and_reported(run_cli, vv, rng):
    for name, values in zip("abcd", [*vv, simulate_terrain(rng).astype("f4")], strict=True):
        write_raster(f"{name}.tif", values)
    cli_result = run_cli(f"{QUEGAN} input=*.tif")
    assert cli_result.metrics.image.tolist() == ["a", "b", "c"]
    assert cli_result.metrics.copied[0].startswith("d, ")
    np.testing.assert_array_equal(
        read_raster(cli_result.output_directory / "arrays/d.tif"), read_raster("d.tif")
    )


def test_packed_values_are_decoded(cube):
    stored = (cube.VV * 1e4).round().astype("i2").where(cube.x > 100, -1)
    packed = stored.assign_attrs(scale_factor=1e-4, _FillValue=-1)
    result = apply_quegan(packed.chunk())
    xr.testing.assert_allclose(result, apply_quegan((stored * 1e-4).where(cube.x > 100)))
    assert not {"scale_factor", "_FillValue"} & result.attrs.keys()


def test_dask_cube_stays_lazy_and_agrees_on_a_cluster(rng, monkeypatch, set_tile_size):
    f = xr.DataArray(
        add_speckle(rng, np.array([np.tile(REFLECTIVITY[:32], 3)] * 3)), dims=("time", "y", "x")
    )
    f[0, :, :100] = np.nan
    set_tile_size(96)
    monkeypatch.setattr(dask_api, "SAMPLE_SIZE", 16)
    with Callback(start=lambda _: pytest.fail("computed too early")):
        lazy = sr.despeckle_series(f.chunk(time=1, x=50), domain="intensity")
    assert lazy.chunks[2] == (96, 96, 96)
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=2, threads_per_worker=1, **local):
        result = lazy.compute()
    np.testing.assert_allclose(
        to_db(result), to_db(sr.despeckle_series(f, domain="intensity")), atol=0.05
    )


def test_times_order_the_rows_and_slices_are_one_date(run_cli, vv):
    vv[2, 20:40, 10:40] *= 0.05
    slices = {
        "d_20240102T015914": vv[0],
        "b_20240114T015914": vv[1, :32],
        "c_20240114T015939": vv[1, 32:],
        "e_20240114T020004": np.full_like(vv[1], np.nan),
        "a_20240126T015914": vv[2, :, 4:],
    }
    for name, values in slices.items():
        offset = {"c": (32, 0), "a": (0, 4)}.get(name[0], (0, 0))
        write_raster(f"{name}.tif", values, georeferencing=translate_georeferencing(*offset))
    cli_result = run_cli(f"{QUEGAN} input=*.tif task.window=[2,3,90,56]")
    assert [name[0] for name in cli_result.metrics.image] == ["d", "b", "c", "a"]
    assert cli_result.metrics.date.tolist() == [1, 2, 2, 3]
    assert cli_result.metrics.time[0] == "2024-01-02T01:59:14"
    with rasterio.open(cli_result.output_directory / "changes/series_step.tif") as file:
        assert file.transform == translate_georeferencing(3, 2)["transform"]
        assert (file.shape, file.crs) == ((56, 90), GEOREFERENCING["crs"])
        date, size, probability = file.read()[:, 27, 22]
    assert (date, size, probability > 0.9) == (2, pytest.approx(-13, abs=2), True)
    assert np.isfinite(read_raster(cli_result.output_directory / "changes/series_mean.tif")).all()


def test_time_coordinate_orders_a_cube(run_cli, cube):
    shuffled = cube.isel(time=[2, 0, 1])
    shuffled.to_netcdf("cube.nc")
    cli_result = run_cli(f"{QUEGAN} input=cube.nc")
    assert cli_result.metrics.band[0] == "band 2 (VV time 2)"
    assert [time[8:10] for time in cli_result.metrics.time] == ["02", "14", "26"] * 2
    assert len(list(cli_result.output_directory.glob("changes/cube_V[VH]_*.tif"))) == 4
    ordered, reordered = (
        sr.despeckle_series(data.VV[:, :24, :24], domain="intensity") for data in (cube, shuffled)
    )
    xr.testing.assert_allclose(reordered.sortby("time"), ordered, rtol=1e-6)


def test_lazy_cube_keeps_a_shifted_acquisition_separate(rng, image):
    u = np.array([np.roll(0.05 + image, 5 * (index == 1), 1) for index in range(4)])
    f = xr.DataArray(add_speckle(rng, u), dims=("time", "y", "x"))
    np.testing.assert_allclose(apply_quegan(f.chunk())[1], f[1], rtol=1e-4)


def test_output_domain_applies_to_the_temporal_mean(run_cli, vv):
    np.save("stack.npy", 100 * np.sqrt(vv))
    options = "task.domain=amplitude task.scale=0.01 task.output_domain=db"
    cli_result = run_cli(f"task=series solver=quegan input=stack.npy {options}")
    mean = np.load(cli_result.output_directory / "changes/stack_mean.npy")
    np.testing.assert_allclose(mean, to_db(apply_quegan(vv).mean(0)), atol=0.01)
