"""The interface between a task and the runner: an analysed source whose tiles become cases."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn, Self

import numpy as np

from speckle_runner.errors import ParameterError
from speckle_runner.io.arrays.source import ArrayLayout, open_npy_sink
from speckle_runner.io.interval_sinks import IntervalSinks, open_npy_interval_sinks
from speckle_runner.io.source import Patch, Sink, Window
from speckle_runner.models.problem import Conversion, Diagnostics, Problem
from speckle_runner.preprocessing.noise_estimation import BandNoise
from speckle_runner.tasks.case import Case, Measurements, identity

RecorderType = Literal["bands", "series", "polsar", "insar"]
"""The layout of a scene's rows and previews; `runner.recording.factory` maps it to a class."""
type MapSinkOpener = Callable[[Path, Sequence[str]], AbstractContextManager[tuple[Sink, Path]]]


@dataclass(frozen=True)
class BandGroup:
    """Bands that a solver processes together, as the channels of one problem."""

    bands: Sequence[int]
    """Their indices in the result."""
    read: Callable[[Window], Patch]
    """Read a window. This may run in the I/O thread, so `build_case` must not read files."""
    build_case: Callable[[np.ndarray], Case]
    """Build the case of one padded tile from its values."""
    label: str = ""
    """The suffix that distinguishes this group's columns and previews from the first group's."""
    diagnostics: Diagnostics = field(default_factory=dict)
    """The results of the band analysis, as table columns."""
    build_sample_problems: Callable[[], list[Problem]] = list
    """Build the problems from which a solver resolves its automatic settings, for all tiles."""
    noise: BandNoise | None = None
    """The noise model, if the group is despeckled."""
    attach_stack: Callable[[Case, Window], Case] | None = None
    """Attach the series' other acquisitions in a window to a case, read lazily; else None."""
    date_index: int = 0
    """In a series: the position in time, which the slices of one pass share."""
    is_registered: bool = True
    """In a series: whether the acquisition is aligned with the others, and solved with them."""


@dataclass(frozen=True)
class DerivedBand:
    """A band of the result that no solver processes: a copy, or a function of other bands."""

    band: int
    """Its index in the result."""
    compute: Callable[..., np.ndarray]
    """Takes a window, followed by the result in that window for each of `input_bands`."""
    input_bands: Sequence[int] = ()


def _reject_intervals(stem: Path) -> NoReturn:
    raise ParameterError("uncertainty", "true", "this task has no intervals")


@dataclass(frozen=True)
class Scene:
    """One analysed input, with everything that the runner needs to solve, store and record it."""

    shape: tuple[int, ...]
    """The shape of a group's estimate: (length,), (height, width) or (channels, height, width)."""
    groups: Sequence[BandGroup]
    open_sink: Callable[[Path], AbstractContextManager[Sink]]
    """Open the sink of the result at a path."""
    suffix: str = ".npy"
    """The suffix of the path that `open_sink` expects."""
    _: KW_ONLY
    derived_bands: Sequence[DerivedBand] = ()
    is_tiled: bool = False
    """Whether the runner may split the scene into tiles. Otherwise each group is one problem."""
    crop_reference: Conversion = identity
    """Crop an image of the whole source to the pixels that the scene covers."""
    diagnostics: Diagnostics = field(default_factory=dict)
    """Table columns that apply to the whole scene."""
    open_interval_sinks: Callable[[Path], AbstractContextManager[IntervalSinks]] = _reject_intervals
    """Open the sinks of the interval bounds at a path without a suffix."""
    list_output_paths: Callable[[Path], Sequence[Path]] = lambda path: [path]
    """List every file or directory that `open_sink` writes for a path. Resuming checks them."""
    recorder_type: RecorderType = "bands"
    open_map_sink: MapSinkOpener | None = None
    """Open a file on the scene's grid, given its path without a suffix and its band names."""
    map_domain: str | None = None
    """The radiometric domain of a map of intensities; None for the input's domain and scale."""

    @classmethod
    def from_case(cls, case: Case) -> Self:
        """Wrap a case that is already in memory as a scene of one tile."""
        shape, empty_patch = tuple(case.shape), Patch(np.empty((0, 0)))
        channels = range(math.prod(shape[:-2]))
        group = BandGroup(channels, lambda _: empty_patch, lambda _: case, diagnostics=case.notes)
        layout = ArrayLayout(shape)
        return cls(
            shape,
            [group],
            partial(open_npy_sink, layout=layout),
            open_interval_sinks=partial(open_npy_interval_sinks, layout=layout),
        )

    @property
    def is_series(self) -> bool:
        """Whether the groups are acquisitions, whose problems read one another's data."""
        return any(group.attach_stack for group in self.groups)

    @property
    def spatial_shape(self) -> tuple[int, int]:
        """The height and the width. A 1-D signal has height 1."""
        height, width = (1, *self.shape)[-2:]
        return height, width

    @property
    def oversampling_factor(self) -> int:
        """The largest number of scene pixels that one pixel of a problem spans along an axis."""
        factors = (group.noise.oversampling.factor for group in self.groups if group.noise)
        return max(factors, default=1)

    def build_full_case(self) -> Case:
        """Build the case of the first group over the whole scene, without tiling."""
        group = self.groups[0]
        return group.build_case(group.read(Window.from_shape(self.spatial_shape)).values)


class Simulation(NamedTuple):
    """Simulated measurements in memory."""

    get_measurements: Callable[[], Measurements] | None
    """Return the contents of the equivalent `input=` file; None if the task has no file format."""
    build_scene: Callable[[], Scene]
    get_ground_truth: Callable[[], np.ndarray] | None = None
    """Return the ground truth of each group; None if it is the image that was simulated."""
    score_result: Callable[[Path], Diagnostics] | None = None
    """Score the stored result against ground truth that the image lacks, such as covariances."""
