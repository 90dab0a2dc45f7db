from contextlib import nullcontext
from pathlib import Path

import h5py
import netCDF4
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr

import speckle_runner as sr
from speckle_runner.errors import FileFormatError
from speckle_runner.io.open import find_rasters, list_dependent_files
from tests.support.scenes import (
    REFLECTIVITY,
    add_speckle,
    apply_lee,
    despeckle_file,
    simulate_terrain,
)

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type")


WRITERS = {
    "s.nc": lambda cube: cube.to_netcdf("s.nc"),
    "classic.nc": lambda cube: cube.to_netcdf("classic.nc", format="NETCDF3_CLASSIC"),
    "two.zarr": lambda cube: cube.to_zarr("two.zarr", zarr_format=2),
    "three.zarr": lambda cube: cube.to_zarr("three.zarr", zarr_format=3),
}


@pytest.fixture
def cube(rng):
    vv, vh = (add_speckle(rng, np.stack([u] * 3)) for u in (REFLECTIVITY, REFLECTIVITY / 5))
    vv[0, :5] = vh[1] = np.nan
    grid = {"y": 5e6 - 10 * np.arange(64), "x": 5e5 + 10 * np.arange(96)}
    dataset = xr.Dataset(
        {
            "VV": (("time", "y", "x"), vv, {"long_name": "gamma nought"}),
            "VH": (("y", "x", "time"), np.moveaxis(vh, 0, -1)),
            "z": (("y", "x"), simulate_terrain(rng)),
            "crs": ((), np.int32(0), {"GeoTransform": "499995 10 0 5000005 0 -10"}),
        },
        {"time": np.arange("2024-01", "2024-04", dtype="M8[M]").astype("M8[ns]"), **grid},
        {"title": "a cube"},
    ).assign_coords(lat=(("y", "x"), 45 + REFLECTIVITY), orbit=("time", ["up", "down", "up"]))
    dataset.VV.encoding = {"_FillValue": -9999.0}
    dataset.VH.encoding = {"dtype": "i2", "scale_factor": 1e-5, "_FillValue": -1}
    return dataset


@pytest.mark.parametrize("name", WRITERS)
def test_container_result_keeps_variables_and_coordinates(cube, name):
    WRITERS[name](cube)
    result = despeckle_file(name, domain="intensity")
    before, after = xr.load_dataset(name), xr.load_dataset(result.path)
    xr.testing.assert_identical(after.drop_vars(["VV", "VH"]), before.drop_vars(["VV", "VH"]))
    assert (after.VH.dims, after.VV.attrs) == (before.VH.dims, before.VV.attrs)
    np.testing.assert_allclose(after.VV[0], apply_lee(before.VV[0].values), rtol=1e-4)
    np.testing.assert_allclose(after.VH[..., 2], apply_lee(before.VH[..., 2].values), rtol=1e-3)
    assert after.VH[..., 1].isnull().all()
    assert "(z)" in result.diagnostics["passed_through"]


@pytest.mark.parametrize("name", ["s.nc", "three.zarr"])
def test_selection_crops_the_coordinates(cube, name):
    WRITERS[name](cube)
    settings = {"variables": ["VV"], "bands": [1, 3], "window": [8, 16, 48, 40]}
    after = xr.load_dataset(despeckle_file(name, domain="intensity", **settings).path)
    expected = cube.isel(time=[0, 2], y=slice(16, 56), x=slice(8, 56))
    assert set(after.data_vars) == {"VV", "z", "crs"}
    xr.testing.assert_equal(after.drop_vars("VV"), expected.drop_vars(["VV", "VH"]))
    np.testing.assert_allclose(after.VV[1], apply_lee(expected.VV[1].values), rtol=1e-4)
    assert after.crs.GeoTransform == "500075.0 10.0 0.0 4999845.0 0.0 -10.0"


def test_error_lists_variables_and_labels_select_bands(rng):
    planes = add_speckle(rng, np.stack([REFLECTIVITY, REFLECTIVITY]))
    xr.Dataset(dict.fromkeys("ab", (("y", "x"), planes[0]))).to_netcdf("ab.nc")
    for settings in ({}, {"variables": ["a", "c"]}):
        with pytest.raises(sr.InputError, match=r"a \(64 x 96\), b .*task.variables=\[a\]"):
            despeckle_file("ab.nc", **settings)
    xr.DataArray(planes, {"band": ["VV", "VH"]}, ("band", "y", "x"), "s1").to_netcdf("s.nc")
    after = xr.load_dataset(despeckle_file("s.nc", domain="intensity", variables=["VH"]).path)
    np.testing.assert_allclose(after.s1.sel(band="VH"), apply_lee(planes[1]), rtol=1e-5)


def test_cli_reads_subdataset_names_and_zarr_directories(run_cli, cube):
    cube.isel(time=0).to_netcdf("s.nc")
    Path("in").mkdir()
    cube.isel(time=0).to_zarr("in/s.zarr")
    overrides = "task=sar solver=lee task.domain=intensity"
    netcdf_output = run_cli(overrides, 'input=NETCDF:"s.nc":VH').output_directory
    zarr_output = run_cli(overrides, "input=in").output_directory
    assert f'NETCDF:"{Path.cwd()}/s.nc":VH' in (netcdf_output / "config.yaml").read_text()
    from_netcdf = xr.load_dataset(netcdf_output / "arrays/s.nc")
    from_zarr = xr.load_dataset(zarr_output / "arrays/s.zarr")
    assert "VV" not in from_netcdf
    xr.testing.assert_identical(from_netcdf.VH, from_zarr.VH)
    assert any(
        "VV/c/" in file.as_posix() for file in list_dependent_files(*find_rasters("in/s.zarr"))
    )


def test_nisar_layout_is_read_and_preserved(rng):
    field = (100 * rng.normal(size=(64, 96, 2))).astype("f2")
    swaths = "science/LSAR/RSLC/swaths"
    with h5py.File("s.h5", "w") as file:
        file.attrs["mission_name"] = np.bytes_("NISAR")
        file[f"{swaths}/frequencyA/HH"] = field.view([("r", "f2"), ("i", "f2")])[..., 0]
        file[f"{swaths}/frequencyA/slantRange"] = np.arange(96.0)
        file[f"{swaths}/frequencyA/listOfPolarizations"] = [b"HH"]
        file[f"{swaths}/zeroDopplerTime"] = np.arange(64.0)
        file[f"{swaths}/zeroDopplerTime"].make_scale()
        file["science/LSAR/RSLC/metadata/calibrationInformation/sigma0"] = np.ones((8, 8))
        file["orbit"] = "ascending"
    with h5py.File(despeckle_file("s.h5", window=[8, 16, 48, 40]).path) as file:
        expected = apply_lee(field.astype("f4").view("c8")[16:56, 8:56, 0], None)
        np.testing.assert_allclose(file[f"{swaths}/frequencyA/HH"], expected, rtol=1e-5)
        np.testing.assert_array_equal(file[f"{swaths}/frequencyA/slantRange"], range(8, 56))
        np.testing.assert_array_equal(file[f"{swaths}/zeroDopplerTime"], range(16, 56))
        assert (file.attrs["mission_name"], file["orbit"][()]) == (b"NISAR", b"ascending")
    with h5py.File("s.h5", "r+") as file:
        file[f"{swaths}/frequencyB/HH"] = field.astype("f4").view("c8")[:, :24, 0]
    with pytest.raises(sr.InputError, match=r"several grids.*frequencyB/HH"):
        despeckle_file("s.h5")
    for name, settings in (
        ("s.h5", {"variables": ["frequencyB/HH"]}),
        (f"HDF5:s.h5://{swaths}/frequencyB/HH", {}),
    ):
        with h5py.File(despeckle_file(name, **settings).path) as file:
            assert file[f"{swaths}/frequencyB/HH"].dtype == np.float32


def test_hdf5_keeps_its_dimension_scales_and_combines_i_and_q(rng):
    i, q = rng.normal(size=(2, 64, 96))
    xr.Dataset(
        {"i_VV": (("y", "x"), i), "q_VV": (("y", "x"), q)}, {"y": np.arange(64), "x": np.arange(96)}
    ).to_netcdf("s.h5", engine="netcdf4")
    with h5py.File(despeckle_file("s.h5").path) as file:
        assert set(file) == {"Amplitude_VV", "x", "y"}
        assert [dim[0].name for dim in file["Amplitude_VV"].dims] == ["/y", "/x"]
        np.testing.assert_allclose(file["Amplitude_VV"], apply_lee(i + 1j * q, None), rtol=1e-5)


def test_single_zarr_array_is_despeckled(rng):
    zarr.save_array("s.zarr", image := add_speckle(rng))
    output = zarr.open_array(despeckle_file("s.zarr", domain="intensity").path)
    np.testing.assert_allclose(output[:], apply_lee(image), rtol=1e-5)


@pytest.mark.parametrize("name", ["s.nc", "classic.nc"])
def test_truncated_container_is_rejected(cube, name):
    WRITERS[name](cube)
    Path(name).write_bytes(Path(name).read_bytes()[:-40])
    with pytest.raises(FileFormatError, match="cannot be read"):
        despeckle_file(name, domain="intensity")


def test_external_data_and_pickles_are_rejected(rng):
    add_speckle(rng).tofile("other")
    with h5py.File("external.h5", "w") as file:
        file.create_dataset("VV", REFLECTIVITY.shape, "f4", external="other")
    with h5py.File("linked.h5", "w") as file:
        file["VV"] = h5py.ExternalLink("external.h5", "VV")
    for name in ("external.h5", "linked.h5"):
        with pytest.raises(sr.InputError, match="another file"):
            despeckle_file(name)
    zarr.create_array(
        "s.zarr", shape=(9, 9), dtype="f4", zarr_format=2, filters=[numcodecs.Pickle()]
    )
    with pytest.raises(sr.InputError, match="pickle"):
        despeckle_file("s.zarr")


@pytest.mark.parametrize("convention", ["valid_max", "nodata", "hdf5", "zarr", "netcdf"])
def test_fill_value_of_any_convention_is_nodata(rng, convention):
    image = np.rint(500 * np.sqrt(add_speckle(rng))).astype("u2")
    with_fill = np.where(np.indices(REFLECTIVITY.shape)[0] < 16, 400, image)
    image[image >= 400] = 399
    with_fill[16:], name = image[16:], {"zarr": "s.zarr", "netcdf": "s.nc"}.get(convention, "s.h5")
    if convention == "zarr":
        array = zarr.create_array(name, shape=image.shape, dtype="u2", fill_value=400)
        array[16:] = image[16:]
    elif convention == "netcdf":
        with netCDF4.Dataset(name, "w") as file:
            dims = [file.createDimension(*dim) for dim in zip("yx", image.shape, strict=True)]
            file.createVariable("VV", "u2", dims)[16:] = image[16:]
    else:
        with h5py.File(name, "w") as file:
            file.create_dataset("VV", data=with_fill, fillvalue=400 * (convention == "hdf5"))
            file["VV"].attrs[convention] = 399 if convention == "valid_max" else 400
    path = despeckle_file(name, domain="amplitude").path
    with nullcontext({"VV": zarr.open(path)}) if convention == "zarr" else h5py.File(path) as file:
        output = file["VV"][:]
    np.testing.assert_allclose(
        output, apply_lee(np.where(with_fill == 400, np.nan, image), "amplitude"), rtol=1e-5
    )


def test_window_shifts_hdf5_coordinates_and_transforms(rng):
    with h5py.File("s.h5", "w") as file:
        file.update(HH=add_speckle(rng), easting=np.arange(96), northing=np.arange(64))
        file.attrs.update(GeoTransform="500 10 0 900 0 -10", transform=[10, 0, 500, 0, -10, 900])
    with h5py.File(despeckle_file("s.h5", domain="intensity", window=[4, 2, 80, 50]).path) as file:
        assert (*file["easting"][[0, -1]], *file["northing"][[0, -1]]) == (4, 83, 2, 51)
        assert file.attrs["GeoTransform"] == "540.0 10.0 0.0 880.0 0.0 -10.0"
        assert file.attrs["transform"].tolist() == [10, 0, 540, 0, -10, 880]


def test_long_name_identifies_backscatter(rng):
    image, other = add_speckle(rng), add_speckle(rng)
    bands = {
        "Band1": (image, {"long_name": "Sigma0_VV"}),
        "Band2": (other, {"long_name": "coherence"}),
    }
    xr.Dataset({name: (("y", "x"), *band) for name, band in bands.items()}).to_netcdf("s.nc")
    output = xr.load_dataset(despeckle_file("s.nc", domain="intensity").path)
    np.testing.assert_allclose([output.Band1, output.Band2], [apply_lee(image), other], rtol=1e-5)


def test_result_with_missing_chunks_is_recomputed(run_cli, rng):
    xr.Dataset({"VV": (("y", "x"), image := add_speckle(rng))}).to_zarr("s.zarr", zarr_format=3)
    overrides = "task=sar solver=lee input=s.zarr task.domain=intensity"
    result = run_cli(overrides, output="out").output_directory / "arrays" / "s.zarr"
    (result / "VV" / "c" / "0" / "0").unlink()
    assert run_cli(overrides, output="out").exit_code == 0
    np.testing.assert_allclose(zarr.open(result)["VV"][:], apply_lee(image), rtol=1e-5)
    assert "task.variables=[VV]" in run_cli(overrides, "task.variables=VV").stderr
