"""The keys that an error recommends make the same command succeed, in the same output directory."""

import re
import shlex
from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import tifffile
import torch
import xarray as xr
from hydra.core.override_parser.overrides_parser import OverridesParser

import speckle_runner as sr
from speckle_runner.cli import train
from speckle_runner.cli.command import print_summary, wrap_command
from speckle_runner.cli.config.compose import build_run_settings
from speckle_runner.operators import FunctionOperator
from speckle_runner.runner.job import run_job
from speckle_runner.runner.plan import plan_job
from speckle_runner.studies.camera_frames import record_frame, simulate_defocused_field
from speckle_runner.studies.safe_product import SyntheticProduct
from tests.cli.test_configs import compose_values
from tests.support.multilook import draw_normal
from tests.support.scenes import (
    REFLECTIVITY,
    add_speckle,
    simulate_terrain,
    to_db,
    write_named_bands,
    write_raster,
)

SAR, SERIES, POLSAR = "task=sar solver=lee", "task=series solver=quegan", "task=polsar"
INTENSITY = f"{SAR} task.domain=intensity"
SIGNAL = "task=signal solver.vartheta=1 solver.T=2"
BOXCAR = f"{POLSAR} solver=boxcar"
CAMERA = "task=holography solver=average task.wavelength=633e-9 task.pixel_pitch=5e-6"
pytestmark = pytest.mark.usefixtures("disable_charts")


compose_defaults = cache(compose_values)


@wrap_command
def run_single_job(arguments):
    """Run a job as `speckle-run` does, but compose each pair of task and solver only once."""
    groups = [argument for argument in arguments if argument.startswith(("task=", "solver="))]
    values = deepcopy(compose_defaults(" ".join(sorted(groups))))
    for override in OverridesParser.create().parse_overrides(arguments):
        group, _, key = override.key_or_group.rpartition(".")
        if override.input_line not in groups:
            (values[group] if group else values)[key] = override.value()
    job = plan_job(build_run_settings(values))
    run_job(job, Path(values["output"]), torch.device("cpu"), "")
    return print_summary(Path(values["output"]))


@pytest.fixture
def run_job_only(run_cli, monkeypatch):
    """Return `run_cli` without the composition and the report, which take most of its time."""
    monkeypatch.setattr("tests.conftest.main", run_single_job)
    monkeypatch.setattr("speckle_runner.runner.job.write_report", lambda *_, **__: None)
    return run_cli


def follow_recommendation(run_cli, command_line, pattern, output="out"):
    """Run a command that fails, and again with the keys in its message that match `pattern`.

    For a message that names a key without its value, `pattern` is `KEY -> KEY=VALUE`. A key
    that is to be removed has no replacement after the arrow.
    """
    failed = run_cli(command_line, output="out")
    assert failed.exit_code
    pattern, arrow, replacement = map(str.strip, pattern.partition("->"))
    match = re.search(pattern, failed.stderr)
    assert match, failed.stderr
    keys = shlex.split(replacement if arrow else match[0])
    names = [key.partition("=")[0] for key in keys or [pattern]]
    replaced = tuple(name + separator for name in names for separator in "=.")
    kept = [word for word in command_line.split() if not word.startswith(replaced)]
    result = run_cli("", *kept, *keys, output=output)
    assert result.exit_code == 0, result.stderr
    return result


def save_array(values):
    np.save("a.npy", values)
    return "a.npy"


def write_elevation_series(_, rng):
    for index in range(2):
        np.save(f"terrain{index}.npy", simulate_terrain(rng))
    return "terrain*.npy"


def write_fill(f, value):
    return write_raster("a.tif", np.where(np.indices(f.shape)[0] < 9, np.float32(value), f))


def write_dates(*images):
    for index, image in enumerate(images):
        write_raster(f"2024010{index}_VV.tif", image)
    return "*.tif"


def write_variables(**images):
    xr.Dataset({name: (("y", "x"), image) for name, image in images.items()}).to_netcdf("a.nc")
    return "a.nc"


def draw_signed(rng):
    return (np.sqrt(REFLECTIVITY) * rng.normal(size=REFLECTIVITY.shape)).astype("f4")


def draw_multilook_counts(rng):
    return np.rint(add_speckle(rng, np.tile(2e4 * REFLECTIVITY, (3, 2)), 7)).astype("u2")


def draw_field(rng, *band_shape):
    return draw_normal(rng, *band_shape, 32, 32, is_complex=True).astype("c8")


def write_channels(rng, *names):
    return write_named_bands("a.tif", **{name: draw_field(rng) for name in names})


def write_two_matrices(f, _):
    """Write a C2 and a T2 matrix."""
    elements = {"11": f, "12_real": f / 9, "12_imag": f / 9, "22": f}
    return write_named_bands("a.tif", **{m + key: elements[key] for m in "CT" for key in elements})


def write_element_directory(f, _):
    Path("C2").mkdir()
    for name, values in {"C11": f, "C12_real": f / 9, "C12_imag": f / 9, "C22": f}.items():
        write_raster(f"C2/{name}.tif", values)
    return "C2/C11.tif"


def write_fringes(_, rng):
    first = draw_normal(rng, 64, 64, is_complex=True)
    second = (first + 0.3 * draw_normal(rng, 64, 64, is_complex=True)) * 1j ** np.arange(64)
    return save_array([first, second])


def write_pages(name, *pages, tags=((), ())):
    Path(name).parent.mkdir(exist_ok=True)
    with tifffile.TiffWriter(name) as file:
        for page, extra_tags in zip(pages, tags, strict=True):
            file.write(page, extratags=extra_tags, metadata=None)
    return name


def write_shifted_pages(f, _):
    tags = [[(33550, "d", 3, (1, 1, 0)), (33922, "d", 6, (0, 0, 0, x, 9, 0))] for x in (5, 500)]
    return write_pages("site/a.tif", f, f, tags=tags)


def write_matlab(**images):
    scipy.io.savemat("a.mat", images)
    return "a.mat"


def write_two_grids(f, _):
    xr.Dataset({"VV": (("y", "x"), f), "VH": (("y2", "x"), f[::2])}).to_netcdf("a.nc")
    return "a.nc"


def write_safe_without_noise_table(*_):
    path = SyntheticProduct((48, 96)).write(Path.cwd(), lambda rows, columns: 0.1)
    next(path.rglob("noise*.xml")).write_text("")
    return path


def write_frames(rng, *phases, carrier=(0.25, 0.25)):
    _, field = simulate_defocused_field(np.ones((128, 128)), 0.003, 0.3, rng)
    return save_array(np.squeeze([record_frame(field, carrier, rng, phase) for phase in phases]))


def write_slope(f, rng):
    return write_raster("a.tif", f, rng.rayleigh(12, f.shape).astype("f4"))


RASTER_CASES = {
    "float as amplitude": (SAR, lambda f, _: save_array(f), "task.domain=amplitude"),
    "float as intensity": (SAR, lambda f, _: save_array(f), "task.domain=intensity"),
    "float as log": (SAR, lambda f, _: save_array(5 + np.log(f)), "task.domain=log"),
    "multilook counts": (
        SAR,
        lambda _, r: save_array(draw_multilook_counts(r)),
        r"task.domain=\w+",
    ),
    "dB as linear": (INTENSITY, lambda f, _: save_array(to_db(f)), "task.domain=db"),
    "linear as dB": (f"{SAR} task.domain=db", lambda f, _: save_array(f), "task.domain=intensity"),
    "bright dB": (SAR, lambda f, _: save_array(to_db(8 * f)), "task.domain=db"),
    "zero-mean dB": (SAR, lambda f, _: save_array(to_db(f) - to_db(f).mean()), "task.domain=db"),
    "scaled dB": (SAR, lambda f, _: save_array(100 * to_db(f)), r"task.domain=db task.scale=\S+"),
    "fill": (INTENSITY, lambda f, _: write_fill(f, -9999), r"task.nodata=\S+"),
    "overflow": (
        f"{SAR} task.domain=amplitude",
        lambda f, _: write_fill(f, 1e30),
        r"task.nodata=\S+",
    ),
    "constant fill": (
        INTENSITY,
        lambda f, _: write_named_bands("a.tif", VV=f, VH=np.full_like(f, -9999)),
        r"task.nodata=\S+",
    ),
    "cross term": (
        INTENSITY,
        lambda f, r: write_named_bands("a.tif", C12_real=draw_signed(r), C11=f),
        r"task.variables=\S+",
    ),
    "name with a comma": (
        INTENSITY,
        lambda f, r: write_named_bands("a.tif", **{"phase": draw_signed(r), "VV, linear": f}),
        r"task.bands=\S+",
    ),
    "within a selection": (
        f"{INTENSITY} task.bands=[2,3]",
        lambda f, r: write_named_bands("a.tif", VH=f, i=draw_signed(r), VV=f),
        r"task.bands=\S+",
    ),
    "I and Q with a signed band": (
        SAR,
        lambda _, r: write_variables(**{f"{n}_VV": draw_signed(r) for n in ("h2ph", "i", "q")}),
        r"task.variables=\S+",
    ),
    "power named as a phase": (
        INTENSITY,
        lambda f, _: write_named_bands("a.tif", phase=f),
        r"task.variables=\S+",
    ),
    "unnamed variables": (
        INTENSITY,
        lambda f, _: write_variables(**{"first image": f, "second": f}),
        r"task.variables=\[.*\]",
    ),
    "bands first": (
        INTENSITY,
        lambda f, _: save_array(f[:24].reshape(8, 16, 18)),
        "task.band_axis=0",
    ),
    "bands last": (
        INTENSITY,
        lambda f, _: save_array(f[:24].reshape(18, 16, 8)),
        "task.band_axis=2",
    ),
    "time last": (
        f"{SERIES} task.domain=intensity",
        lambda f, r: save_array(np.dstack([f, add_speckle(r)])),
        "task.band_axis=2",
    ),
    "image as covariance": (POLSAR, lambda f, _: save_array(to_db(f)), "task=sar"),
    "covariance fill": (
        f"{POLSAR} solver=boxcar",
        lambda f, _: save_array(
            np.where(f > 0.3, -9999, f)[..., None, None] * np.eye(2, dtype="c8")
        ),
        r"task.nodata=\S+",
    ),
    "dB for inpainting": ("task=inpainting", lambda f, _: save_array(to_db(f)), "task.domain=db"),
    "complex with a domain": (INTENSITY, lambda _, r: save_array(draw_field(r)), "task.domain ->"),
    "ambiguous band omitted": (INTENSITY, write_slope, r"task.bands=\S+(?= to omit)"),
    "ambiguous band despeckled": (INTENSITY, write_slope, r"task.bands=\S+(?= to despeckle)"),
    "variable of unnamed bands": (
        f"{INTENSITY} task.variables=[VV]",
        lambda f, _: save_array(f),
        "use task.bands -> task.bands=[1] task.variables=null",
    ),
    "several grids": (INTENSITY, write_two_grids, r"task.variables=\S+"),
    "MATLAB variables": (INTENSITY, lambda f, _: write_matlab(a=f, b=f), r"task.variables=\S+"),
    "page shapes": (INTENSITY, lambda f, _: write_pages("site/a.tif", f, f[:32]), 'input=".*"'),
    "page positions": (INTENSITY, write_shifted_pages, 'input=".*"'),
    "bbox without coordinates": (
        f"{INTENSITY} task.bbox=[1,1,2,2]",
        lambda f, _: save_array(f),
        "use task.window -> task.window=[0,0,32,32] task.bbox=null",
    ),
    "projected bbox": (
        f"{INTENSITY} task.bbox=[500000,4999600,500400,5000000]",
        lambda f, _: write_raster("a.tif", f),
        "task.bbox_crs -> task.bbox_crs=EPSG:32633",
    ),
    "int16 with a mask": (
        f"{INTENSITY} task.output_domain=db task.output_dtype=int16",
        lambda f, _: write_named_bands("a.tif", VV=f, mask=np.ones_like(f)),
        "task.bands -> task.bands=[1]",
    ),
    "iterates of two bands": (
        f"{INTENSITY} save_iterates=[1]",
        lambda f, _: save_array([f, f]),
        "task.bands -> task.bands=[1]",
    ),
    "reference of two bands": (
        f"{INTENSITY} reference=clean.npy",
        lambda f, _: np.save("clean.npy", REFLECTIVITY) or save_array([f, f]),
        "task.bands -> task.bands=[1]",
    ),
    "series of elevations": (
        f"{SERIES} task.domain=amplitude",
        write_elevation_series,
        r"task.bands=\S+",
    ),
    "SAFE as a series": (
        "task=series",
        write_safe_without_noise_table,
        "task=sar -> task=sar task.remove_thermal_noise=false solver=lee",
    ),
    "noise table": (SAR, write_safe_without_noise_table, "task.remove_thermal_noise=false"),
    "raster as covariance": (POLSAR, lambda f, _: write_raster("a.tif", to_db(f[:32])), "task=sar"),
    "incomplete matrix": (
        POLSAR,
        lambda f, _: write_named_bands("a.tif", C11=f[:16], C22=f[16:32]),
        "task=sar task.domain=intensity",
    ),
    "two matrices": (BOXCAR, write_two_matrices, "task.variables -> task.variables=[C11,C12,C22]"),
    "five channels": (
        BOXCAR,
        lambda _, r: write_channels(r, "HH", "HV", "VH", "VV", "RH"),
        "task.variables -> task.variables=[HH,VV]",
    ),
    "matrix element": (BOXCAR, write_element_directory, "its directory.*C2 -> input=C2"),
    "fringes": (BOXCAR, write_fringes, "task=insar"),
    "dB as a pair": (
        "task=insar",
        lambda f, _: save_array(to_db([f[:32, :40], f[32:, :40]])),
        "task=series",
    ),
    "frame without optics": (
        "task=holography solver=average",
        lambda _, r: write_frames(r, 0),
        "task.wavelength and task.pixel_pitch -> task.wavelength=633e-9 task.pixel_pitch=5e-6 "
        "task.distance=0.003",
    ),
    "no focus": (CAMERA, lambda _, r: write_frames(r, 0), "task.distance -> task.distance=0.003"),
    "frame without fringes": (
        CAMERA,
        lambda f, _: save_array(f),
        "task=sar -> task=sar solver=lee task.domain=intensity",
    ),
    "phase shifts": (
        f"{CAMERA} task.distance=0.003",
        lambda _, r: write_frames(r, *np.arange(4) * np.pi / 2, carrier=(0, 0)),
        "task.phase_shifts -> task.phase_shifts=[0,90,180,270]",
    ),
}


@pytest.mark.parametrize(("keys", "write", "pattern"), RASTER_CASES.values(), ids=RASTER_CASES)
def test_recommendation_for_raster_succeeds(run_job_only, rng, keys, write, pattern):
    follow_recommendation(run_job_only, f"{keys} input={write(add_speckle(rng), rng)}", pattern)


def test_recommendation_for_copied_band_succeeds(run_job_only, rng):
    command_line = f"{INTENSITY} input={save_array(simulate_terrain(rng))}"
    follow_recommendation(run_job_only, command_line, r"task.bands=\S+", output="new")


def test_recommendation_for_series_without_an_aligned_majority_succeeds(run_job_only, rng, image):
    u = np.kron(image, np.ones((2, 2))) ** 2 + 0.01
    pattern = write_dates(*(add_speckle(rng, np.roll(u, shift, 1)) for shift in (0, 6, 12)))
    command_line = f"{SERIES} task.domain=intensity input={pattern}"
    follow_recommendation(run_job_only, command_line, "task.check_registration=false")


@pytest.mark.parametrize(
    ("text", "pattern", "level"),
    [
        ("2,5\n" * 20, "task.separator=semicolon task.decimal=comma", 2.5),
        ("power\n" + "1.000\n999\n" * 10, "task.decimal=comma", 1000),
        ("power\n" + "1,000\n999\n" * 10, "task.decimal=point", 1000),
        ("1550 nm\n" + "2.5\n" * 20, r'task.column=".*"', 2.5),
        ("$a'1.5\n" + "2.5\n" * 20, "task.column=.*", 2.5),
        ("2,5\n" * 20, "task.column -> task.column=2", 5),
        ("time,power\n" + "1,2.5\n" * 20, "task.column -> task.column=power", 2.5),
        ("0\n" + "2.5\n" * 20, "task.column -> task.column=\"'0'\"", 2.5),
        ("a 2.5\n" * 20, "task.separator -> task.separator=space", 2.5),
    ],
    ids=[
        *("separator", "comma", "point", "number in name", "quote in name", "two numbers"),
        *("two columns", "default header", "space"),
    ],
)
def test_recommendation_for_csv_succeeds(run_job_only, text, pattern, level):
    Path("a.csv").write_text(text)
    result = follow_recommendation(run_job_only, f"{SIGNAL} task.L=10 input=a.csv", pattern)
    np.testing.assert_allclose(result.load_array("a"), [level] * 20, rtol=0.05)


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        ("task=sar solver=lee task.domain=log", "task.domain=db"),
        ("task=sar solver.prior=tv", "solver=bcd_log"),
        ("task=grmm task.block=8 task.sigma_z=0.1 solver=dncnn", "solver=auto"),
        ("task=sar solver=lee device=cuda:99", "device=cpu"),
        ("task=brmm task.block=8 solver=vamp", "solver=auto"),
        ("task=sar solver=lee hydra.job.chdir=true", "hydra.job.chdir ->"),
        (
            "task=sar solver=lee hydra.sweep.dir=other",
            "hydra.sweep.dir ->",
        ),
        ("task=sar solver=lee seed=0,1", "-m"),
        ("task=sar solver=lee hydra.searchpath=[.]", "hydra.searchpath ->"),
    ],
)
def test_recommendation_for_simulation_succeeds(run_cli, keys, pattern):
    follow_recommendation(run_cli, f"{keys} crop=[96,64,16,16]", pattern)


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        (
            "-m task.L=interval(1,2)",
            "hydra/sweeper=optuna -> hydra/sweeper=optuna hydra.sweeper.n_trials=1",
        ),
        (
            "-m seed=0,1 hydra.sweep.subdir=a",
            r"hydra.job.num -> hydra.sweep.subdir=${hydra.job.num}",
        ),
    ],
)
def test_recommendation_for_sweep_succeeds(run_cli, keys, pattern):
    follow_recommendation(run_cli, f"{SAR} crop=[96,64,16,16] {keys}", pattern)


def test_recommended_training_command_gives_usable_weights(run_cli, image, save_png):
    for index in range(4):
        save_png(f"photos/{index}.png", image)
    command_line = "task=ormm task.block=8 task.L=3 solver=istanet crop=[96,64,16,16]"
    message = run_cli(command_line).stderr
    arguments, key = re.search(r"`speckle-train (.*)`, then set (\S+)", message).groups()
    assert train.main([*arguments.split(), "steps=1", "batch=1", "images=photos"]) == 0
    assert run_cli(command_line, key).exit_code == 0


def test_recommended_task_despeckles_unaligned_acquisitions(run_job_only, rng, image):
    u = np.kron(image, np.ones((2, 2))) ** 2 + 0.01
    path = save_array([to_db(add_speckle(rng, np.roll(u, shift, 1) / 9)) for shift in (0, 6, 12)])
    follow_recommendation(run_job_only, f"{SERIES} input={path}", "task=sar -> task=sar solver=lee")


def test_recommended_search_keys_succeed(run_cli):
    command_line = f"{SAR} crop=[96,64,16,16] hydra/sweeper=optuna hydra.sweeper.n_trials=1"
    follow_recommendation(run_cli, command_line, "KEY=interval -> task.L=interval(1,2)")


@pytest.mark.parametrize("task", ["ormm", "holography"])
def test_recommended_task_reads_multilook_file(run_cli, image, task):
    np.savez("a.npz", **sr.simulate(image[:16, :16], sr.Ormm(block=8)))
    follow_recommendation(run_cli, f"task={task} solver=average input=a.npz", "task=multilook")


def test_recommended_solver_supports_one_matrix_per_look(run_cli, rng):
    a = rng.normal(size=(20, 8, 16))
    y = np.einsum("lmn,bnl->bml", a, 0.5 * rng.normal(size=(16, 16, 20)))
    np.savez("a.npz", y=y, A=a, image_shape=(16, 16))
    follow_recommendation(run_cli, "task=multilook solver=rms input=a.npz", "solver=auto")


@pytest.mark.parametrize(("solver", "shape"), [("learned", (8, 8)), ("bcd_log", (64,))])
def test_recommended_solver_supports_custom_operator(solver, shape):
    operator = FunctionOperator(lambda x: 2 * x, lambda y: 2 * y, shape)
    with pytest.raises(sr.InputError, match=r"use solver=bcd$"):
        sr.restore(np.ones(shape), solver, operator=operator, looks=10)
    estimate = sr.restore(np.ones(shape), "bcd", operator=operator, looks=10)
    np.testing.assert_allclose(estimate, 0.5, rtol=0.05)


@pytest.mark.parametrize("solver", ["vamp", "istanet"])
def test_recommended_solver_supports_a_complex_selection_matrix(rng, solver):
    a = np.eye(16, dtype=complex)[::2]
    y = a @ draw_normal(rng, 16, 16, 20, is_complex=True) / 2
    measurements = {"y": y, "A": a, "image_shape": (16, 16)}
    with pytest.raises(sr.InputError, match=r"solver=auto$"):
        sr.reconstruct(measurements, solver)
    assert np.median(sr.reconstruct(measurements, "auto")) == pytest.approx(0.5, rel=0.25)


def test_aperture_of_another_measurement_can_be_omitted(image):
    measurements = dict(sr.simulate(image[:32, :32], sr.Holography(aperture=0.5)))
    measurements["aperture"] = np.roll(measurements["aperture"], 6, 0)
    with pytest.raises(sr.ModelMismatchError, match="Omit either array"):
        sr.reconstruct(measurements)
    assert np.isfinite(sr.reconstruct({"y": measurements["y"]})).all()


def test_recommendations_for_arrays_and_xarray_succeed(rng):
    f = add_speckle(rng)
    array = xr.DataArray([f, f], {"band": [1, 2]}, ("band", "y", "x"), "mask")
    for scene, keywords, message, corrected_scene, corrected_keywords in [
        (array.values, {"variables": ["VV"]}, "use bands", array.values, {"bands": [1]}),
        (array, {"bands": [1]}, r"use \.sel", array.sel(band=1), {}),
        (array, {"full": True}, r"\.values", array.values, {"full": True}),
        (array.to_dataset(), {}, "pass the DataArray", array, {}),
    ]:
        with pytest.raises(sr.InputError, match=message):
            sr.despeckle(scene, "lee", domain="intensity", looks=4, **keywords)
        result = sr.despeckle(
            corrected_scene, "lee", domain="intensity", looks=4, **corrected_keywords
        )
        assert np.std(getattr(result, "estimate", result)) < f.std()
