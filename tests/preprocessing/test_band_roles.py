import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image
from scipy import ndimage
from skimage import data

import speckle_runner as sr
from speckle_runner.io.band_names import BandType, classify_band_name
from speckle_runner.io.source import BandInfo
from speckle_runner.preprocessing.classification.backscatter import (
    classify_auxiliary_band,
    measure_texture,
)
from tests.support.scenes import (
    REFLECTIVITY,
    add_speckle,
    apply_lee,
    despeckle_file,
    simulate_terrain,
    to_db,
    write_named_bands,
    write_raster,
)


def make_auxiliary_layers(rng):
    elevation = simulate_terrain(rng)
    return {
        "elevation": elevation,
        "integer elevation": np.rint(elevation),
        "local angle": 38 + 6 * (slope := np.gradient(elevation, axis=1)) / slope.std(),
        "ellipsoid angle": np.tile(np.linspace(30, 31, 96), (64, 1)),
        "classes": 10.0 * np.digitize(elevation, [350, 400, 450]),
        "mask": 1.0 * (rng.random(REFLECTIVITY.shape) < 0.3),
    }


@pytest.mark.parametrize("domain", ["intensity", "db"])
def test_unnamed_auxiliary_bands_are_copied_exactly(rng, domain):
    f, layers = add_speckle(rng).astype(float), list(make_auxiliary_layers(rng).values())
    f = to_db(f) if domain == "db" else f
    result = despeckle_file(write_raster("s.tif", f, *layers), domain=domain)
    np.testing.assert_allclose(result.bands[0], apply_lee(f, domain), rtol=1e-5)
    np.testing.assert_array_equal(result.bands[1:].filled(-1), layers)
    assert re.findall(r"band (\d)", result.diagnostics["passed_through"]) == list("234567")


def test_single_auxiliary_band_is_despeckled_only_if_selected(run_cli, rng):
    for name, layer in make_auxiliary_layers(rng).items():
        assert classify_auxiliary_band(measure_texture([layer])), name
    elevation = simulate_terrain(rng).astype("f4")
    write_raster("s.tif", elevation)
    result = run_cli("task=sar input=s.tif")
    assert (result.exit_code, result.metrics.status[0]) == (1, "nothing_despeckled")
    assert "task.bands=[1]" in result.stderr
    write_raster("t.tif", to_db(add_speckle(rng)))
    assert run_cli("task=sar solver=lee input=*.tif").exit_code == 0
    with rasterio.open(result.output_directory / "arrays" / "s.tif") as file:
        np.testing.assert_array_equal(file.read(1), elevation)
    assert (despeckle_file("s.tif", domain="amplitude", bands=[1], L=50).bands != elevation).any()
    with pytest.warns(RuntimeWarning, match="nothing was despeckled"):
        np.testing.assert_array_equal(sr.despeckle(elevation), elevation)


@pytest.mark.parametrize(
    "convert", [np.asarray, np.sqrt, to_db, lambda f: np.rint(200 * np.sqrt(f))]
)
@pytest.mark.parametrize(("looks", "width"), [(1, 0), (4, 1), (100, 0), (100, 0.7), (1000, 0)])
def test_weak_or_correlated_speckle_is_classified_as_backscatter(rng, convert, looks, width):
    u = (data.brick()[:128, :128] / 255) ** 2
    noise = ndimage.gaussian_filter(rng.normal(size=u.shape), width)
    f = u * np.exp(noise / noise.std() / looks**0.5)
    assert classify_auxiliary_band(measure_texture([convert(f)])) is None


@pytest.mark.parametrize(
    ("band_type", "names"),
    [
        (
            BandType.BACKSCATTER,
            "VV_masked Sigma0_VH_db gamma0 HHHH C22 T11.bin sigmaNought a/b/HV VVdB",
        ),
        (
            BandType.AUXILIARY,
            "localIncidenceAngle layover_shadow_mask DEM coh_IW1_VV numberOfLooks",
        ),
        (BandType.DOUBTFUL, "VV_mask gamma0_slope_corrected"),
        (BandType.RATIO, "VV/VH VH-VV vv_vh_ratio Sigma0_VV/Sigma0_VH"),
        (BandType.CROSS_TERM, "C13_real.bin T23_imag HHHV i_ifg_VV"),
        (BandType.PHASE, "Phase_VV phase_angle"),
        (BandType.I, "i_IW1_VV real I"),
        (BandType.UNKNOWN, "Band1 tangled demo_3"),
    ],
)
def test_band_names_are_classified(band_type, names):
    assert {name: classify_band_name(BandInfo(name)) for name in names.split()} == dict.fromkeys(
        names.split(), band_type
    )


@pytest.mark.parametrize("names", [("VV", "VH", "VV/VH"), ("", "", "")])
@pytest.mark.parametrize(
    ("domain", "formula"),
    [
        ("db", np.subtract),
        ("db", np.divide),
        ("intensity", np.divide),
        ("intensity", lambda a, b: to_db(b / a)),
    ],
)
def test_ratio_band_is_recomputed_from_results(rng, names, domain, formula):
    vv, vh = (
        to_db(f) if domain == "db" else f
        for f in (add_speckle(rng), add_speckle(rng, REFLECTIVITY / 5))
    )
    write_raster("s.tif", vv, vh, formula(vv, vh), attributes={"descriptions": names})
    output = despeckle_file("s.tif", domain=domain).bands
    np.testing.assert_allclose(
        output[:2], [apply_lee(vv, domain), apply_lee(vh, domain)], rtol=1e-5
    )
    np.testing.assert_allclose(output[2], formula(output[0], output[1]), rtol=1e-4, atol=1e-4)


def test_leading_ratio_band_is_detected_but_sum_band_is_not(rng):
    vv, vh = add_speckle(rng), add_speckle(rng, REFLECTIVITY / 5)
    result = despeckle_file(write_raster("s.tif", to_db(vv / vh), to_db(vv), to_db(vh)))
    assert result.diagnostics["recomputed"] == "band 1 = band 2 - band 3"
    assert not despeckle_file(
        write_raster("s.tif", vv, vh, vv + vh), domain="intensity"
    ).diagnostics


def test_named_iq_bands_are_combined(rng):
    i, q = np.rint(30 * np.sqrt(REFLECTIVITY) * rng.normal(size=(2, *REFLECTIVITY.shape))).astype(
        "i2"
    )
    i[(i == 0) & (q == 0)] = 1
    write_raster("s.tif", i, q, nodata=0, attributes={"descriptions": ("i_VV", "q_VV")})
    result = despeckle_file("s.tif")
    np.testing.assert_allclose(result.bands.filled(0), [apply_lee(i + 1j * q, None)], rtol=1e-5)
    with rasterio.open(result.path) as file:
        assert file.descriptions == ("Amplitude_VV",)
    write_raster("s.ntf", i, q, driver="NITF", georeferencing={}, ISUBCAT="I,Q")
    np.testing.assert_allclose(despeckle_file("s.ntf").bands, result.bands, rtol=1e-5)
    with pytest.raises(sr.InputError, match="two bands named i and q"):
        sr.despeckle(np.stack([i, q], -1))


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2"])
def test_unnamed_integer_phase_is_rejected(rng, dtype):
    phase = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, REFLECTIVITY.shape, dtype)
    write_raster("s.tif", (150 * np.sqrt(add_speckle(rng))).astype(dtype), phase)
    with pytest.raises(sr.InputError, match=r"band 2 is a phase.*task.bands=\[1\]"):
        despeckle_file("s.tif", domain="amplitude")


def test_cross_terms_and_phases_are_rejected_with_valid_advice(rng):
    fields = rng.normal(size=(2, 4, 64, 192)).view(complex)
    (c11, c12), (_, c22) = np.einsum("ilhw,jlhw->ijhw", fields, fields.conj()).astype("c8")
    write_named_bands("named.tif", C11=c11.real, C12_real=c12.real, C12_imag=c12.imag, C22=c22.real)
    write_raster("unnamed.tif", c11.real, c12.real, c12.imag, c22.real)
    write_raster("phase.tif", c11.real, np.angle(c12) + np.float32(np.pi))
    write_raster("last.tif", c11.real, c22.real, c12.real, c12.imag)
    write_raster("single.tif", c12.real)
    write_raster("T12_real.tif", c12.real + c11.real)
    for name, message in {
        "named.tif": r"cross term.*task.variables=\[C11,C22\]",
        "unnamed.tif": r"cross term.*task.bands=\[1,4\]",
        "phase.tif": r"band 2 is a phase.*task.bands=\[1\]",
        "last.tif": r"cross term.*task.bands=\[1,2\]",
        "single.tif": "cross term",
        "T12_real.tif": "is a cross term",
    }.items():
        with pytest.raises(sr.InputError, match=message):
            despeckle_file(name, domain="intensity")
    output = despeckle_file("named.tif", domain="intensity", variables=["C22", "C11"]).bands
    np.testing.assert_allclose(output, [apply_lee(c22.real), apply_lee(c11.real)], rtol=1e-5)
    assert [file.name for file in Path("results").iterdir()] == ["result.tif"]


UPSAMPLERS = {
    "nearest": partial(ndimage.zoom, order=0),
    "bilinear": partial(ndimage.zoom, order=1),
    "cubic": lambda f, k: np.array(Image.fromarray(f).resize([int(k * n) for n in f.shape[::-1]])),
}


@pytest.mark.parametrize("factor", [2, 3, 5.5, 8])
@pytest.mark.parametrize("upsample", UPSAMPLERS.values(), ids=UPSAMPLERS)
def test_classification_is_invariant_to_upsampling(rng, upsample, factor):
    f, elevation = add_speckle(rng)[:40, 24:72], simulate_terrain(rng)[:40, :48].astype("f4")
    for values in (f, to_db(f), 600 * np.sqrt(f)):
        assert classify_auxiliary_band(measure_texture([upsample(values, factor)])) is None
    assert classify_auxiliary_band(measure_texture([upsample(elevation, factor)]))


def test_upsampled_and_warped_speckle_is_backscatter(rng):
    f = ndimage.rotate(ndimage.zoom(add_speckle(rng), 6, order=1), 12, order=1, cval=np.nan)
    for values in (f, to_db(f), np.rint(1000 * np.sqrt(f))):
        assert classify_auxiliary_band(measure_texture([values])) is None
    hills = ndimage.gaussian_filter(rng.normal(size=(256, 256)), 4)
    assert classify_auxiliary_band(measure_texture([400 + 60 * hills / hills.std()]))


def test_noisy_auxiliary_bands_are_copied(rng):
    layers = [
        np.where(rng.random(REFLECTIVITY.shape) < 0.01, -32768, simulate_terrain(rng)),
        rng.integers(1, 6, REFLECTIVITY.shape),
        rng.beta(5, 2, REFLECTIVITY.shape),
    ]
    for domain, f in (("intensity", add_speckle(rng)), ("db", to_db(add_speckle(rng)))):
        output = despeckle_file(
            write_raster("s.tif", f.astype(float), *layers), domain=domain
        ).bands
        np.testing.assert_allclose(output[0], apply_lee(f, domain), rtol=1e-4)
        np.testing.assert_array_equal(output[1:], layers)


@pytest.mark.parametrize("domain", ["intensity", "db"])
def test_ambiguous_unnamed_band_requires_a_selection(rng, domain):
    elevation = simulate_terrain(rng) + 15 * rng.normal(size=REFLECTIVITY.shape)
    gradient = np.gradient(elevation, 90)
    f = to_db(add_speckle(rng)) if domain == "db" else add_speckle(rng)
    for layer in (elevation, np.degrees(np.arctan(np.hypot(*gradient))), np.exp(gradient[0])):
        with pytest.raises(sr.InputError, match=r"band 1 is backscatter.*=\[2\] to omit.*=\[1,2\]"):
            despeckle_file(write_raster("s.tif", layer, f.astype(float)), domain=domain)


def test_smooth_band_in_other_units_is_copied(rng):
    hills = ndimage.gaussian_filter(rng.normal(size=REFLECTIVITY.shape), 3)
    angle = (38 + 200 * np.gradient(hills / hills.std(), axis=1)).astype("f4")
    result = despeckle_file(write_raster("s.tif", add_speckle(rng), angle), domain="intensity")
    np.testing.assert_array_equal(result.bands[1], angle)


def test_doubtful_name_of_correlated_speckle_requires_a_selection(rng):
    f = ndimage.gaussian_filter(add_speckle(rng, looks=1), 1)
    write_named_bands("s.tif", VH=f / 5, VV_slope_corrected=f)
    with pytest.raises(sr.InputError, match=r"variables=\[VH,VV_slope_corrected\] to despeckle"):
        despeckle_file("s.tif", domain="intensity")
    write_named_bands("s.tif", VH=to_db(f / 5), VV_slope_corrected=to_db(f))
    assert not despeckle_file("s.tif").diagnostics


def test_polarisation_beside_one_at_the_noise_floor_is_despeckled(rng):
    vv = ndimage.gaussian_filter(add_speckle(rng, looks=2), 0.8)
    write_raster("s.tif", vv, add_speckle(rng, np.full(vv.shape, 6e-4)))
    assert not despeckle_file("s.tif", domain="intensity").diagnostics


def test_ratio_band_scaled_to_integers_is_recomputed(rng):
    vv, vh = (
        np.rint(500 * np.sqrt(add_speckle(rng, u))).astype("u2")
        for u in (REFLECTIVITY, REFLECTIVITY / 5)
    )
    output = despeckle_file(
        write_named_bands("s.tif", VV=vv, VH=vh, ratio=(100.0 * vv / vh).astype("u2"))
    ).bands
    np.testing.assert_allclose(output[2], 100 * output[0] / output[1], rtol=1e-5)


def test_unit_metadata_determines_domain(rng):
    f = add_speckle(rng)
    write_raster("s.tif", f, np.sqrt(f), attributes={"units": ("intensity", "amplitude")})
    output = despeckle_file("s.tif").bands
    np.testing.assert_allclose([output[0], output[1] ** 2], [apply_lee(f)] * 2, rtol=1e-3)


@pytest.mark.parametrize("names", [("Sigma0_VV", "Sigma0_VV_db"), ("", "")])
def test_domain_is_decided_for_each_band(rng, names):
    f = add_speckle(rng)
    write_raster("s.tif", f, to_db(f), attributes={"descriptions": names})
    output = despeckle_file("s.tif", domain="intensity").bands
    np.testing.assert_allclose([output[0], 10 ** (output[1] / 10)], [apply_lee(f)] * 2, rtol=1e-3)
    with pytest.raises(sr.InputError, match=r"band 1.*linear, not dB"):
        despeckle_file("s.tif", domain="db")


@pytest.mark.parametrize(
    ("stem", "domain"),
    [
        ("S1A_IW_20200101T161201_DVP_RTC30_G_gpuned_FD6A_VV", "intensity"),
        ("S1A_IW_20200101T161201_DVP_RTC10_G_sauned_FD6A_VV", "amplitude"),
        ("S1A__IW___A_20180810T170656_VV_gamma0-rtc", "intensity"),
        ("N00E100_2020_sl_HH_F02DAR", "amplitude"),
    ],
)
def test_product_name_determines_domain(rng, stem, domain):
    f = add_speckle(rng)
    output = despeckle_file(write_raster(f"{stem}.tif", f)).bands[0]
    np.testing.assert_allclose(output, apply_lee(f, domain), rtol=1e-5)


def test_variable_name_does_not_select_ratio_that_ends_in_it(rng):
    vv, vh = add_speckle(rng), add_speckle(rng)
    write_named_bands("s.tif", **{"VV": vv, "VH": vh, "VV/VH": vv / vh})
    assert len(despeckle_file("s.tif", domain="intensity", variables=["VH"]).bands) == 1
