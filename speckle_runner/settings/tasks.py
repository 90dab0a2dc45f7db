"""Settings of the multilook and Gamma tasks."""

import math
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import ClassVar, override

from speckle_runner.io.arrays.csv import DECIMAL_MARKS, SEPARATORS
from speckle_runner.io.files import find_files
from speckle_runner.io.formats import RASTER_SUFFIXES
from speckle_runner.io.open import (
    list_dependent_files,
    reject_sentinel_product,
    split_frequency_grids,
)
from speckle_runner.io.sentinel1.discovery import split_swaths
from speckle_runner.io.sentinel1.product import Product, is_product
from speckle_runner.io.series.discovery import find_scenes
from speckle_runner.runtime.memory import estimate_factorization_bytes, require_memory
from speckle_runner.settings.base import IMAGE_SUFFIXES, TaskSettings
from speckle_runner.settings.region import MapRegion

# The paper's block size. The memory of a stored A grows with the fourth power of `block`.
MAX_DENSE_BLOCK_SIZE = 32
# In metres: from extreme ultraviolet to terahertz waves, and from a magnified pixel to a bolometer.
# Visible light and camera pixels in millimetres, micrometres or nanometres fall outside.
WAVELENGTH_RANGE, PIXEL_PITCH_RANGE = (1e-8, 2e-4), (1e-8, 5e-4)


@dataclass
class Multilook(TaskSettings):
    """Measurements `y_l = A X w_l + z_l`, with X = diag(x), read from a multilook file.

    Parameters
    ----------
    sigma_z : float, optional
        The standard deviation of the additive noise z. It overrides the value in the file.
    """

    name = "multilook"
    model = "multilook"
    image_suffixes = ()
    input_suffixes = (".npz", ".mat")

    sigma_z: float | None = None

    @override
    def check(self) -> None:
        self.require("sigma_z", (self.sigma_z or 0) >= 0, "zero or positive")


@dataclass
class SimulatedMultilook(TaskSettings):
    """Base class of the tasks that simulate `y_l = A X w_l + z_l` for each block of an image.

    X = diag(x) holds the ground-truth amplitudes of a block.

    Parameters
    ----------
    L, block, complex, sigma_z, alpha, sigma_w
        As in `Brmm`.
    """

    model = "multilook"

    L: int = 50
    block: int = 32
    complex: bool = False
    sigma_z: float = 0.0
    # Keyword-only, so that `Grmm.rate` remains the fifth positional parameter.
    alpha: float = field(default=0.0, kw_only=True)
    sigma_w: float = field(default=1.0, kw_only=True)

    @property
    def matrix_count(self) -> int:
        """The number of distinct matrices A that are drawn: 1, or one for each look."""
        return 1

    @property
    def row_count(self) -> int:
        """The number of rows of A, m: the measurements per block and look."""
        return self.block**2

    @property
    def stores_matrix(self) -> bool:
        """Whether A is stored as a dense matrix."""
        return True

    @override
    def check(self) -> None:
        self.require_positive("L")
        self.require("block", self.block >= 2, "at least 2")
        self.require("sigma_z", self.sigma_z >= 0, "zero or positive")
        self.require("alpha", 0 <= self.alpha <= 1, "in [0, 1]")
        self.require("sigma_w", 1e-12 <= self.sigma_w <= 1e12, "from 1e-12 to 1e12")
        if self.stores_matrix:
            self.check_matrix_memory()

    def check_matrix_memory(self) -> None:
        """Raise `ResourceLimitError` if factoring a stored A would exceed the available memory."""
        required_bytes = estimate_factorization_bytes(self.row_count, self.block**2)
        stored = "A" if self.matrix_count == 1 else f"an A for each of task.L={self.L} looks"
        operation = f"task.block={self.block}, with {stored} stored,"
        require_memory(self.matrix_count * required_bytes, operation)


@dataclass
class Brmm(SimulatedMultilook):
    """Simulate `y_l = A X w_l + z_l`, where A is a blur.

    X = diag(x) holds the ground-truth amplitudes of a block, `w_l` is the speckle of look l, and
    `z_l` is additive noise.

    Parameters
    ----------
    L : int, default 50
        The number of looks.
    block : int, default 32
        The side length of a block in pixels, at least 2.
    complex : bool, default False
        Whether w and z are circular complex Gaussian instead of real Gaussian.
    sigma_z : float, default 0.0
        The standard deviation of z.
    alpha : float, default 0.0
        The correlation between the speckle of consecutive looks, in [0, 1]. Keyword-only.
    sigma_w : float, default 1.0
        The standard deviation of w, which the solver is given. Keyword-only.
    kernel : str, optional
        A file that contains the kernel, or a `.npy` file of shape (L, height, width) with one for
        each look. By default, the paper's separable Gaussian of 11 × 11 taps.
    """

    name = "brmm"

    kernel: str | None = None


@dataclass
class Grmm(SimulatedMultilook):
    """Simulate `y_l = A X w_l + z_l`, where A has Gaussian entries.

    Parameters
    ----------
    L, block, complex, sigma_z, alpha, sigma_w
        As in `Brmm`.
    rate : float, default 0.5
        The number of measurements per pixel, m/n, in (0, 1].
    matrix_per_look : bool, default False
        Whether each look has its own, independent A. Keyword-only.
    """

    name = "grmm"

    rate: float = 0.5
    matrix_per_look: bool = field(default=False, kw_only=True)

    @property
    @override
    def matrix_count(self) -> int:
        return self.L if self.matrix_per_look else 1

    @property
    @override
    def row_count(self) -> int:
        return max(1, round(self.rate * self.block**2))

    @override
    def check(self) -> None:
        self.require("rate", 0 < self.rate <= 1, "in (0, 1]")
        super().check()


@dataclass
class Ormm(Grmm):
    """Simulate `y_l = A X w_l + z_l`, where A has random orthonormal rows.

    Parameters
    ----------
    L, block, complex, sigma_z, alpha, sigma_w
        As in `Brmm`.
    rate : float, default 0.5
        The number of measurements per pixel, m/n, in (0, 1].
    operator : {"auto", "dense", "fast"}, default "auto"
        The representation of A: a stored matrix ("dense"), or a randomised Fourier transform
        ("fast"). "auto" selects "dense" up to `block=32`.
    matrix_per_look : bool, default False
        Whether each look has its own, independent A, which must be stored. Keyword-only.
    """

    name = "ormm"

    operator: str = "auto"

    @property
    @override
    def stores_matrix(self) -> bool:
        is_small = self.block <= MAX_DENSE_BLOCK_SIZE
        return self.operator == "dense" or (self.operator == "auto" and is_small)

    @override
    def check(self) -> None:
        self.require_choice("operator", "auto", "dense", "fast")
        requirement = f"dense with task.matrix_per_look=true at task.block={self.block}"
        self.require("operator", self.stores_matrix or not self.matrix_per_look, requirement)
        super().check()


@dataclass
class Holography(TaskSettings):
    """Digital holography, `y_l = F⁻¹ M F (√u ⊙ w_l) + z_l`.

    Each complex look observes the intensity u through the aperture M; F is the Fourier transform.

    Parameters
    ----------
    L : int, default 4
        The number of looks.
    aperture : float, default 1.0
        The outer diameter of M, as a fraction of the width of the spectrum.
    inner : float, default 0.0
        The diameter of the central stop, in the same unit.
    sigma_z : float, optional
        The standard deviation of the additive noise z; 0 by default in a simulation. With
        `input=`, it overrides the value in the file.
    alpha : float, default 0.0
        The correlation between the speckle of consecutive looks, in [0, 1].
    regions : str, optional
        A file of integer labels for the CNR, generalised CNR and ENL: 0 is unused, 1 is the
        background, and each higher label is a target.
    wavelength, pixel_pitch : float, optional
        In metres. With both, `input=` holds camera frames, which are demodulated and focused.
    distance : float, optional
        The distance of the object from the sensor, in metres. By default it is searched.
    phase_shifts : list of float, optional
        The reference's phase, in degrees, in each frame of a phase-shifted set. By default the
        frames are off-axis holograms.
    """

    name = "holography"
    model = "multilook"
    input_suffixes = (".npz", ".mat", ".npy")
    simulation_keys = ("L", "aperture", "inner", "alpha")
    input_keys = ("wavelength", "pixel_pitch", "distance", "phase_shifts")

    L: int = 4
    aperture: float = 1.0
    inner: float = 0.0
    sigma_z: float | None = None
    alpha: float = 0.0
    regions: str | None = field(default=None, kw_only=True)
    wavelength: float | None = None
    pixel_pitch: float | None = None
    distance: float | None = None
    phase_shifts: list[float] | None = None

    @override
    def find_inputs(self, pattern: str) -> list[Path]:
        frame_suffixes = IMAGE_SUFFIXES if self.wavelength else ()
        return find_files("input", pattern, sorted({*self.input_suffixes, *frame_suffixes}))

    def _check_optics(self) -> None:
        for key, (low, high), example in (
            ("wavelength", WAVELENGTH_RANGE, "632.8e-9"),
            ("pixel_pitch", PIXEL_PITCH_RANGE, "6.8e-6"),
        ):
            requirement = f"in metres, from {low:g} to {high:g}, such as {example}"
            self.require(key, low <= (getattr(self, key) or 0) <= high, requirement)
        self.require("distance", 0 <= (self.distance or 0) < math.inf, "zero or positive")
        if self.phase_shifts is not None:
            phases = {round(degrees % 360, 3) for degrees in self.phase_shifts}
            is_valid = len(phases) >= 3 and max(map(abs, self.phase_shifts)) > math.tau
            requirement = "three or more distinct angles in degrees, such as [0,90,180,270]"
            self.require("phase_shifts", is_valid, requirement)

    @override
    def check(self) -> None:
        if any(getattr(self, key) is not None for key in self.input_keys):
            self._check_optics()
        self.require_positive("L", "aperture")
        self.require("inner", 0 <= self.inner < self.aperture, "from 0 to below task.aperture")
        self.require("sigma_z", (self.sigma_z or 0) >= 0, "zero or positive")
        self.require("alpha", 0 <= self.alpha <= 1, "in [0, 1]")


@dataclass
class Gamma(TaskSettings):
    """Base class of the tasks with the model `f = (Au) ⊙ η`, where η ~ Gamma(L, L).

    Parameters
    ----------
    L : float, optional
        The number of looks, at least 0.1. By default it is estimated from measured data, and is
        `simulated_looks` in a simulation.
    domain : {"amplitude", "intensity", "db", "log"}, optional
        The radiometric domain of the measured values and of the result.
    """

    input_suffixes: ClassVar[tuple[str, ...]] = IMAGE_SUFFIXES
    simulated_looks: ClassVar[float] = 10.0

    L: float | None = None
    domain: str | None = None

    @override
    def check(self) -> None:
        self.require("L", self.L is None or self.L >= 0.1, "at least 0.1")
        self.require_choice("domain", None, "amplitude", "intensity", "db", "log")

    @override
    def list_dependent_files(self, path: Path) -> list[Path]:
        return list_dependent_files(path) if self.dimensions == 2 else [path]


@dataclass
class Sar(MapRegion, Gamma):
    """A radar scene, `f = u ⊙ η` with η ~ Gamma(L, L). The ground-truth image is the amplitude √u.

    Parameters
    ----------
    L : float, optional
        The number of looks, at least 0.1. By default it is estimated from measured data, and is 1
        in a simulation.
    domain : {"amplitude", "intensity", "db", "log"}, optional
        The radiometric domain of the measured values and of the result. "log" is a log-compressed
        display. By default it is detected from the file, where possible.
    scale : float, default 1.0
        A factor that multiplies the stored values, such as 0.1 for dB × 10.
    nodata : float, optional
        A fill value that the file's metadata do not declare.
    bands : list of int, optional
        The bands to process, numbered from 1.
    window : list of int, optional
        The region to process, as [column, row, width, height] in pixels.
    bandwidth : float, optional
        Simulate correlated speckle whose field occupies this fraction of the spectrum, from 0.2
        to 1.
    variables : list of str, optional
        The variables, datasets or named bands to process.
    band_axis : int, optional
        The band axis of an array whose shape is ambiguous.
    volume : bool, default False
        Whether the bands are the slices of one volume, each despeckled with its neighbours.
    bbox : list of float, optional
        Instead of `window`: the region as [west, south, east, north].
    bbox_crs : str, optional
        The CRS of `bbox`. By default, longitude and latitude.
    calibration : {"sigma0", "gamma0", "beta0", "none"}, default "sigma0"
        The calibration of a Sentinel-1 product.
    remove_thermal_noise : bool, default True
        Whether to remove the noise that the tables of a Sentinel-1 product state.
    swaths : list of str, optional
        The swaths of a Sentinel-1 SLC product to process. By default, all.
    output_domain : {"amplitude", "intensity", "db"}, optional
        The radiometric domain of the result. By default, that of the input.
    output_dtype : {"float32", "int16"}, default "float32"
        The dtype of a GeoTIFF result. "int16" stores hundredths of a dB.
    output_crs : str, optional
        The CRS to which a GeoTIFF result is warped, or "utm" for the scene's zone.
    output_pixel_size : float, optional
        The pixel size to which it is warped, in the unit of its CRS.
    regions : str, optional
        A file of integer labels for the CNR, generalised CNR and ENL: 0 is unused, 1 is the
        background, and each higher label is a target.
    """

    name = "sar"
    model = "sar"
    input_suffixes = RASTER_SUFFIXES
    simulated_looks = 1.0
    simulation_keys: ClassVar[tuple[str, ...]] = ("bandwidth",)
    product_keys: ClassVar[tuple[str, ...]] = ("calibration", "remove_thermal_noise", "swaths")
    """The fields that apply only to a Sentinel-1 product."""
    export_keys: ClassVar[tuple[str, ...]] = ("output_crs", "output_pixel_size", "output_dtype")
    """The fields that apply only to a GeoTIFF result."""
    input_keys: ClassVar[tuple[str, ...]] = (
        *("variables", "band_axis", "volume", "bbox"),
        *product_keys,
        *export_keys,
    )
    file_keys: ClassVar[tuple[str, ...]] = (
        *("bbox", "bbox_crs", "output_domain"),
        *product_keys,
        *export_keys,
    )
    expects_scans: ClassVar[bool] = False
    """Whether unnamed bands are backscatter, and 8-bit values are log-compressed, by default."""

    scale: float = 1.0
    nodata: float | None = None
    bands: list[int] | None = None
    window: list[int] | None = None
    bandwidth: float | None = None
    variables: list[str] | None = None
    band_axis: int | None = None
    _: KW_ONLY
    volume: bool = False
    calibration: str = "sigma0"
    remove_thermal_noise: bool = True
    swaths: list[str] | None = None
    output_domain: str | None = None
    output_dtype: str = "float32"
    output_crs: str | None = None
    output_pixel_size: float | None = None
    regions: str | None = field(default=None, kw_only=True)

    @override
    def check(self) -> None:
        super().check()
        self.require_positive("scale")
        has_valid_bands = self.bands is None or min(self.bands, default=0) >= 1
        self.require("bands", has_valid_bands, "a list of bands, numbered from 1")
        self.require("variables", self.variables != [], "a list of names")
        self.require("volume", self.volume in (False, True), "true or false")
        is_supported = not self.volume or "volume" not in self.rejected_keys
        self.require("volume", is_supported, "false for a time series")
        self.require_box("window")
        self.require_choice("calibration", "sigma0", "gamma0", "beta0", "none")
        self.require("swaths", self.swaths != [], "a list of swaths, such as [IW1,IW2]")
        self.require_choice("output_domain", None, "amplitude", "intensity", "db")
        self.require_choice("output_dtype", "float32", "int16")
        is_storable = self.output_dtype == "float32" or self.output_domain == "db"
        self.require("output_dtype", is_storable, "float32 unless task.output_domain=db")
        self.require_positive("output_pixel_size")
        if self.bandwidth is not None:
            self.require("bandwidth", 0.2 <= self.bandwidth <= 1, "from 0.2 to 1")
            self.require("L", (self.L or 1) % 1 == 0, "an integer with task.bandwidth")

    @override
    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | dict.fromkeys(self.rejected_keys, f"in task={self.name}")

    @override
    def check_input(self, path: Path) -> None:
        if self.model != "sar":
            reject_sentinel_product(path)

    @override
    def find_inputs(self, pattern: str) -> list[Path]:
        return find_scenes(pattern)

    @override
    def split_input(self, path: Path) -> dict[str, Path]:
        if path.exists() and is_product(path):
            return split_swaths(Product(path), self.swaths, self.bbox, self.bbox_crs)
        return {} if self.window else split_frequency_grids(path, self.variables or ())


@dataclass
class Intensity(Gamma):
    """Base class of the Gamma tasks whose ground-truth image is the intensity u.

    Parameters
    ----------
    L, domain, peak
        As in `Inpainting`.
    """

    scoring_keys = ("peak",)

    peak: float = 1.0

    @override
    def check(self) -> None:
        super().check()
        self.require_positive("peak")


@dataclass
class Inpainting(Intensity):
    """Denoising and inpainting, `f = u ⊙ η` with η ~ Gamma(L, L). NaN marks a missing pixel.

    Parameters
    ----------
    L : float, optional
        The number of looks, at least 0.1. By default it is estimated from measured data, and is 10
        in a simulation.
    domain : {"intensity", "amplitude", "db", "log"}, optional
        The radiometric domain of the measured values and of the result. By default, intensity.
    peak : float, default 1.0
        The intensity that corresponds to white in a ground-truth image.
    keep : float, default 0.7
        The fraction of the pixels that a simulation observes, in (0, 1].
    mask : str, optional
        An image or `.npy` file in which black marks a missing pixel.
    """

    name = "inpainting"
    model = "inverse"
    simulation_keys = ("keep",)

    keep: float = 0.7
    mask: str | None = None

    @override
    def check(self) -> None:
        super().check()
        self.require("keep", 0 < self.keep <= 1, "in (0, 1]")

    @override
    def idle_keys(self) -> dict[str, str]:
        return {"keep": "with task.mask"} if self.mask else {}


@dataclass
class Deblur(Intensity):
    """Denoising and deblurring, `f = (k ∗ u) ⊙ η`, with mirrored borders.

    Parameters
    ----------
    L, domain, peak
        As in `Inpainting`.
    sigma : float, default 2.0
        The standard deviation of a Gaussian kernel k, in pixels, up to 200.
    kernel : str, optional
        A file that contains k, instead of `sigma`.
    """

    name = "deblur"
    model = "inverse"

    sigma: float = 2.0
    kernel: str | None = None

    @override
    def check(self) -> None:
        super().check()
        self.require("sigma", 0 < self.sigma <= 200, "in (0, 200]")

    @override
    def idle_keys(self) -> dict[str, str]:
        return {"sigma": "with task.kernel"} if self.kernel else {}


@dataclass
class Signal(Intensity):
    """A one-dimensional signal, `f = u ⊙ η`.

    Parameters
    ----------
    L, domain, peak
        As in `Inpainting`.
    column : int or str, optional
        The column of a CSV file to read: its name, or its number from 1.
    separator : {"comma", "semicolon", "tab", "bar", "space"}, optional
        The field separator. By default it is detected.
    decimal : {"point", "comma"}, optional
        The decimal mark. It is required if a value such as 1,234 is ambiguous.
    """

    name = "signal"
    model = "signal"
    image_suffixes = (*IMAGE_SUFFIXES, ".csv")
    input_suffixes = (".csv", ".tsv", ".txt", ".npy")
    input_keys = ("column", "separator", "decimal")
    dimensions = 1
    default_image = "builtin:steps"

    column: int | str | None = None
    separator: str | None = None
    decimal: str | None = None

    @override
    def check(self) -> None:
        super().check()
        self.require_choice("separator", None, *SEPARATORS)
        self.require_choice("decimal", None, *DECIMAL_MARKS)
