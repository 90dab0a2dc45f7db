"""Scenes and series in MATLAB files."""

import numpy as np
import pytest
from scipy.io import loadmat, savemat

import speckle_runner as sr
from speckle_runner.io.arrays.files import import_matio, read_mat
from tests.support.speckle import draw_speckle

pytestmark = pytest.mark.usefixtures("disable_charts")


@pytest.mark.parametrize("version", ["v7", "v7.3"])
def test_stack_keeps_its_name_axes_and_coordinates(run_cli, rng, version):
    stack, depth = draw_speckle(rng, 4, (24, 20, 3)), np.arange(24.0)[None]
    import_matio().save_to_mat("scan.mat", {"I": stack, "depth": depth}, version)
    result = run_cli("task=series solver=quegan input=scan.mat task.domain=intensity")
    actual = read_mat(result.output_directory / "arrays/scan.mat", ["I", "depth"])
    expected = sr.despeckle_series(stack, "quegan", domain="intensity", band_axis=2)
    np.testing.assert_allclose(actual["I"], expected, rtol=1e-5)
    np.testing.assert_array_equal(actual["depth"], depth)


def test_one_of_several_images_must_be_selected(run_cli, rng):
    field = rng.normal(size=(24, 40)).view(complex)
    savemat("scan.mat", {"IQ": field, "x": np.ones((24, 20)), "note": "text"})
    command_line = "task=ultrasound solver=lee input=scan.mat"
    assert "IQ (24, 20), x (24, 20)" in run_cli(command_line).stderr
    result = run_cli(f"{command_line} task.variables=[IQ]")
    actual = loadmat(result.output_directory / "arrays/scan.mat")["IQ"]
    np.testing.assert_allclose(actual, sr.despeckle(field, "lee"), rtol=1e-5)
