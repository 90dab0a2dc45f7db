"""Estimation of an unknown σ_z, which is identifiable if the singular values of A differ."""

import math

import torch
from torch import Tensor

from speckle_runner.numerics.dense import compute_squared_magnitude
from speckle_runner.numerics.krylov import solve_conjugate_gradient
from speckle_runner.operators.sensing.matrix_free import MatrixFreeOperator

# The squared z-score above which noise is detected. The false alarm rate is 1 in 3,000 files.
DETECTION_THRESHOLD = 12.0
# Rows are averaged in groups down to about this count, which bounds the cost for a whole image.
MAX_FITTED_ROWS = 1024
# The search range of log10(σ_z² / (v max S²)): from the rounding error of float64 to pure noise.
MIN_EXPONENT, MAX_EXPONENT = -28.0, 2.0
# At least this fraction of the noise covariance must be orthogonal to the covariance of every
# scene. For a Gaussian A, the fraction exceeds one half.
MIN_IDENTIFIABLE_FRACTION = 0.25
# The singular values of a Gaussian A span a larger ratio than this, down to a rate of 5 %.
MIN_SINGULAR_VALUE_RATIO = 1.5
# Landweber iterations remove the signal from y. The residual signal is predictable to a few per
# cent, so noise is detected if it is a larger fraction of the residual.
LANDWEBER_ITERATIONS, MIN_NOISE_FRACTION = 16, 0.15


def fit_sigma_z(
    energy: Tensor, residual_energy: Tensor, singular_values: Tensor, noise_row_count: int
) -> float:
    """Fit energy_i = S_i² v + σ_z² by maximum likelihood. Return σ_z, or 0 if it is insignificant.

    `energy` has shape (blocks, rows). `residual_energy` is each block's energy in the
    `noise_row_count` rows that contain only noise. The darkest blocks give the most sensitive fit
    and all blocks together the most stable one, so the more significant of the two is used.
    """
    squared_values, block_energies = singular_values.square().mean(0), energy.sum(1)
    is_flat = squared_values.max() <= (1 + 1e-3) * squared_values.min()
    if (is_flat and not noise_row_count) or not block_energies.any():
        return 0.0
    nonzero_blocks = block_energies.argsort()[int((block_energies == 0).sum()) :]
    darkest_blocks = nonzero_blocks[: max(1, len(nonzero_blocks) // 4)]
    squared_z_score, variance = max(
        _fit_noise_variance(
            energy[blocks].double().mean(0),
            float(residual_energy[blocks].mean()),
            squared_values,
            noise_row_count,
        )
        for blocks in (nonzero_blocks, darkest_blocks)
    )
    return math.sqrt(variance) if squared_z_score > DETECTION_THRESHOLD else 0.0


def _fit_noise_variance(
    energy: Tensor, residual_energy: float, squared_values: Tensor, noise_row_count: float
) -> tuple[float, float]:
    """Return the squared z-score against the hypothesis σ_z = 0, and the fitted σ_z²."""
    group_size = max(1, len(squared_values) // MAX_FITTED_ROWS)
    if group_size > 1:
        grouped_count = len(squared_values) // group_size * group_size
        groups = squared_values.argsort()[:grouped_count].view(-1, group_size)
        energy, squared_values = energy[groups].mean(1), squared_values[groups].mean(1)
        residual_energy /= group_size
        noise_row_count /= group_size
    signal_row_count = len(squared_values)
    row_count = signal_row_count + noise_row_count

    def compute_profile_likelihood(exponents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return σ_z² / v, the optimal v and the negative log-likelihood for each exponent."""
        ratios = squared_values.max() * 10**exponents
        relative_energies = squared_values + ratios[:, None]
        v = ((energy / relative_energies).sum(1) + residual_energy / ratios) / row_count
        log_det = relative_energies.log().sum(1) + noise_row_count * ratios.log()
        return ratios, v, log_det + row_count * v.log()

    coarse_grid = torch.arange(MIN_EXPONENT, MAX_EXPONENT, 0.25, device=energy.device).double()
    costs = compute_profile_likelihood(coarse_grid)[2]
    noiseless_cost, offsets = costs[0], torch.linspace(-0.25, 0.25, 101, device=energy.device)
    ratios, intensities, costs = compute_profile_likelihood(coarse_grid[costs.argmin()] + offsets)
    ratio, v, cost = (values[costs.argmin()] for values in (ratios, intensities, costs))
    # The scene also contributes to the variance of the row energies, so it is measured.
    relative_errors = energy / (v * (squared_values + ratio)) - 1
    dispersion = relative_errors.square().sum() / max(1, signal_row_count - 2)
    if signal_row_count < 8:  # Too few rows to measure it: assume at least that of one look.
        dispersion = dispersion.clamp_min(2)
    return float((noiseless_cost - cost) / dispersion.clamp_min(1e-12)), float(ratio * v)


def is_noise_confirmed(sigma_z: float, y: Tensor, rows: Tensor, singular_values: Tensor) -> bool:
    """Return whether `sigma_z` is present in the covariance component that no scene can produce.

    For orthonormal rows with column gains that component is zero, and a fitted σ_z is an artefact
    of the scene. `y` is Uᴴy, of shape (looks, rows), for A = U diag(singular_values) rows.
    """
    singular_values = singular_values.float()
    a = rows.to(torch.complex64 if rows.is_complex() else torch.float32)
    variances = (singular_values.max() / singular_values).square()
    noise_covariance = torch.diag(variances / variances.mean() - 1).to(a.dtype)

    def compute_covariance(v: Tensor) -> Tensor:
        return (a * v) @ a.mH

    def backproject_covariance(b: Tensor) -> Tensor:
        products: Tensor = torch.linalg.vecdot(a, b @ a, dim=0)
        return products.real

    diagonal = compute_squared_magnitude(a).sum(0).square().clamp_min(1e-12)
    closest_scene = solve_conjugate_gradient(
        lambda v: backproject_covariance(compute_covariance(v)),
        backproject_covariance(noise_covariance),
        rtol=1e-3,
        max_iterations=60,
        precondition=lambda residual: residual / diagonal,
    ).x
    identifiable = noise_covariance - compute_covariance(closest_scene)
    # A uniform scene contributes a multiple of the identity.
    identifiable.diagonal().sub_(identifiable.diagonal().mean())
    if identifiable.norm() < MIN_IDENTIFIABLE_FRACTION * noise_covariance.norm():
        return False
    y = y / singular_values
    estimates = torch.linalg.vecdot(y, y @ identifiable.to(y.dtype).T).real
    estimates /= (identifiable.diagonal().real / singular_values.square()).sum()
    margin = 2 * estimates.std(correction=0) / len(estimates) ** 0.5
    # With nearly equal singular values, a false detection is both more likely and more harmful.
    if singular_values.max() < MIN_SINGULAR_VALUE_RATIO * singular_values.min():
        return bool(estimates.mean() > max(float(margin), sigma_z**2 / 2))
    return bool(estimates.mean() + margin / 4 > sigma_z**2 / 2)


def probe_sigma_z(y: Tensor, rows: MatrixFreeOperator) -> float:
    """Estimate σ_z without an SVD, from the energy of y and of its Landweber residual.

    Random probes measure the fractions of signal and of white noise that remain in the residual.
    The signal probes use the back-projected scene, so that signal at low-gain pixels is not
    attributed to noise.
    """
    step_size = 1 / rows.squared_norm

    def compute_energies(looks: Tensor) -> tuple[float, float]:
        initial_energy = float(compute_squared_magnitude(looks).mean())
        for _ in range(LANDWEBER_ITERATIONS):
            looks = looks - step_size * rows.apply(rows.adjoint(looks))
        return initial_energy, float(compute_squared_magnitude(looks).mean())

    uniform_looks = rows.apply(rows.draw_probes(32, rows.n))
    measured, expected = (
        compute_squared_magnitude(rows.adjoint(looks)).mean(1)
        for looks in (y[:, :8], uniform_looks)
    )
    amplitude = torch.where(expected > 0, measured / expected, 0).sqrt()
    total_energy, residual_energy = compute_energies(y[:, :8])
    signal_looks = rows.apply(rows.draw_probes(8, rows.n) * amplitude)
    noise_looks = rows.draw_probes(8, rows.m, seed=1)
    signal_gain, noise_gain = (
        final / initial for initial, final in map(compute_energies, (signal_looks, noise_looks))
    )
    if noise_gain < 2 * signal_gain or noise_gain < 1e-3:  # The singular values are nearly equal.
        return 0.0
    variance = (residual_energy - signal_gain * total_energy) / (noise_gain - signal_gain)
    is_detected = variance * noise_gain > MIN_NOISE_FRACTION * residual_energy
    return math.sqrt(variance) if is_detected else 0.0
