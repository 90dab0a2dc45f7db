"""Settings of the task `series` and of its solvers."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, override

from speckle_runner.io.input_group import InputGroup
from speckle_runner.io.series.discovery import find_series, group_by_channel
from speckle_runner.settings.solvers import Learned, Lee
from speckle_runner.settings.tasks import Sar


@dataclass
class Series(Sar):
    """A time series of co-registered acquisitions, `f_t = u_t ⊙ η_t`, despeckled jointly.

    Parameters
    ----------
    L, domain, scale, nodata, bands, window, bandwidth, variables, band_axis
        As in `Sar`.
    bbox, bbox_crs, output_domain, output_dtype, output_crs, output_pixel_size
        As in `Sar`.
    regions
        As in `Sar`.
    volume
        Must be false.
    calibration, remove_thermal_noise, swaths
        Not supported: a Sentinel-1 product is not co-registered.
    dates : int, default 12
        The number of acquisitions to simulate.
    check_registration : bool, default True
        Whether to despeckle separately the acquisitions that are shifted relative to the majority.
        Without an aligned majority, the series is rejected.
    """

    name = "series"
    model = "series"
    simulation_keys: ClassVar[tuple[str, ...]] = (*Sar.simulation_keys, "dates")
    input_keys: ClassVar[tuple[str, ...]] = (*Sar.input_keys, "check_registration")
    rejected_keys: ClassVar[tuple[str, ...]] = ("volume", *Sar.product_keys)

    dates: int = 12
    check_registration: bool = True

    @override
    def check(self) -> None:
        super().check()
        self.require_positive("dates")

    @override
    def find_input_groups(self, pattern: str) -> list[InputGroup]:
        """Return one series for each polarisation in the names of the selected files."""
        return find_series(pattern)

    @override
    def group_inputs(self, files: dict[str, Path]) -> list[InputGroup]:
        return group_by_channel(files)


@dataclass
class Temporal(Learned):
    """The default solver for a series, `u_t = s D(f_t / s)`.

    D is the despeckler, and s the despeckled temporal mean.

    Parameters
    ----------
    views, weights, prior
        As in `Learned`.
    """

    name = "temporal"
    models = ("series",)


@dataclass
class Quegan(Lee):
    """Quegan's multitemporal filter, `u_t = ⟨f_t⟩ mean_k (f_k / ⟨f_k⟩)`, with local means ⟨·⟩.

    Parameters
    ----------
    window : int, default 7
        As in `Lee`.
    """

    name = "quegan"
    models = ("series",)
