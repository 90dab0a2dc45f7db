import numpy as np
import pytest
import tifffile

import speckle_runner as sr


@pytest.mark.parametrize("task", ["sar task.domain=db", "inpainting", "deblur", "signal"])
def test_saved_measurements_reproduce_psnr(run_cli, image_path, task):
    simulated = run_cli(f"task={task} task.L=10 images={image_path} save_measurements=true")
    directory = simulated.output_directory / "measurements"
    measured = run_cli(f"task={task} task.L=10 input={directory} reference={image_path}")
    assert measured.metrics.psnr[0] == pytest.approx(simulated.metrics.psnr[0], abs=0.3)


def test_mask_file_is_equivalent_to_masked_array(run_cli, image, rng, save_png):
    valid_mask, f = rng.random(image.shape) < 0.7, sr.simulate(image, sr.Inpainting(keep=1))
    tifffile.imwrite("f.tif", np.where(valid_mask, f, -9999))
    save_png("mask.png", valid_mask)
    result = run_cli("task=inpainting input=f.tif task.mask=mask.png")
    np.testing.assert_allclose(
        result.load_array("f"), sr.restore(np.ma.array(f, mask=~valid_mask)), rtol=1e-5
    )


@pytest.mark.parametrize(
    ("overrides", "array", "message"),
    [
        ("task=inpainting task.mask=array.npy", np.ones((3, 3)), "shape"),
        ("task=inpainting task.mask=array.npy", np.zeros((64, 64)), "no nonzero pixel"),
        ("task=deblur task.kernel=array.npy", np.array([[1.0, -0.5]]), "negative"),
        ("task=deblur task.kernel=array.npy", np.zeros((3, 3)), "all zeros"),
    ],
)
def test_invalid_masks_and_kernels_are_rejected(run_cli, image, overrides, array, message):
    np.save("f.npy", image)
    np.save("array.npy", array)
    result = run_cli(f"{overrides} input=f.npy")
    assert result.exit_code
    assert message in result.stderr


@pytest.mark.parametrize("solver", ["learned", "bcd"])
def test_zeros_and_small_negatives_are_accepted_and_large_negatives_rejected(rng, solver):
    f = rng.gamma(2, 0.5, (48, 48))
    f[::7, ::5], f[3::9, ::4] = 0, -0.05
    u = sr.restore(f, solver, looks=2)
    assert 0.3 < np.percentile(u, 5) < u.mean() < 1.1
    with pytest.raises(sr.InputError, match="negative"):
        sr.restore(f - 1, solver)


def test_result_is_invariant_to_very_small_scale(rng):
    f = rng.gamma(4, 0.25, (32, 32)) * np.linspace(0.1, 1, 32)
    np.testing.assert_allclose(sr.restore(1e-31 * f) / 1e-31, sr.restore(f), rtol=1e-4)
