"""Attributes that xarray and rioxarray keep through indexing and arithmetic."""

import numpy as np
import pytest
import xarray as xr

import speckle_runner as sr

INTENSITY = np.random.default_rng(0).gamma(4, 0.025, (48, 48)).astype(np.float32)


@pytest.mark.parametrize("convert", [lambda f: 10 * np.log10(f), lambda f: 5 * f])
def test_valid_range_from_before_a_computation_is_rejected(convert):
    array = xr.DataArray(convert(INTENSITY), dims=("y", "x"), attrs={"valid_range": [0.0, 1.0]})
    with pytest.raises(sr.InputError, match=r"Remove .*valid_range"):
        sr.despeckle(array, "lee", looks=4)


def test_valid_range_masks_a_majority_of_fill():
    values = INTENSITY.copy()
    values[:38] = -1
    array = xr.DataArray(values, dims=("y", "x"), attrs={"valid_min": 0.0})
    result = sr.despeckle(array, "lee", domain="intensity", looks=4)
    np.testing.assert_array_equal(result.isnull(), values < 0)


@pytest.mark.parametrize("bands", [[1, 2, 3], [3, 2], 2])
def test_each_band_has_its_own_unit_and_name(bands):
    array = xr.DataArray(
        np.stack([INTENSITY, np.sqrt(INTENSITY), 30 + INTENSITY]),
        dims=("band", "y", "x"),
        coords={"band": [1, 2, 3]},
        attrs={"units": ("intensity", "amplitude", "degree"), "long_name": ("VV", "VH", "angle")},
    )
    estimate = sr.despeckle(INTENSITY, "lee", domain="intensity", looks=4)
    expected = array.copy(data=np.stack([estimate, np.sqrt(estimate), 30 + INTENSITY]))
    result = sr.despeckle(array.sel(band=bands), "lee", looks=4)
    np.testing.assert_allclose(result, expected.sel(band=bands), rtol=1e-4)


def test_recommended_nodata_of_packed_band_keeps_valid_pixels():
    raw_values = np.round(1000 * np.log10(INTENSITY)).astype(np.int16)
    raw_values[:6, :9], raw_values[30, 30] = -32000, -320
    array = xr.DataArray(raw_values, dims=("y", "x"), attrs={"units": "dB", "scale_factor": 0.01})
    with pytest.raises(sr.InputError, match=r"nodata=-32000$"):
        sr.despeckle(array, "lee", looks=4)
    result = sr.despeckle(array, "lee", looks=4, nodata=-32000)
    np.testing.assert_array_equal(result.isnull(), raw_values == -32000)


def test_nodata_of_decoded_array_is_a_decoded_value():
    raw_values = np.round(1000 * np.log10(INTENSITY)).astype(np.int16)
    raw_values[:6, :9], raw_values[30, 30] = -32000, -320
    variable = ("y", "x"), raw_values, {"units": "dB", "scale_factor": 0.01}
    array = xr.decode_cf(xr.Dataset({"VV": variable})).VV
    with pytest.raises(sr.InputError, match=r"nodata=-320$"):
        sr.despeckle(array, "lee", looks=4)
    result = sr.despeckle(array, "lee", looks=4, nodata=-320)
    np.testing.assert_array_equal(result.isnull(), raw_values == -32000)


@pytest.mark.parametrize(
    ("attrs", "offsets"), [({"add_offset": 0.5}, (0.5, 0.5)), ({"offsets": (0, 0.5)}, (0, 0.5))]
)
def test_each_band_has_its_own_scale_and_offset(attrs, offsets):
    raw_values, scales = np.rint(1e4 * INTENSITY).astype(np.uint16), (1e-3, 2e-4)
    array = xr.DataArray([raw_values] * 2, {"band": [1, 2]}, ("band", "y", "x"))
    array.attrs = attrs | {"scales": scales}
    for bands in ([2, 1], 2):
        result = sr.despeckle(array.sel(band=bands), "lee", domain="intensity", looks=4)
        values = raw_values * scales[1] + offsets[1]
        expected = sr.despeckle(values, "lee", domain="intensity", looks=4)
        np.testing.assert_allclose(result.values.reshape(-1, 48, 48)[0], expected, rtol=1e-4)
        assert not result.attrs
    with pytest.raises(sr.InputError, match="mask_and_scale=True"):
        sr.despeckle(array.sel(band=2, drop=True), "lee", domain="intensity")
