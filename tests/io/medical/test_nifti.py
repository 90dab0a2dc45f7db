"""NIfTI input and output, checked with nibabel."""

from pathlib import Path

import nibabel
import numpy as np
import pytest

import speckle_runner as sr
from tests.support.speckle import draw_speckle

pytestmark = pytest.mark.usefixtures("disable_charts")
COMMAND = "task=oct solver=lee task.domain=intensity"
AFFINE = np.array([[0, -0.5, 0, 10], [0.25, 0, 0, -4], [0, 0, 2, 7], [0, 0, 0, 1]])


def write_volume(rng, name, image_class=nibabel.Nifti1Image):
    """Write scaled integers, and return the values that they encode."""
    image = image_class(1 + draw_speckle(rng, 4, (24, 20, 4)), AFFINE, dtype="i2")
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"kept"))
    image.to_filename(name)
    return nibabel.load(name).get_fdata()


@pytest.mark.parametrize(
    ("name", "image_class"), [("v.nii", nibabel.Nifti2Image), ("v.nii.gz", nibabel.Nifti1Image)]
)
def test_result_has_the_geometry_and_the_values_of_the_array(run_cli, rng, name, image_class):
    values = write_volume(rng, name, image_class)
    result = run_cli(f"{COMMAND} input={name} task.volume=true")
    (path,) = (result.output_directory / "arrays").iterdir()
    actual = nibabel.load(path)
    assert (path.name, type(actual)) == (name, image_class)
    np.testing.assert_array_equal(actual.affine, AFFINE)
    assert actual.header.extensions[0].content == b"kept"
    expected = sr.despeckle(values.T, "lee", domain="intensity", volume=True).T
    np.testing.assert_allclose(actual.get_fdata(), expected, rtol=1e-3)


def test_voxels_outside_the_selection_are_copied(run_cli, rng):
    values = write_volume(rng, "v.nii")
    result = run_cli(f"{COMMAND} input=v.nii task.bands=[2] task.window=[4,2,16,12]")
    actual = nibabel.load(result.output_directory / "arrays/v.nii").get_fdata()
    changed_mask = abs(actual - values) > 1e-4
    assert changed_mask[4:20, 2:14, 1].sum() == changed_mask.sum() > 150


@pytest.mark.parametrize("name", ["v.nii", "v.nii.gz"])
def test_truncated_file_is_rejected(run_cli, rng, name):
    write_volume(rng, name)
    Path(name).write_bytes(Path(name).read_bytes()[:2000])
    assert "cannot be read as NIfTI" in run_cli(f"{COMMAND} input={name}").stderr
