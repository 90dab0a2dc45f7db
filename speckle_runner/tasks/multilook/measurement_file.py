"""Conversion between the arrays of a multilook measurement file and a `MultilookProblem`."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from speckle_runner.errors import FileFormatError, InputError, ParameterError
from speckle_runner.io.arrays.files import read_mat, read_npy, read_npz
from speckle_runner.models.multilook.aperture_estimation import estimate_aperture
from speckle_runner.models.multilook.problem import MultilookProblem
from speckle_runner.models.multilook.spectrum import remove_constant_offset
from speckle_runner.operators.base import Operator
from speckle_runner.operators.sensing.base import SensingOperator
from speckle_runner.operators.sensing.blocks import BlockGrid
from speckle_runner.operators.sensing.fourier import Aperture, RandomFourier
from speckle_runner.operators.sensing.matrix import MatrixOperator

logger = logging.getLogger(__name__)

Arrays = Mapping[str, np.ndarray]

ARRAY_NAMES = (
    "y",
    "A",
    "A_signs",
    "A_rows",
    "aperture",
    "order",
    "image_shape",
    "sigma_w",
    "sigma_z",
)
# The spectrum of a smaller hologram is too coarse for aperture estimation.
MIN_HOLOGRAM_SIDE = 16
# If the look axis can be either the first or the last, it is tested on about this many pixels per
# side. Above this z-score, the test overrides the choice that is based on the shape.
AXIS_TEST_SIDE, AXIS_Z_THRESHOLD = 64, 5.0


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read the arrays of a multilook file, or `y` from a `.npy` file."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return {"y": read_npy(path)}
    return (read_mat if suffix == ".mat" else read_npz)(path, ARRAY_NAMES)


def read_problem(path: Path, sigma_z: float | None = None) -> MultilookProblem:
    """Read a multilook file, or a `.npy` file of complex looks. `sigma_z` overrides the file's."""
    arrays, suffix = read_arrays(path), path.suffix.lower()
    if suffix == ".mat" and "A" in arrays and "order" not in arrays:
        raise FileFormatError(
            "the array order is missing: set it to 'F' if blocks were flattened by columns, as by "
            "MATLAB's x(:), or to 'C' if by rows. An incorrect order transposes every block"
        )
    return build_problem(arrays | ({} if sigma_z is None else {"sigma_z": np.array(sigma_z)}))


def build_problem(arrays: Arrays, operator: Operator | None = None) -> MultilookProblem:
    """Build a problem from the arrays of a multilook file. `operator` is an alternative to A."""
    operator_names = [name for name in ("A", "A_rows", "aperture") if name in arrays]
    if operator is not None:
        operator_names.append("operator")
    if len(operator_names) > 1:
        raise InputError(f"{' and '.join(operator_names)} each define A; provide only one")
    if operator is not None:
        problem = MultilookProblem.of(torch.from_numpy(_get_numeric_array(arrays, "y")), operator)
    elif operator_names in (["A"], ["A_rows"]):
        problem = _build_block_problem(arrays)
    else:
        problem = _build_hologram_problem(arrays)
    sigma_w, sigma_z = _get_scalar(arrays, "sigma_w"), _get_scalar(arrays, "sigma_z")
    if sigma_w == 0:
        raise ParameterError("sigma_w", sigma_w, "must be positive")
    if sigma_w is None:
        return replace(problem, sigma_z=sigma_z)
    return replace(problem, y=problem.y / sigma_w, sigma_z=sigma_z and sigma_z / sigma_w)


def export_arrays(problem: MultilookProblem) -> dict[str, np.ndarray]:
    """Return the arrays from which `build_problem` restores `problem`."""
    operator = problem.operator
    arrays: dict[str, object] = {} if problem.sigma_z is None else {"sigma_z": problem.sigma_z}
    if isinstance(operator, Aperture):
        arrays["y"] = problem.y.view(-1, *operator.shape)
        arrays["aperture"] = torch.fft.fftshift(operator.mask, (-2, -1))
    else:
        arrays |= {"y": problem.y.mT, "order": "C", "image_shape": problem.grid.shape}
        if isinstance(operator, RandomFourier):
            arrays |= {"A_signs": operator.signs.clone(), "A_rows": operator.rows.clone()}
        else:
            arrays["A"] = operator.to_dense().squeeze(0).clone()
    return {name: np.asarray(value) for name, value in arrays.items()}


def _build_hologram_problem(arrays: Arrays) -> MultilookProblem:
    """Build a problem from complex image-plane looks, with a given or an estimated aperture."""
    y = _get_numeric_array(arrays, "y")
    mask = _get_numeric_array(arrays, "aperture") if "aperture" in arrays else None
    if mask is not None and mask.ndim != 2 and (mask.ndim != 3 or mask.shape != y.shape):
        raise InputError(
            f"aperture has shape {mask.shape}; expected (H, W), or for one aperture per look the "
            f"shape of y, {y.shape}"
        )
    image_shape = mask.shape if mask is not None and mask.ndim == 2 else None
    if image_shape is None and "image_shape" in arrays:
        image_shape = tuple(_get_numeric_array(arrays, "image_shape").ravel())
    looks = _move_look_axis_first(y, image_shape)
    if mask is None and (looks is None or min(looks.shape[1:]) < MIN_HOLOGRAM_SIDE):
        raise InputError(
            "the array A is missing. Without A or aperture, y must contain complex looks of shape "
            f"(L, H, W) with H, W >= {MIN_HOLOGRAM_SIDE}, but y has shape {y.shape}"
        )
    if looks is None:
        raise InputError(
            f"y has shape {y.shape}; expected (L, H, W) for an aperture of shape {image_shape}"
        )
    if y.dtype.kind != "c" or (y.real.any() and not y.imag.any()):
        prefix = "the array A is missing, and " if mask is None else ""
        raise InputError(
            f"{prefix}y is real, but the looks of a hologram must include their phase. For "
            "camera frames use task=holography with task.wavelength and task.pixel_pitch; save "
            "magnitudes or intensities as .npy or TIFF and use task=sar"
        )
    fields = torch.from_numpy(looks)
    # Single precision halves the memory, and covers the dynamic range of an aperture.
    if 1e-30 < np.abs(looks[0]).max() < 1e30:
        fields = fields.to(torch.complex64)
    fields = remove_constant_offset(fields)
    if mask is None:
        logger.debug("Estimating the aperture from looks of shape %s", looks.shape)
        aperture = estimate_aperture(fields, _get_scalar(arrays, "sigma_z"))
    else:
        if mask.ndim == 3 and looks is not y:
            mask = np.moveaxis(mask, -1, 0)
        if np.asarray(arrays["aperture"]).dtype.kind in "iu":  # An image, such as 0 and 255.
            mask = mask / (np.abs(mask).max() or 1)
        aperture = Aperture(torch.from_numpy(np.fft.ifftshift(mask, (-2, -1))))
    return MultilookProblem(fields.flatten(1)[None], aperture, BlockGrid.from_shape(aperture.shape))


def _move_look_axis_first(y: np.ndarray, image_shape: tuple[int, ...] | None) -> np.ndarray | None:
    """Convert (L, H, W), (H, W) or MATLAB's (H, W, L) to (L, H, W). Return None if none matches."""
    if y.ndim not in (2, 3):
        return None
    from_first, from_last = (y[None], y[None]) if y.ndim == 2 else (y, np.moveaxis(y, -1, 0))
    if image_shape is not None:
        matches = (looks for looks in (from_first, from_last) if looks.shape[1:] == image_shape)
        return next(matches, None)
    height, width, depth = np.atleast_3d(y).shape
    # Two axes of equal length are the image axes. Otherwise the shortest axis indexes the looks.
    is_last_axis = width != depth and (height == width or depth < min(height, width))
    if min(height, width, depth) >= MIN_HOLOGRAM_SIDE:
        z_score = _score_image_axes(from_last) - _score_image_axes(from_first)
        is_last_axis = z_score > 0 if abs(z_score) > AXIS_Z_THRESHOLD else is_last_axis
    return from_last if is_last_axis else from_first


def _score_image_axes(looks: np.ndarray) -> float:
    """Compute a z-score for an image on the last two axes, common to both halves of the looks.

    If one of those axes indexes the looks instead, the mean magnitude has rank 1.
    """
    stride = max(1, min(looks.shape[1:]) // AXIS_TEST_SIDE)
    residuals = []
    for half in np.array_split(looks[:, ::stride, ::stride], 2):
        mean = np.abs(half).mean(0, dtype=np.float64)
        residuals.append(mean - np.outer(mean.mean(1), mean.mean(0)) / (mean.mean() or 1))
    products = residuals[0] * residuals[1]
    return float(products.sum() / (np.linalg.norm(products) or 1))


def _build_block_problem(arrays: Arrays) -> MultilookProblem:
    is_fourier = "A_rows" in arrays
    operator = _build_fourier_operator(arrays) if is_fourier else _build_matrix_operator(arrays)
    shape = _get_numeric_array(arrays, "image_shape").ravel()
    if len(shape) != 2 or (shape < 1).any() or (shape != shape.round()).any():
        raise ParameterError(
            "image_shape", shape.tolist()[:4], "must be two positive integers, (height, width)"
        )
    grid = BlockGrid((int(shape[0]), int(shape[1])), _compute_block_side(operator.n))

    y = _get_numeric_array(arrays, "y")
    look_count = max(1, y.size // (grid.count * operator.m))
    expected_shape = (grid.count, operator.m, look_count)
    if y.squeeze().shape != tuple(length for length in expected_shape if length != 1):
        raise InputError(
            f"y has shape {y.shape}, but A and image_shape={grid.shape} require "
            f"(blocks, m, L) = ({grid.count}, {operator.m}, L)"
        )
    if isinstance(operator, MatrixOperator) and len(operator.matrix) not in (1, look_count):
        raise InputError(f"A has {len(operator.matrix)} matrices, but y has {look_count} looks")
    if operator.dtype.is_complex and y.dtype.kind != "c":
        raise InputError("A is complex but y is real; y must include its phase")
    if y.dtype.kind == "c" and not operator.dtype.is_complex and not y.imag.any():
        y = y.real
    return MultilookProblem(torch.from_numpy(y.reshape(expected_shape)).mT, operator, grid)


def _build_matrix_operator(arrays: Arrays) -> SensingOperator:
    a = _get_numeric_array(arrays, "A")
    if a.ndim not in (2, 3):
        raise InputError(f"A has shape {a.shape}; expected (m, n) or (L, m, n)")
    if a.dtype.kind == "c" and not a.imag.any():
        a = a.real
    order = "".join(np.ravel(arrays.get("order", "C")).astype(str)).strip().upper()
    if order not in ("C", "F"):
        raise ParameterError("order", order, "must be 'C' or 'F'")
    side = _compute_block_side(a.shape[-1])
    if order == "F":
        a = a.reshape(*a.shape[:-1], side, side).swapaxes(-1, -2).reshape(a.shape)
    return MatrixOperator(torch.from_numpy(np.ascontiguousarray(a)))


def _build_fourier_operator(arrays: Arrays) -> SensingOperator:
    signs = torch.from_numpy(_get_numeric_array(arrays, "A_signs").ravel()).float()
    rows = torch.from_numpy(_get_numeric_array(arrays, "A_rows").ravel()).long()
    frequencies = torch.arange(1, (len(signs) + 1) // 2, device="cpu")
    has_valid_rows = torch.isin(rows, RandomFourier.list_rows(len(signs), frequencies)).all()
    if not (has_valid_rows and len(torch.unique(rows)) == len(rows) and (signs.abs() == 1).all()):
        raise InputError(
            "A_signs and A_rows do not define a random Fourier operator: A_signs must contain "
            f"only ±1, and A_rows distinct rows of a real transform of length {len(signs)}"
        )
    return RandomFourier(signs, rows)


def _compute_block_side(pixel_count: int) -> int:
    side = math.isqrt(pixel_count)
    if side**2 != pixel_count or side < 2:
        raise InputError(
            f"A has {pixel_count} columns; expected the pixel count of a square block of at "
            "least 2 x 2"
        )
    return side


def _get_numeric_array(arrays: Arrays, name: str) -> np.ndarray:
    """Return `arrays[name]` as a finite floating-point array in native byte order."""
    if name not in arrays:
        raise InputError(f"the array {name} is missing")
    array = np.asarray(arrays[name])
    if array.dtype.kind not in "biufc" or array.size == 0:
        raise InputError(
            f"{name} must be a non-empty numeric array, but has dtype {array.dtype} and shape "
            f"{array.shape}"
        )
    if not np.isfinite(array).all():
        raise InputError(f"{name} contains NaN or infinite values")
    min_dtype = np.float32 if array.dtype.kind in "fc" else np.float64
    if min(array.strides, default=0) < 0:  # PyTorch does not support negative strides.
        array = array.copy()
    return np.require(array, np.promote_types(array.dtype, min_dtype), "W")


def _get_scalar(arrays: Arrays, name: str) -> float | None:
    if name not in arrays:
        return None
    array = _get_numeric_array(arrays, name)
    if array.size != 1:
        raise InputError(f"{name} has shape {array.shape}; expected a scalar")
    if array.dtype.kind == "c" or array.item() < 0:
        raise ParameterError(name, array.item(), "must be real and non-negative")
    return float(array.item())
