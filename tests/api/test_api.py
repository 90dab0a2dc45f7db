"""Tensors, batches, full results, keywords and invalid calls of the API."""

import inspect
from dataclasses import fields
from functools import partial

import numpy as np
import pytest
import torch

import speckle_runner as sr
from speckle_runner.settings.tasks import Multilook
from tests.support.scenes import REFLECTIVITY, add_speckle

SMALL_TASK = sr.Ormm(block=8, L=20)
EXPLICIT_BAND = {"domain": "intensity", "bands": [1]}


def despeckle_quegan(dates, **options):
    return sr.despeckle_series(dates, "quegan", domain="intensity", **options)


def despeckle_lee(values, **options):
    return sr.despeckle(values, "lee", domain="intensity", **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.float64])
def test_tensor_input_returns_tensor(rng, dtype):
    f = torch.from_numpy(add_speckle(rng)).to(dtype).requires_grad_()
    u = despeckle_lee(f)
    assert (type(u), u.dtype, u.device) == (torch.Tensor, torch.float32, f.device)
    np.testing.assert_allclose(u, despeckle_lee(f.detach().double().numpy()), rtol=1e-5)


@pytest.mark.parametrize("shape", [(3, 1, 32, 32), (2, 2, 24, 30), (34, 40, 40)])
def test_despeckle_solves_batch_items_independently(rng, shape):
    f = torch.from_numpy(add_speckle(rng, np.ones(shape)))
    expected = torch.stack([despeckle_lee(image, looks=4) for image in f.flatten(0, -3)])
    torch.testing.assert_close(despeckle_lee(f, looks=4), expected.view(shape))


@pytest.mark.parametrize(
    ("task", "solve"),
    [
        (SMALL_TASK, lambda measured, **options: sr.reconstruct(measured, "average", **options)),
        (
            sr.Holography(),
            lambda measured, **options: sr.reconstruct(measured, "average", **options),
        ),
        (sr.Inpainting(), lambda measured, **options: sr.restore(measured, looks=10, **options)),
    ],
)
def test_batch_is_simulated_solved_and_scored_per_image(image, task, solve):
    images = np.stack([image[:32, :32], image[32:, 32:]])
    batch = torch.from_numpy(images)[:, None]
    result = solve(sr.simulate(batch, task), reference=batch)
    assert result.estimate.shape == batch.shape
    assert result.table.item.tolist() == [0, 1]
    for index, single_image in enumerate(images):
        expected = solve(sr.simulate(single_image, task), reference=single_image)
        np.testing.assert_array_equal(result.estimate[index, 0], expected.estimate)
        assert result.table.psnr[index] == expected.table.psnr[0]


@pytest.mark.parametrize(
    ("task", "solve"),
    [
        (SMALL_TASK, partial(sr.reconstruct, solver="average")),
        (sr.Holography(), partial(sr.reconstruct, solver="average")),
        (sr.Inpainting(), partial(sr.restore, looks=10)),
        (sr.Deblur(sigma=1), partial(sr.restore, sigma=1, looks=10)),
    ],
)
def test_regions_add_contrast_of_estimate(task, solve):
    labels = np.ones((32, 32), int)
    labels[:, 16:] = 2
    result = solve(sr.simulate(0.4 * labels, task), regions=labels)
    background, target = (result.estimate[labels == label] for label in (1, 2))
    expected = (target.mean() - background.mean()) / np.hypot(target.std(), background.std())
    assert result.table.cnr[0] == pytest.approx(expected, rel=0.01)


def test_despeckle_covariance_returns_tensor(image):
    matrices = sr.simulate(torch.from_numpy(image)[None], sr.Polsar(L=4))
    result = sr.despeckle_covariance(matrices, "boxcar", window=[0, 0, 20, 30])
    assert (result.shape, result.dtype) == ((1, 30, 20, 3, 3), torch.complex64)
    scored = sr.despeckle_covariance(matrices, "boxcar", reference=image[None, None])
    assert scored.table.psnr[0] > 15


def test_full_result_matches_cli_output(run_cli, image, image_path):
    cli_result = run_cli(f"task=ormm task.block=8 task.L=20 images={image_path} save_iterates=[1]")
    result = sr.reconstruct(sr.simulate(image, SMALL_TASK), reference=image, save_iterates=[1])
    for column in ("psnr", "ssim", "misfit", "effective_looks"):
        assert result.table[column][0] == pytest.approx(cli_result.metrics[column][0], rel=2e-3)
    np.testing.assert_allclose(result.history.psnr, cli_result.history.psnr, atol=0.01)
    stored = np.load(cli_result.output_directory / "iterates/photo_t1.npy")
    np.testing.assert_allclose(result.iterates[1], stored, atol=1e-3)
    assert "effective_looks" in result.noise
    assert "misfit" in result.diagnostics


def test_table_has_one_row_per_band_or_acquisition(rng):
    f = np.stack([add_speckle(rng, looks=2), add_speckle(rng, looks=16)])
    noise = despeckle_lee(f, full=True).noise
    assert noise.band.tolist() == [1, 2]
    assert noise.looks.tolist() == pytest.approx([2, 16], rel=0.15)
    assert despeckle_quegan(f, full=True).table.date.tolist() == [1, 2]
    selected = despeckle_lee(f, bands=[2, 1], full=True).noise
    assert selected.set_index("band").looks.to_dict() == noise.set_index("band").looks.to_dict()


def test_masks_apply_to_acquisition_lists_and_looks(rng, image):
    dates = [np.ma.masked_greater(add_speckle(rng), 0.3) for _ in range(2)]
    np.testing.assert_array_equal(np.isnan(despeckle_quegan(dates)), [date.mask for date in dates])
    measured = sr.simulate(image[:16, :16], SMALL_TASK)
    with pytest.raises(sr.InputError, match="NaN"):
        sr.reconstruct(measured | {"y": np.ma.masked_greater(measured["y"], 0.5)})


def test_keywords_accept_numpy_and_tensor_scalars(rng):
    f = add_speckle(rng)
    options = {"seed": np.int64(1), "looks": torch.tensor(4.0), "nodata": np.float32("nan")}
    result = despeckle_lee(f, save_iterates=np.arange(2), **options)
    np.testing.assert_array_equal(result.iterates[1], despeckle_lee(f, looks=4))


def test_band_axis_is_inferred_for_small_patch_with_few_bands(rng):
    f = add_speckle(rng, np.ones((3, 32, 32)))
    expected = despeckle_lee(f, band_axis=0)
    np.testing.assert_array_equal(despeckle_lee(f), expected)
    np.testing.assert_array_equal(despeckle_lee(f.transpose(1, 2, 0)), expected.transpose(1, 2, 0))


def test_batch_shares_one_reference_and_iterates_have_batch_shape(rng):
    f = torch.from_numpy(
        add_speckle(rng, np.broadcast_to(REFLECTIVITY, (2, 1, *REFLECTIVITY.shape)))
    )
    result = despeckle_lee(f, reference=REFLECTIVITY**0.5, save_iterates=[1])
    assert result.table.psnr[1] == despeckle_lee(f[1, 0], reference=REFLECTIVITY**0.5).table.psnr[0]
    torch.testing.assert_close(result.iterates[1], result.estimate)


def test_series_scores_each_acquisition_against_its_reference(rng):
    ground_truth = REFLECTIVITY * np.array([0.1, 1, 4])[:, None, None]
    f, reference = add_speckle(rng, ground_truth), ground_truth**0.5
    expected = despeckle_quegan(f[::2], reference=reference[::2]).table.psnr.tolist()
    assert min(expected) > 15
    assert despeckle_quegan(f, bands=[1, 3], reference=reference).table.psnr.tolist() == expected
    f_last, reference_last = (np.moveaxis(dates[::2], 0, 2) for dates in (f, reference))
    assert (
        despeckle_quegan(f_last, band_axis=2, reference=reference_last).table.psnr.tolist()
        == expected
    )
    channels = despeckle_quegan(
        np.stack([f[::2]] * 2, 1), reference=np.stack([reference[::2]] * 2, 1)
    )
    assert channels.table.psnr.tolist() == 2 * expected
    for invalid in (reference[:2], reference[0].T):
        with pytest.raises(sr.InputError, match="the reference has shape"):
            despeckle_quegan(f, reference=invalid)


def test_transposed_reference_is_rejected(rng):
    with pytest.raises(sr.InputError, match="the reference has shape"):
        despeckle_lee(add_speckle(rng), reference=REFLECTIVITY.T)


def test_despeckle_applies_scale_nodata_and_window(rng):
    f = add_speckle(rng)
    raw_values = np.where(np.indices(f.shape)[0] == 20, -9, 100 * f)
    u = despeckle_lee(raw_values, scale=0.01, nodata=-9, window=(8, 0, 32, 40), looks=4.4)
    assert u.shape == (40, 32)
    assert np.isnan(u[20]).all()
    np.testing.assert_allclose(
        u[:16, 3:29], 100 * despeckle_lee(f, looks=4.4)[:16, 11:37], rtol=1e-4
    )


def test_restore_applies_mask_kernel_and_sigma(rng):
    f, mask = add_speckle(rng), rng.random(REFLECTIVITY.shape) < 0.7
    expected = sr.restore(np.where(mask, f, np.nan))
    np.testing.assert_array_equal(sr.restore(f, mask=torch.from_numpy(mask)[None, None]), expected)
    np.testing.assert_allclose(
        sr.restore(f, kernel=torch.ones(1, 1, 1, 2)), sr.restore(f, kernel=[1, 1])
    )
    assert not np.allclose(sr.restore(f, sigma=1), sr.restore(f))


@pytest.mark.parametrize(
    ("function", "tasks"),
    [
        (sr.reconstruct, [Multilook, sr.Holography]),
        (sr.despeckle, [sr.Sar]),
        (sr.despeckle_series, [sr.Series]),
        (sr.restore, [sr.Inpainting, sr.Deblur]),
    ],
)
def test_every_input_key_has_a_keyword(function, tasks):
    keys = {
        f.name
        for task in tasks
        for f in fields(task)
        if f.name not in (*task.simulation_keys, *task.file_keys, *task.rejected_keys)
    }
    expected = {"looks" if key == "L" else key for key in keys} | {
        "reference",
        "uncertainty",
        "seed",
    }
    assert expected <= inspect.signature(function).parameters.keys()


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: sr.despeckle(REFLECTIVITY, L=4), "looks="),
        (lambda: sr.despeckle(REFLECTIVITY, views=2), "settings"),
        (lambda: sr.despeckle(REFLECTIVITY, sr.Learned), "solver must be a name"),
        (lambda: sr.despeckle(REFLECTIVITY, looks="4"), "a number"),
        (lambda: sr.despeckle("scene.tif"), "speckle-run input="),
        (lambda: sr.despeckle([[1, 2], [3]]), "one array"),
        (lambda: sr.despeckle(REFLECTIVITY, save_iterates=1), "a list"),
        (
            lambda: sr.despeckle(REFLECTIVITY, looks=REFLECTIVITY),
            r"looks must be a number, not an array of shape \(64",
        ),
        (lambda: sr.despeckle(REFLECTIVITY, uncertainty=0.95), "True or False"),
        (lambda: sr.despeckle(REFLECTIVITY, seed=None), "seed must be an integer"),
        (
            lambda: sr.despeckle(REFLECTIVITY, bands=["VV"]),
            "each element of bands must be an integer",
        ),
        (lambda: sr.despeckle(REFLECTIVITY, window=[0.5, 0, 8, 8]), "each element of window"),
        (lambda: sr.despeckle(torch.ones(2, 1, 8, 8), band_axis=0), "is the batch axis"),
        (
            lambda: sr.despeckle(
                REFLECTIVITY, sr.Learned(prior=lambda x, sigma: x), **EXPLICIT_BAND
            ),
            "GaussianPrior",
        ),
        (lambda: sr.reconstruct({"y": np.ones((0, 1, 4, 2))}), "y: expected numbers"),
        (lambda: sr.reconstruct(REFLECTIVITY), "a mapping"),
        (lambda: sr.simulate(REFLECTIVITY, "ormm"), r"Ormm\("),
        (lambda: sr.simulate(np.zeros((8, 8, 3)), sr.Sar()), "greyscale image"),
        (lambda: sr.restore(REFLECTIVITY, operator=np.eye(3)), "apply, adjoint"),
        (lambda: sr.restore(REFLECTIVITY, kernel=REFLECTIVITY, sigma=1), "mutually exclusive"),
        (lambda: sr.restore(REFLECTIVITY, peak=2), "without reference"),
    ],
)
def test_invalid_call_reports_expected_argument(call, expected):
    with pytest.raises((sr.InputError, TypeError), match=expected):
        call()


def test_warning_is_attributed_to_caller(rng):
    with pytest.warns(RuntimeWarning, match="iteration limit T before its tolerance") as caught:
        sr.restore(add_speckle(rng)[0], sr.BcdLog(T=1, vartheta=0.01))
    assert caught[0].filename == __file__
