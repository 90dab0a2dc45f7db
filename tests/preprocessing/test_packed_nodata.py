"""`task.nodata` in a band of packed integers."""

import numpy as np
import pytest
import xarray as xr

from speckle_runner.io.source import Encoding


def test_recommended_nodata_keeps_valid_pixels(run_cli, tmp_path):
    intensity = np.random.default_rng(0).gamma(4, 0.025, (48, 48))
    raw_values = np.round(1000 * np.log10(intensity)).astype(np.int16)
    # The unpacked fill value, -320, is also a valid raw value.
    raw_values[:6, :9], raw_values[30, 30] = -32000, -320
    attrs = {"units": "dB", "scale_factor": 0.01}
    xr.DataArray(raw_values, dims=("y", "x"), name="VV", attrs=attrs).to_netcdf(tmp_path / "a.nc")
    arguments = "task=sar", "solver=lee", "task.L=4", f"input={tmp_path / 'a.nc'}"
    failed_run = run_cli(*arguments)
    assert "set task.nodata=-32000" in (failed_run.output_directory / "metrics.csv").read_text()
    output_directory = run_cli(*arguments, "task.nodata=-32000").output_directory
    result = xr.load_dataset(output_directory / "arrays/a.nc").VV
    np.testing.assert_array_equal(result.isnull(), raw_values == -32000)


@pytest.mark.parametrize(
    ("nodata", "expected"),
    [(0, [0]), (200, [200]), (-50, [0]), (0.5, [101]), (300, []), (np.nan, [])],
)
def test_nodata_is_raw_if_the_dtype_can_store_it(nodata, expected):
    raw_values, encoding = np.arange(256, dtype=np.uint8), Encoding(scale=0.5, offset=-50)
    mask = encoding.match_nodata(encoding.decode_values(raw_values), nodata, raw_values.dtype)
    assert raw_values[mask].tolist() == expected
