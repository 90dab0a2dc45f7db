import json
from pathlib import Path

import h5py
import numpy as np
import pyproj
import pytest
import rasterio.shutil
import xarray as xr

from speckle_runner.io.open import open_raster
from tests.support.scenes import GEOREFERENCING, add_speckle, despeckle_file, write_raster

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

DIMS = ("y", "x")
COORDINATES = {"y": 4_999_995 - 10 * np.arange(64), "x": 500_005 + 10 * np.arange(96)}
WINDOW = [16, 8, 48, 40]
UTM = pyproj.CRS(32633)
CF_PARAMETERS = {
    key: value
    for key, value in UTM.to_cf().items()
    if key == "grid_mapping_name" or not key.endswith(("name", "wkt"))
}


def crop_file(name):
    return despeckle_file(name, domain="intensity", window=WINDOW).path


def read_geotransform(name):
    with open_raster(Path(name)) as source:
        return source.get_geotransform()


@pytest.mark.parametrize("is_bottom_up", ["YES", "NO"])
def test_gdal_locates_the_window_of_its_own_netcdf(rng, is_bottom_up):
    write_raster("s.tif", add_speckle(rng))
    rasterio.shutil.copy("s.tif", "s.nc", driver="netCDF", WRITE_BOTTOMUP=is_bottom_up)
    result = xr.load_dataset(path := crop_file("s.nc"))
    with rasterio.open(path) as file:
        assert (file.bounds.left, file.bounds.top) == (result.x.min() - 5, result.y.max() + 5)


@pytest.mark.parametrize(
    "attrs",
    [
        {"crs_wkt": UTM.to_wkt()},
        {"spatial_ref": UTM.to_wkt("WKT1_GDAL")},
        {"wkt": UTM.to_wkt("WKT1_ESRI")},
        {"epsg_code": 32633},
        CF_PARAMETERS,
    ],
)
@pytest.mark.parametrize("reference", ["mapping", "../mapping", "/mapping: x y"])
def test_every_definition_of_a_crs_is_equal(rng, attrs, reference):
    image = xr.Dataset({"VV": (DIMS, add_speckle(rng), {"grid_mapping": reference})})
    root = xr.Dataset({"mapping": ((), 0, attrs)}, COORDINATES)
    xr.DataTree.from_dict({"/": root, "/radar": image}).to_netcdf("s.nc")
    crs, transform = read_geotransform("s.nc")
    assert (crs.to_string(), transform) == ("EPSG:32633", list(GEOREFERENCING["transform"][:6]))


def test_crs_of_a_zarr_store_from_gdal_is_read(rng):
    rasterio.shutil.copy(write_raster("s.tif", add_speckle(rng)), "s.zarr", driver="Zarr")
    expected = ("EPSG:32633", [10, 0, 500_160, 0, -10, 4_999_920])
    assert read_geotransform(crop_file("s.zarr")) == expected


def test_window_crops_the_coordinates_that_a_zarr_group_inherits(rng):
    groups = {
        "/": xr.Dataset(coords=COORDINATES),
        "/a": xr.Dataset({"VV": (DIMS, add_speckle(rng))}),
    }
    xr.DataTree.from_dict(groups).to_zarr("s.zarr")
    result = xr.load_datatree(crop_file("s.zarr"), engine="zarr")["a"]
    np.testing.assert_array_equal(result.x, COORDINATES["x"][16:64])


def test_window_moves_every_pixel_position_and_drops_extents(rng):
    mapping = {
        "wkt": UTM.to_wkt(),
        "i2m": "10.0,0.0,0.0,-10.0,5.0E5,5000000.0",
        "gcps": json.dumps({"features": [{"properties": {"row": 10, "col": 20.5}}]}),
        "rpcs": json.dumps({"line_off": 32, "samp_off": 48, "lat_off": 45}),
    }
    tie_points = {"offset_x": 0.5, "offset_y": 0.5, "subsampling_x": 48, "subsampling_y": 64}
    variables = {
        "VV": (DIMS, add_speckle(rng)),
        "crs": ((), 0, mapping),
        "latitude": (("tp_y", "tp_x"), np.ones((2, 3)), tie_points),
    }
    xr.Dataset(variables, attrs={"geospatial_lat_min": 45, "title": "a"}).to_netcdf("s.nc")
    result = xr.load_dataset(path := crop_file("s.nc"))
    assert read_geotransform(path) == ("EPSG:32633", [10, 0, 500_160, 0, -10, 4_999_920])
    assert result.crs.i2m == "10.0,0.0,0.0,-10.0,500160.0,4999920.0"
    assert json.loads(result.crs.gcps)["features"][0]["properties"] == {"row": 2, "col": 4.5}
    assert json.loads(result.crs.rpcs) == {"line_off": 24, "samp_off": 32, "lat_off": 45}
    assert (result.latitude.offset_x, result.latitude.offset_y) == (-15.5, -7.5)
    assert result.attrs == {"title": "a"}


def test_cropped_coordinate_keeps_its_bounds_but_not_its_range(rng):
    x, attrs = COORDINATES["x"], {"bounds": "x_bounds", "valid_min": 500_005}
    variables = {"VV": (DIMS, add_speckle(rng)), "x_bounds": (("x", "v"), np.c_[x - 5, x + 5])}
    xr.Dataset(variables, {"x": ("x", x, attrs)}).to_netcdf("s.nc")
    result = xr.load_dataset(crop_file("s.nc"))
    assert (result.x.attrs, result.x_bounds[0, 0]) == ({"bounds": "x_bounds"}, 500_160)


def test_large_hdf5_attribute_is_copied(rng):
    with h5py.File("s.h5", "w", libver="latest") as file:
        file["VV"], file.attrs["orbit"] = add_speckle(rng), np.arange(10_000.0)
    with h5py.File(crop_file("s.h5")) as file:
        np.testing.assert_array_equal(file.attrs["orbit"], range(10_000))


def test_window_does_not_move_another_grid(rng):
    variables = {
        "VV": (DIMS, add_speckle(rng), {"grid_mapping": "fine"}),
        "elevation": (("y2", "x2"), np.ones((8, 12)), {"grid_mapping": "coarse"}),
        "fine": ((), 0, {"GeoTransform": "0 10 0 0 0 -10"}),
        "coarse": ((), 0, {"GeoTransform": "0 80 0 0 0 -80"}),
    }
    xr.Dataset(variables).to_netcdf("s.nc")
    result = xr.load_dataset(crop_file("s.nc"))
    assert result.fine.GeoTransform == "160.0 10.0 0.0 -80.0 0.0 -10.0"
    assert result["coarse"].GeoTransform == "0 80 0 0 0 -80"
