"""The check that the acquisitions of a series are co-registered."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from speckle_runner.errors import ModelMismatchError
from speckle_runner.io.series.grid import intersect_windows
from speckle_runner.io.source import Window
from speckle_runner.models.gamma import GammaProblem
from speckle_runner.preprocessing.coregistration import (
    bandpass_log_intensity,
    detect_misregistration,
)
from speckle_runner.tasks.series.acquisitions import Acquisition

# Registration is checked on one window: the first of a 3 x 3 grid that has enough valid pixels.
REGISTRATION_WINDOW_SIZE = 384
REGISTRATION_WINDOW_POSITIONS = (0.5, 0.15, 0.85)
MAX_REPORTED_SHIFTS = 4
MIN_COMMON_PIXELS = 64**2
MAX_REFERENCE_ATTEMPTS = 8


def find_misregistered(acquisitions: Sequence[Acquisition]) -> dict[Acquisition, str]:
    """Describe each acquisition that is shifted or flipped relative to the majority.

    The reference is the acquisition with the largest extent; among ties, the middle one.

    Raises
    ------
    ModelMismatchError
        If no majority of the acquisitions is aligned.
    """
    candidates = list(acquisitions)
    for _ in range(min(len(candidates), MAX_REFERENCE_ATTEMPTS)):
        reference = _select_reference(candidates)
        # An empty acquisition cannot be compared with any other.
        if comparisons := _compare_acquisitions(reference, acquisitions):
            break
        candidates.remove(reference)
    shifts = {acquisition: shift for acquisition, shift in comparisons.items() if shift}
    if 2 * len(shifts) > len(comparisons) > 1:  # The reference itself may be the outlier.
        reference = _select_reference(list(shifts))
        comparisons = _compare_acquisitions(reference, acquisitions)
        shifts = {acquisition: shift for acquisition, shift in comparisons.items() if shift}
    if 2 * len(shifts) <= len(comparisons):
        return shifts
    details = [f"{acquisition.name} {shift}" for acquisition, shift in shifts.items()]
    if (omitted_count := len(details) - MAX_REPORTED_SHIFTS) > 0:
        details[MAX_REPORTED_SHIFTS:] = [f"and {omitted_count} more"]
    raise ModelMismatchError(
        f"the acquisitions are not co-registered. Relative to {reference.name}: "
        f"{'; '.join(details)}. Register them first; if the scene itself moves, use task=sar, "
        "or set task.check_registration=false"
    )


def _select_reference(acquisitions: Sequence[Acquisition]) -> Acquisition:
    areas = [math.prod(acquisition.extent.shape) for acquisition in acquisitions]
    largest = [acquisitions[int(index)] for index in np.flatnonzero(np.equal(areas, max(areas)))]
    return largest[len(largest) // 2]


def _compare_acquisitions(
    reference: Acquisition, acquisitions: Sequence[Acquisition]
) -> dict[Acquisition, str | None]:
    """Return the shift or flip, or None, of each acquisition that overlaps `reference`."""

    @lru_cache(maxsize=len(REGISTRATION_WINDOW_POSITIONS) ** 2)
    def read_reference(top: int, left: int, height: int, width: int) -> GammaProblem | None:
        return reference.read_problem(Window.from_shape((height, width)).translate(top, left))

    comparisons = {}
    for acquisition in acquisitions:
        overlap = intersect_windows(acquisition.extent, reference.extent)
        if acquisition is reference or overlap is None:
            continue
        for window in _iterate_registration_windows(overlap):
            fixed = read_reference(window.rows.start, window.columns.start, *window.shape)
            if fixed is None or (moving := acquisition.read_problem(window)) is None:
                continue
            if images := _bandpass_common_pixels(fixed.f, moving.f):
                comparisons[acquisition] = detect_misregistration(*images)
                break
    return comparisons


def _bandpass_common_pixels(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor] | None:
    """Band-pass the pixels that are valid in both images; None if there are too few.

    A flip or a shift would otherwise match disjoint footprints.
    """
    is_missing = first.isnan() | second.isnan()
    if (~is_missing).sum() < min(is_missing.numel() / 4, MIN_COMMON_PIXELS):
        return None
    rows, columns = (~is_missing).nonzero().T
    box = np.s_[int(rows.min()) : int(rows.max()) + 1, int(columns.min()) : int(columns.max()) + 1]
    first, second = (
        bandpass_log_intensity(f.masked_fill(is_missing, torch.nan)[box]) for f in (first, second)
    )
    return first, second


def _iterate_registration_windows(area: Window) -> Iterator[Window]:
    def list_slices(axis: slice) -> list[slice]:
        slack = max(0, axis.stop - axis.start - REGISTRATION_WINDOW_SIZE)
        starts = dict.fromkeys(
            axis.start + int(position * slack) for position in REGISTRATION_WINDOW_POSITIONS
        )
        return [slice(start, min(axis.stop, start + REGISTRATION_WINDOW_SIZE)) for start in starts]

    return (Window(*slices) for slices in product(*map(list_slices, area)))
