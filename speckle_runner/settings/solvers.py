"""Settings of the multilook and Gamma solvers."""

from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import ClassVar, Self, override

from speckle_runner.settings.base import SolverSettings, TaskSettings
from speckle_runner.settings.priors import (
    PriorSpec,
    check_prior,
    get_unused_prior_keys,
    import_object,
)
from speckle_runner.settings.tasks import SimulatedMultilook

DECODER_CHANNELS = (100, 50, 25, 10)
# A deeper decoder would upsample a block of 32 pixels from less than one pixel.
MAX_DECODER_LAYERS, MAX_DECODER_CHANNELS = 6, 1024
BUILT_IN_TRANSFORMS = ("gradient", "wavelet")
# The draws per chain. R-hat needs several in each half of a chain.
DEFAULT_SAMPLES, MIN_SAMPLES = 200, 20


@dataclass
class Auto(SolverSettings):
    """The default solver for the multilook model `y_l = A X w_l + z_l`.

    It runs `Vamp` if that is applicable to A and its estimate fits the data, and `Em` otherwise.

    Parameters
    ----------
    prior : str or callable, default "learned"
        "learned" (the trained despeckler), "tv" (total variation), a custom callable, or the
        import path of one, as "module.name".
    T : int, optional
        The number of iterations. By default, 3 to 6 for `Vamp` and up to 5 for `Em`.
    views : int, default 3
        The self-ensemble size of the last iteration: the number of flips and rotations that are
        averaged, from 1 to 8.
    weights : str, optional
        A despeckler weights file from `speckle-train`. By default, the bundled weights.
    """

    name = "auto"
    models = ("multilook",)

    prior: PriorSpec = "learned"
    T: int | None = None
    views: int = 3
    weights: str | None = None

    @override
    def check(self) -> None:
        check_prior(self, self.prior, self.views)
        self.require_positive("T")

    @override
    def idle_keys(self) -> dict[str, str]:
        return get_unused_prior_keys(self.prior)

    @property
    @override
    def tells_spread(self) -> bool:
        return self.prior != "tv"


@dataclass
class Vamp(Auto):
    """Vector approximate message passing with a despeckler, for an A that mixes all pixels.

    Parameters
    ----------
    prior, T, views, weights
        As in `Auto`.
    """

    name = "vamp"


@dataclass
class Em(Auto):
    """Expectation maximisation with a despeckler D: `v ← D(v q / d)`, where v = x².

    The terms d and q form the gradient of the multilook likelihood.

    Parameters
    ----------
    prior, T, views, weights
        As in `Auto`.
    """

    name = "em"


@dataclass
class Rms(SolverSettings):
    """The classical estimate `x = (mean_l |A⁺ y_l|²)^½`, for an A of full column rank.

    It has no parameters.
    """

    name = "rms"
    T: ClassVar[int] = 1
    models = ("multilook",)


@dataclass
class Average(SolverSettings):
    """The mean back-projection `x = mean_l |Aᴴ y_l|`: a baseline, and the initial point of DIP.

    It has no parameters.
    """

    name = "average"
    T: ClassVar[int] = 1
    models = ("multilook",)


@dataclass
class DipM2(SolverSettings):
    """DIP-M²: projected gradient descent with a deep image prior.

    Each outer iteration fits the decoder `g_θ` to `x - ρ ∇f(x)`, where f is the negative
    log-likelihood, and sets `x ← g_θ`.

    Parameters
    ----------
    rho : float, default 0.01
        The step size ρ.
    T : int, default 200
        The number of outer iterations.
    T_inner : int, default 200
        The number of Adam steps on the decoder in each outer iteration.
    learning_rate : float, default 1e-4
        The learning rate of Adam.
    weight_decay : float, default 5e-4
        The weight decay of Adam.
    peak : float, optional
        The maximum amplitude in the scene. By default it is estimated.
    channels : list of int, default [100, 50, 25, 10]
        The input channels of each layer of the decoder, starting with the latent's. Every layer
        but the last doubles the resolution. Keyword-only.
    """

    name = "dipm2"
    models = ("multilook",)

    rho: float = 0.01
    T: int = 200
    T_inner: int = 200
    learning_rate: float = 1e-4
    weight_decay: float = 5e-4
    peak: float | None = None
    channels: list[int] = field(default_factory=lambda: list(DECODER_CHANNELS), kw_only=True)

    def get_memory_weights(self, default: float) -> list[float]:
        """Return the knots of λ, which are evenly spaced from the first iteration to the last."""
        return [1.0]

    @override
    def check(self) -> None:
        self.require_positive("rho", "T", "T_inner", "learning_rate", "peak")
        self.require("weight_decay", self.weight_decay >= 0, "zero or positive")
        is_valid = (
            isinstance(self.channels, list | tuple)
            and 2 <= len(self.channels) <= MAX_DECODER_LAYERS
            and all(isinstance(count, Integral) for count in self.channels)
            and all(1 <= count <= MAX_DECODER_CHANNELS for count in self.channels)
        )
        limits = f"2 to {MAX_DECODER_LAYERS} integers from 1 to {MAX_DECODER_CHANNELS}"
        self.require("channels", is_valid, f"a list of {limits}")

    @override
    def check_task(self, task: TaskSettings) -> None:
        if isinstance(task, SimulatedMultilook):
            task.check_matrix_memory()


@dataclass
class DipM3(DipM2):
    """DIP-M³: `DipM2` with memory, `x ← λ g_θ + (1 - λ)(x - ρ ∇f(x))`.

    Parameters
    ----------
    rho, T, T_inner, learning_rate, weight_decay, peak, channels
        As in `DipM2`.
    lam : float or list of float, optional
        The weight λ of the decoder output, in [0, 1]. A list is a schedule, interpolated linearly
        from the first iteration to the last. By default, the paper's values: 0.22 if A has full
        rank, and 0.12 otherwise.
    """

    name = "dipm3"

    lam: int | float | list[int | float] | None = None

    @override
    def get_memory_weights(self, default: float) -> list[float]:
        if isinstance(self.lam, list | tuple):
            return list(self.lam)
        return [default if self.lam is None else self.lam]

    @override
    def check(self) -> None:
        super().check()
        knots = self.get_memory_weights(0.0)
        is_valid = all(isinstance(knot, Real) and 0 <= knot <= 1 for knot in knots)
        self.require("lam", is_valid and bool(knots), "in [0, 1], or a list of such values")


@dataclass
class Bcd(SolverSettings):
    """Block coordinate descent on the hierarchical Gamma model.

    It alternates between the intensity u and the variances θ of Ru to minimise::

        Σ L (log [Au]_i + f_i/[Au]_i) + Σ ([Ru]_k² / 2θ_k + (θ_k/ϑ)^r - (rβ - 3/2) log θ_k)

    Parameters
    ----------
    r : float, default 1.0
        The exponent of the hyperprior, at least 0.05 in magnitude. It is convex at 1, and
        sparser below.
    beta : float, default 1.51
        The shape β of the hyperprior. For r > 0, rβ must exceed 3/2.
    vartheta : float or "auto", default "auto"
        The scale ϑ of the hyperprior. A smaller value gives a smoother estimate; "auto" selects
        it by cross-validation.
    hybrid : bool, default False
        With r < 1, whether to converge under the convex hyperprior first.
    R : str or callable, default "gradient"
        The sparsifying transform: "gradient", "wavelet" (the detail coefficients), or a custom
        function, or its import path as "module.name". The function receives a shape, and returns
        an `Operator`, or a sparse or dense matrix with a column for each pixel.
    wavelet : str, default "haar"
        With `R="wavelet"`, the name of an orthogonal wavelet in PyWavelets.
    levels : int, default 2
        With `R="wavelet"`, the number of decomposition levels, from 1 to 5.
    keep_mean : bool, default True
        Whether to restore the local mean, which is biased low in the raw estimate.
    u_step : {"newton", "priorconditioned", "gradient"}, default "newton"
        The method that updates u.
    T : int, default 500
        The maximum number of outer iterations.
    tol : float, default 1e-3
        The relative change in u at which the outer iteration stops.
    T_inner : int, default 100
        The maximum number of Krylov iterations or gradient steps in one update of u.
    tol_inner : float, optional
        The relative residual, in (0, 1), at which the inner iteration stops. By default 0.5; for
        a signal, 0.05 or an exact solve.
    eta : float, optional
        Instead of `beta`: η = rβ - 3/2, positive for r > 0 and below -3/2 for r < 0. Keyword-only.
    samples : int, optional
        The posterior draws of each of four chains, at least 20. By default, 200 with
        `uncertainty=True` and otherwise none. Keyword-only.
    """

    name = "bcd"
    models: ClassVar[tuple[str, ...]] = ("sar", "inverse", "signal")
    in_log_domain: ClassVar[bool] = False

    r: float = 1.0
    beta: float = 1.51
    vartheta: int | float | str = "auto"
    hybrid: bool = False
    R: PriorSpec = "gradient"
    wavelet: str = "haar"
    levels: int = 2
    keep_mean: bool = True
    u_step: str = "newton"
    T: int = 500
    tol: float = 1e-3
    T_inner: int = 100
    tol_inner: float | None = None
    eta: float | None = field(default=None, kw_only=True)
    samples: int | None = field(default=None, kw_only=True)

    @property
    def effective_beta(self) -> float:
        """The shape β: `beta`, or the value that `eta` implies."""
        return self.beta if self.eta is None else (self.eta + 1.5) / self.r

    @property
    @override
    def tells_spread(self) -> bool:
        return True

    @override
    def enable_intervals(self) -> Self:
        return replace(self, samples=self.samples or DEFAULT_SAMPLES)

    @override
    def check(self) -> None:
        # For r closer to zero, the power 1/r in the θ step overflows.
        self.require("r", abs(self.r) >= 0.05, "at least 0.05 from zero")
        if self.eta is not None:
            is_valid = self.eta > 0 if self.r > 0 else self.eta < -1.5
            self.require("eta", is_valid, "positive for r > 0, and below -3/2 for r < 0")
        elif self.r > 0:
            self.require("beta", self.r * self.beta > 1.5, f"above 3/(2r) = {1.5 / self.r:.4g}")
        self.require_positive("beta", "T", "tol", "T_inner")
        is_positive = not isinstance(self.vartheta, str) and self.vartheta > 0
        self.require("vartheta", is_positive or self.vartheta == "auto", "positive, or auto")
        self.require("r", self.r < 1 or not self.hybrid, "below 1 with hybrid, such as -1")
        self.require("tol_inner", self.tol_inner is None or 0 < self.tol_inner < 1, "in (0, 1)")
        self.require("levels", 1 <= self.levels <= 5, "from 1 to 5")
        is_path = isinstance(self.R, str) and "." in self.R
        transform = import_object("solver.R", str(self.R)) if is_path else self.R
        is_valid = (
            transform in BUILT_IN_TRANSFORMS if isinstance(transform, str) else callable(transform)
        )
        requirement = "gradient, wavelet, a function of the shape, or its name as module.name"
        self.require("R", is_valid, requirement)
        is_valid = self.samples is None or (
            isinstance(self.samples, Integral) and self.samples >= MIN_SAMPLES
        )
        self.require("samples", is_valid, f"an integer of at least {MIN_SAMPLES}")
        self.require_choice("u_step", "newton", "priorconditioned", "gradient")
        if self.R == "wavelet":
            import pywt

            is_discrete = self.wavelet in pywt.wavelist(kind="discrete")
            is_orthogonal = is_discrete and pywt.Wavelet(self.wavelet).orthogonal
            self.require("wavelet", is_orthogonal, "an orthogonal wavelet: haar, db2, sym4, ...")

    @override
    def idle_keys(self) -> dict[str, str]:
        unused = () if self.R == "wavelet" else ("wavelet", "levels")
        overridden = {} if self.eta is None else {"beta": "with solver.eta"}
        return dict.fromkeys(unused, "without solver.R=wavelet") | overridden


@dataclass
class BcdLog(Bcd):
    """`Bcd` with the sparsity prior on R log u instead of Ru, for denoising only (A = I).

    Parameters
    ----------
    r, beta, vartheta, hybrid, R, wavelet, levels, keep_mean, u_step, T, tol, T_inner, tol_inner
        As in `Bcd`.
    eta, samples
        As in `Bcd`.
    """

    name = "bcd_log"
    models = ("sar", "signal")
    in_log_domain = True


@dataclass
class Lee(SolverSettings):
    """The Lee filter, `u = m + k (f - m)`.

    Here m is the local mean, and k the fraction of the local variance that is due to the scene.

    Parameters
    ----------
    window : int, default 7
        The side length of the window in pixels; odd, from 3 to 63.
    """

    name = "lee"
    T: ClassVar[int] = 1
    models: ClassVar[tuple[str, ...]] = ("sar", "series")

    window: int = 7

    @override
    def check(self) -> None:
        is_valid = self.window % 2 == 1 and 3 <= self.window <= 2 * self.halo
        self.require("window", is_valid, f"odd, from 3 to {2 * self.halo - 1}")


@dataclass
class Learned(SolverSettings):
    """The trained despeckler, `u = D(f, noise)`.

    Denoising takes one forward pass. Deblurring alternates D with data-fidelity steps for a few
    iterations.

    Parameters
    ----------
    views : int, optional
        The self-ensemble size: the number of flips and rotations that are averaged, from 1 to 8.
        By default, 1 for radar and 4 otherwise.
    weights : str, optional
        A despeckler weights file from `speckle-train`. By default, the bundled weights.
    prior : str or callable, default "learned"
        A custom D: a callable, or its import path as "module.name".
    """

    name = "learned"
    models: ClassVar[tuple[str, ...]] = ("sar", "inverse", "series")
    halo = 80  # Equals the networks' halo, whose module imports PyTorch.

    views: int | None = None
    weights: str | None = None
    prior: PriorSpec = "learned"

    @override
    def check(self) -> None:
        # The TV prior is tuned for many looks, and biases a single-look scene low by a seventh.
        self.require(
            "prior", self.prior != "tv", "learned or a callable; for TV, use solver=bcd_log"
        )
        check_prior(self, self.prior, 1 if self.views is None else self.views)

    @override
    def idle_keys(self) -> dict[str, str]:
        return get_unused_prior_keys(self.prior)

    @property
    @override
    def tells_spread(self) -> bool:
        return self.prior != "tv"
