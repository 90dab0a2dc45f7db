from pathlib import Path

import h5py
import matio
import numpy as np
import pytest
from scipy import sparse

import speckle_runner as sr
from speckle_runner.errors import InputError
from speckle_runner.io.arrays.files import read_mat
from speckle_runner.io.arrays.images import read_image
from speckle_runner.tasks.multilook.measurement_file import read_problem


@pytest.mark.parametrize("version", ["v7", "v7.3"])
def test_mat_file_with_complex_sparse_row_and_string_order_is_read(rng, version):
    matrix = rng.normal(size=(1, 32)).view(complex) * (np.arange(16) % 2)
    y = rng.normal(size=(4, 1, 10)).view(complex)
    order = np.array([["C"]], np.dtypes.StringDType())
    arrays = {
        "y": y,
        "A": sparse.csc_array(matrix),
        "order": order,
        "image_shape": np.array([8.0, 8]),
    }
    matio.save_to_mat("s.mat", arrays, version)
    problem = read_problem(Path("s.mat"))
    np.testing.assert_allclose(problem.operator.to_dense().reshape(1, 16), matrix)
    np.testing.assert_allclose(problem.y.mT, y)


def test_mat_complex_integers_are_read():
    matio.save_to_mat("s.mat", {"y": np.zeros(1)})
    with h5py.File("s.mat", "r+") as file:
        file["A"] = np.array([[(1, -2)], [(300, 4)]], [("real", "i2"), ("imag", "i2")])
        file["A"].attrs["MATLAB_class"] = np.bytes_("int16")
    np.testing.assert_array_equal(read_mat(Path("s.mat"), ["A"])["A"], [[1 - 2j, 300 + 4j]])


def test_api_accepts_a_sparse_matrix(image):
    arrays = sr.simulate(image, sr.Ormm(block=8, L=12))
    np.testing.assert_array_equal(
        sr.reconstruct(arrays | {"A": sparse.csr_array(arrays["A"])}, "average"),
        sr.reconstruct(arrays, "average"),
    )


def test_oversized_npy_header_is_rejected():
    with Path("huge.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match=r"huge\.npy"):
        read_image(Path("huge.npy"))


def test_pickles_are_not_loaded():
    np.save("object.npy", np.array([{}], object))
    with pytest.raises(InputError, match="cannot be read"):
        read_image(Path("object.npy"))
