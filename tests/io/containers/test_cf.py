import base64
import struct

import netCDF4
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
import zarr
from rasterio.transform import Affine

import speckle_runner as sr
from speckle_runner.io.open import open_raster
from tests.support.scenes import (
    REFLECTIVITY,
    add_speckle,
    apply_lee,
    despeckle_file,
    read_all_bands,
    to_db,
    write_raster,
)

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

DIMS = ("y", "x")


def write_netcdf(values, **attrs):
    with netCDF4.Dataset("s.nc", "w") as file:
        dims = [file.createDimension(*dim) for dim in zip(DIMS, values.shape, strict=True)]
        fill_value = attrs.pop("_FillValue", None)
        variable = file.createVariable("VV", values.dtype, dims, fill_value=fill_value)
        variable[:] = values
        variable.setncatts(attrs)
    return "s.nc"


@pytest.mark.parametrize("seed", range(8))
def test_every_format_gives_the_same_values_mask_and_coordinates(seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(["f4", "i2", "u2", "i4"][seed % 4])
    fill = dtype.type(rng.choice([0, 30_000, 32_767] + [-9999] * (dtype.kind != "u")))
    scale, offset = rng.choice([1, 1e-4, 2.5e-4]), rng.choice([0, 0.01])
    raw = np.rint(1e4 * add_speckle(rng, np.stack([REFLECTIVITY] * 2))).clip(1, 29_999)
    raw = np.where(rng.random(raw.shape) < 0.03, fill, raw).astype(dtype)
    transform = Affine(10, 0, 10 * rng.integers(1e4, 6e4), 0, rng.choice([-20, 20]), 5e6)
    column, row, width, height = window = rng.integers([0, 0, 40, 40], [40, 16, 56, 48]).tolist()
    scaling = {"scales": [scale] * 2, "offsets": [offset] * 2, "descriptions": ["VV", "VH"]}
    georeferencing = {"crs": "EPSG:32633", "transform": transform}
    write_raster("s.tif", *raw, georeferencing=georeferencing, nodata=fill, attributes=scaling)
    x, y = (transform @ (np.arange(96) + 0.5, 0.5))[0], (transform @ (0.5, np.arange(64) + 0.5))[1]
    attrs = {"scale_factor": scale, "add_offset": offset, "grid_mapping": "crs"}
    attrs[str(rng.choice(["_FillValue", "missing_value", "nodata"]))] = fill
    coords = {"pol": ["VV", "VH"], "y": y, "x": x, "crs": ((), 0, {"epsg_code": 32633})}
    stored = xr.DataArray(raw, coords, ("pol", *DIMS), "sigma0", attrs)
    stored = stored.transpose(*map(str, rng.permutation(stored.dims)))
    stored.to_netcdf("s.nc")
    stored.to_zarr("s.zarr", zarr_format=int(rng.choice([2, 3])))

    geotiff = despeckle_file("s.tif", domain="intensity", window=window)
    expected, crop = (
        geotiff.bands,
        {"x": slice(column, column + width), "y": slice(row, row + height)},
    )
    np.testing.assert_array_equal(expected.mask, (raw == fill)[:, crop["y"], crop["x"]])
    with rasterio.open(geotiff.path) as file:
        expected_transform = file.transform
    results = []
    for name in ("s.nc", "s.zarr"):
        path = despeckle_file(name, domain="intensity", window=window).path
        results.append(xr.load_dataset(path).sigma0)
        with open_raster(path) as source:
            assert source.get_geotransform() == ("EPSG:32633", list(expected_transform[:6]))
    for array in (stored, xr.load_dataset("s.nc").sigma0, xr.load_dataset("s.zarr").sigma0):
        results.append(sr.despeckle(array.isel(crop), "lee", domain="intensity"))
    for result in results:
        assert result.dims == stored.dims
        assert (result.x[0], result.y[0]) == expected_transform @ (0.5, 0.5)
        values = result.transpose("pol", *DIMS)
        np.testing.assert_allclose(values, expected.filled(np.nan), rtol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "attrs"),
    [
        ("u2", {"scale_factor": np.float32(1e-4), "valid_range": np.array([300, 3000], "u2")}),
        ("i2", {"scale_factor": -1e-4, "add_offset": 9.0, "valid_min": np.int16(300)}),
        ("f4", {"scale_factor": np.float32(1), "valid_range": np.array([0, 3000], "f4")}),
        ("f4", {"missing_value": np.array([7, 40_000], "f4"), "valid_max": np.float32(3000)}),
        ("i2", {"_Unsigned": "true", "_FillValue": np.int16(7), "valid_max": np.int16(-30_000)}),
        ("i2", {"_Unsigned": "true", "_FillValue": np.int16(40_000 - 2**16)}),
    ],
)
@pytest.mark.filterwarnings("ignore:variable 'VV' has multiple fill values")
def test_files_and_xarray_objects_are_decoded_as_by_netcdf4(rng, dtype, attrs):
    raw = np.rint(1e4 * add_speckle(rng)).astype("u2")
    raw[:4], raw[4:8] = 7, 40_000
    with netCDF4.Dataset(write_netcdf(raw.astype(dtype), **attrs)) as file:
        expected = file["VV"][:].astype("f4").filled(np.nan)
    assert np.isnan(expected).any()
    np.testing.assert_allclose(read_all_bands("s.nc")[0], expected, rtol=1e-5)
    for is_decoded in (False, True):
        dataset = xr.load_dataset("s.nc", mask_and_scale=is_decoded)
        result = sr.despeckle(dataset, sr.Lee(), domain="intensity", looks=4).VV
        reference = sr.despeckle(expected, "lee", domain="intensity", looks=4)
        np.testing.assert_allclose(result, reference, rtol=1e-4)
        assert not result.attrs


def test_packed_range_is_ignored_after_xarray_discards_the_encoding(rng):
    raw = np.rint(1e4 * add_speckle(rng)).clip(1).astype("u2")
    name = write_netcdf(raw, scale_factor=1e-4, valid_range=np.array([1, 65_534], "u2"))
    assert apply_lee(xr.load_dataset(name).VV.drop_encoding()).notnull().all()


@pytest.mark.parametrize("is_decoded", [False, True])
def test_unsigned_xarray_input_with_a_fill_value_is_amplitude(rng, is_decoded):
    raw = np.rint(500 * np.sqrt(add_speckle(rng))).astype("u2")
    array = xr.load_dataset(write_netcdf(raw, _FillValue=0), mask_and_scale=is_decoded).VV
    np.testing.assert_allclose(sr.despeckle(array, "lee"), apply_lee(raw, "amplitude"), rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "fill", "attrs"),
    [
        ("f4", np.nan, {"_FillValue": "NaN"}),
        ("f4", -9999, {"nodata": "-9999"}),
        ("f4", -9999, {"_FillValue": base64.b64encode(struct.pack("<d", -9999)).decode()}),
        ("i2", -1, {"_FillValue": -1, "_Unsigned": "true"}),
    ],
)
def test_json_attributes_mark_nodata(dtype, fill, attrs):
    raw = np.where(np.eye(8), fill, 5).astype(dtype)
    zarr.open_group("s.zarr").create_array("VV", data=raw, attributes=attrs)
    np.testing.assert_array_equal(read_all_bands("s.zarr")[0], np.where(np.eye(8), np.nan, 5))


def test_label_selects_along_one_of_several_dimensions(rng):
    values = add_speckle(rng, np.broadcast_to(REFLECTIVITY, (2, 2, 64, 96)))
    xr.Dataset({"sigma0": (("time", "pol", *DIMS), values)}, {"pol": ["VV", "VH"]}).to_netcdf(
        "s.nc"
    )
    result = xr.load_dataset(despeckle_file("s.nc", domain="intensity", variables=["VH"]).path)
    assert result.pol.values.tolist() == ["VH"]
    np.testing.assert_allclose(result.sigma0[1, 0], apply_lee(values[1, 1]), rtol=1e-5)


def test_valid_pixel_expression_applies_to_files_and_lazy_datasets(rng):
    image, flag = add_speckle(rng), np.where(np.indices((64, 96))[0] < 9, 0, 3).astype("u1")
    attrs = {"valid_pixel_expression": "land != 0 && !(Sigma0_VV > 0.5)"}
    variables = {"Sigma0_VV": (DIMS, image, attrs), "land": (DIMS, flag, {"_FillValue": 0})}
    xr.Dataset(variables).to_netcdf("s.nc")
    expected = apply_lee(np.where((flag > 0) & (image <= 0.5), image, np.nan))
    from_file = xr.load_dataset(despeckle_file("s.nc", domain="intensity").path)
    from_dataset = apply_lee(xr.load_dataset("s.nc").chunk())
    for result in (from_file, from_dataset):
        np.testing.assert_allclose(result.Sigma0_VV, expected, rtol=1e-4)


def test_valid_range_that_excludes_measurements_is_reported(rng, caplog):
    f, valid_range = add_speckle(rng), np.array([0, 1], "f4")
    values = read_all_bands(write_netcdf(5 * f, valid_range=valid_range))[0]
    np.testing.assert_array_equal(np.isnan(values), 5 * f > 1)
    assert "VV: the valid range [0, 1] excludes" in caplog.text
    with pytest.raises(sr.InputError, match="may predate a computation"):
        read_all_bands(write_netcdf(to_db(4 * f), valid_range=valid_range))


def test_output_domain_replaces_the_names_of_the_input_domain(rng):
    f = add_speckle(rng)
    attrs = {
        "standard_name": "surface_backwards_scattering_coefficient_of_radar_wave",
        "long_name": "linear intensity",
        "description": "near range",
    }
    variables = {f"Intensity_{name}": (DIMS, f, attrs) for name in ("VV", "VH")}
    xr.Dataset(variables | {"Amplitude_VH": (DIMS, f**0.5)}).to_netcdf("s.nc")
    result = xr.load_dataset(despeckle_file("s.nc", L=4, output_domain="amplitude").path)
    assert list(result) == ["amplitude_VV", "Intensity_VH_as_amplitude", "Amplitude_VH"]
    assert result.amplitude_VV.attrs == {"units": "amplitude", "description": "near range"}
    np.testing.assert_allclose(result.amplitude_VV, result.Amplitude_VH, rtol=1e-4)


@pytest.mark.parametrize("zarr_format", ["ZARR_V2", "ZARR_V3"])
def test_window_of_gdal_zarr_matches_that_of_geotiff(rng, zarr_format):
    raw = np.rint(1e4 * add_speckle(rng)).astype("u2")
    raw[:20, :30] = 65_535
    write_raster("s.tif", raw, nodata=65_535, attributes={"scales": [1e-4]})
    rasterio.shutil.copy("s.tif", "s.zarr", driver="Zarr", FORMAT=zarr_format)
    expected, actual = (
        despeckle_file(name, domain="intensity", L=4, window=[10, 5, 60, 40])
        for name in ("s.tif", "s.zarr")
    )
    np.testing.assert_allclose(actual.bands.filled(0), expected.bands.filled(0), rtol=1e-5)
    with rasterio.open(actual.path) as store, rasterio.open(expected.path) as geotiff:
        assert (store.crs, store.transform) == (geotiff.crs, geotiff.transform)
