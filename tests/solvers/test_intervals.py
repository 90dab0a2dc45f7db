"""`uncertainty=true`: the location and unit of the bounds, and the solvers that reject it."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
import xarray as xr

import speckle_runner as sr
from speckle_runner.models.intervals import INTERVAL_FACTOR, compute_interval
from speckle_runner.numerics.filters import compute_multiscale_means
from speckle_runner.priors.base import DenoiserOutput
from tests.support.scenes import GEOREFERENCING, REFLECTIVITY, add_speckle, to_db, write_raster

CUSTOM_PRIOR = f"solver.prior={__name__}.FACTOR_TWO_PRIOR"
SAR = f"task=sar uncertainty=true {CUSTOM_PRIOR}"


class FactorTwoPrior:
    """A prior whose interval extends from half to twice its estimate."""

    halo = 8

    def __call__(self, inputs):
        s = inputs.intensity
        v = compute_multiscale_means(s, ~s.isnan(), 2)[-1].clamp_min(1e-6)
        return DenoiserOutput(v, torch.full_like(v, np.log(2) / INTERVAL_FACTOR))


FACTOR_TWO_PRIOR = FactorTwoPrior()


@pytest.mark.parametrize(
    ("domain", "to_domain", "halve_intensity"),
    [
        ("intensity", lambda f: f, lambda u: u / 2),
        ("amplitude", np.sqrt, lambda a: a / 2**0.5),
        ("db", to_db, lambda level: level - to_db(2)),
    ],
)
def test_bounds_have_domain_and_layout_of_result(run_cli, rng, domain, to_domain, halve_intensity):
    f = np.stack([add_speckle(rng), add_speckle(rng, REFLECTIVITY[:, ::-1])], -1)
    f[3, 4] = np.nan
    np.save("in.npy", to_domain(f))
    result = run_cli(f"{SAR} input=in.npy task.domain={domain}")
    lower, upper = np.load(result.output_directory / "uncertainty/in.npy")
    np.testing.assert_allclose(lower, halve_intensity(result.load_array("in")), rtol=1e-5)
    np.testing.assert_allclose(halve_intensity(upper), result.load_array("in"), rtol=1e-5)
    assert result.metrics.interval_width[0] == pytest.approx(0.5, rel=1e-3)
    assert "uncertainty" in (result.output_directory / "report.html").read_text("utf-8")
    assert (result.output_directory / "images/in_uncertainty-band2.png").exists()


def test_geotiff_bounds_hold_lower_then_upper_bands(run_cli, rng):
    f = add_speckle(rng)
    f[:, :9] = 0
    angle = np.broadcast_to(np.linspace(30, 40, 96, dtype=np.float32), REFLECTIVITY.shape)
    write_raster("in.tif", f, angle, attributes={"descriptions": ("VV", "incidence_angle")})
    result = run_cli(f"{SAR} input=in.tif task.domain=intensity")
    with rasterio.open(result.output_directory / "arrays/in.tif") as file:
        u = file.read(1)
    with rasterio.open(result.output_directory / "uncertainty/in.tif") as file:
        assert (file.crs, file.transform) == (GEOREFERENCING["crs"], GEOREFERENCING["transform"])
        assert file.descriptions[::2] == ("VV lower", "VV upper")
        np.testing.assert_allclose(file.read(), [u / 2, angle, 2 * u, angle], rtol=1e-5)


def test_oversampled_scene_has_bounds_at_input_resolution(rng):
    f = np.kron(add_speckle(rng), np.ones((2, 2)))
    result = sr.despeckle(
        f, sr.Learned(prior=FACTOR_TWO_PRIOR), domain="intensity", uncertainty=True
    )
    assert result.noise.oversampling[0] == 2
    np.testing.assert_allclose(result.intervals[1], 2 * result.estimate, rtol=1e-5)


def test_each_acquisition_has_a_bounds_file(run_cli, rng):
    for day in (1, 2):
        Path(f"dates/2024010{day}").mkdir(parents=True)
        write_raster(f"dates/2024010{day}/vv.tif", add_speckle(rng))
    result = run_cli(
        f"task=series solver=learned uncertainty=true {CUSTOM_PRIOR} input=dates "
        "task.domain=intensity"
    )
    for day in (1, 2):
        with rasterio.open(result.output_directory / f"arrays/2024010{day}/vv.tif") as file:
            u = file.read(1)
        with rasterio.open(result.output_directory / f"uncertainty/2024010{day}/vv.tif") as file:
            np.testing.assert_allclose(file.read(), [u / 2, 2 * u], rtol=1e-5)
    assert result.metrics.interval_width.tolist() == pytest.approx([0.5, 0.5], rel=1e-3)


def test_container_bounds_have_band_order_and_nodata_of_result(run_cli, rng):
    f = np.stack([add_speckle(rng), add_speckle(rng, 9 * REFLECTIVITY)])
    f[..., :20] = 0
    xr.Dataset({"VV": (("time", "y", "x"), f)}).to_netcdf("in.nc")
    result = run_cli(f"{SAR} input=in.nc task.domain=intensity task.bands=[2,1]")
    u = xr.load_dataset(result.output_directory / "arrays/in.nc").VV.values
    assert np.isnan(u[..., :20]).all()
    bounds = np.load(result.output_directory / "uncertainty/in.npy")
    np.testing.assert_allclose(bounds, [u / 2, 2 * u], rtol=1e-5)


@pytest.mark.parametrize("despeckle", [sr.despeckle, sr.despeckle_series])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_xarray_bounds_have_a_bound_dimension(rng, despeckle, is_lazy):
    f = xr.DataArray(np.stack([add_speckle(rng), add_speckle(rng)], -1), dims=("y", "x", "time"))
    cube = xr.Dataset({"VV": f, "height": 0 * f[..., 0]}, {"x": 10.0 * np.arange(96)})
    cube = cube.chunk() if is_lazy else cube
    keywords = {"solver": sr.Learned(prior=FACTOR_TWO_PRIOR), "domain": "intensity"}
    result = despeckle(cube, uncertainty=True, **keywords)
    xr.testing.assert_identical(result.estimate, despeckle(cube, **keywords))
    assert list(result.intervals) == ["VV"]
    assert result.intervals.VV.dims == ("bound", *f.dims)
    assert bool(result.intervals.VV.chunks) == is_lazy
    upper = result.intervals.VV.sel(bound="upper", drop=True)
    xr.testing.assert_allclose(upper, 2 * result.estimate.VV)
    array_intervals = despeckle(cube.VV, uncertainty=True, **keywords).intervals
    xr.testing.assert_allclose(array_intervals, result.intervals.VV)


def test_log_domain_interval_width_is_offset_invariant(rng):
    levels, solver = to_db(add_speckle(rng)), sr.Learned(prior=FACTOR_TWO_PRIOR)
    results = (
        sr.despeckle(levels + offset, solver, domain="log", uncertainty=True) for offset in (0, 100)
    )
    width, offset_width = (result.table.interval_width[0] for result in results)
    assert 0 < width == pytest.approx(offset_width, rel=0.01)


def test_unbounded_spread_gives_finite_bounds():
    lower, upper = compute_interval(torch.tensor([1e-6, 2.0]), torch.tensor([100.0, 0.0]))
    assert lower.log().isfinite().all()
    assert upper.tolist() == [20, 2]


def test_resume_recomputes_missing_bounds(run_cli, image_path):
    command_line = f"{SAR} images={image_path}"
    bounds = run_cli(command_line, output="resumed").output_directory / "uncertainty/photo.npy"
    bounds.unlink()
    assert run_cli(command_line, output="resumed").exit_code == 0
    assert np.load(bounds).shape == (2, 64, 64)


@pytest.mark.parametrize(
    "command_line",
    ["solver=dipm3", "solver.prior=tv", "task=sar solver=lee", "task=polsar"],
)
def test_solver_without_intervals_rejects_uncertainty(run_cli, command_line):
    result = run_cli(f"{command_line} uncertainty=true")
    assert (result.exit_code, result.output_directory.exists()) == (2, False)
    assert "gives no intervals" in result.stderr


def test_prior_without_spread_rejects_uncertainty(rng):
    solver = sr.Learned(prior=lambda image, noise: image)
    with pytest.raises(sr.InputError, match="requires a prior that returns `spread`"):
        sr.despeckle(add_speckle(rng), solver, domain="intensity", uncertainty=True)
