"""The acquisition times of a series, from coordinates, tags, band names and file names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import accumulate, pairwise

from speckle_runner.io.source import Source

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# `2024-01-02`, `20240102T015914` and their variants, or SNAP's `02Jan2024` and `02-JAN-2024`.
TIME_PATTERN = re.compile(
    r"(?<!\d)(?:(?P<year>(?:19|20)\d\d)([-_./]?)(?P<month>[01]\d)\2(?P<day>[0-3]\d)"
    rf"|(?P<snap_day>[0-3]\d)-?(?P<month_name>{'|'.join(MONTHS)})-?(?P<snap_year>(?:19|20)\d\d))"
    r"(?:[t _]?(?P<hour>[0-2]\d)[-:]?(?P<minute>[0-5]\d)[-:]?(?P<second>[0-5]\d))?(?!\d)",
    re.I,
)
# TIFFTAG_DATETIME does not match, because it is the time at which the file was written.
TIME_TAG_PATTERN = re.compile(
    r"((acquisition|sensing|zero_?doppler|first_line|scene)_?)?(start_?)?(date|time|date_?time)"
    r"(_coverage_start)?|(acquisition|sensing)_?start",
    re.I,
)
# The slices of one pass start at most this far apart. That also holds for the frames of a video,
# so slices are recognised only in a series that spans more than a day.
MAX_SLICE_INTERVAL, MIN_SERIES_SPAN = timedelta(minutes=1), timedelta(days=1)

type TimeCandidates = dict[tuple[int, int], datetime]
"""The times of one acquisition, by the rank of their origin and their position in its text."""


def parse_times(text: str) -> Iterator[datetime]:
    """Yield each valid date in `text`, with its time of day if one follows."""
    for match in TIME_PATTERN.finditer(text):
        month = match["month"] or MONTHS.index(match["month_name"].lower()) + 1
        date = match["year"] or match["snap_year"], month, match["day"] or match["snap_day"]
        year, month, day = map(int, date)
        hour, minute, second = (int(match[name] or 0) for name in ("hour", "minute", "second"))
        with suppress(ValueError):
            yield datetime(year, month, day, hour, minute, second)


def list_time_candidates(source: Source, band: int, file_name: str) -> TimeCandidates:
    """Collect the times that the metadata of a band and the path `file_name` contain."""
    info = source.get_band_info(band)
    band_tags, file_tags = map(_join_time_tags, (source.get_tags(band), source.get_tags()))
    directory, _, stem = file_name.rpartition("/")
    texts = (band_tags, info.label, file_tags, stem, directory)
    return ({(0, 0): info.time} if info.time else {}) | {
        (rank, position): time
        for rank, text in enumerate(texts, 1)
        for position, time in enumerate(parse_times(text))
    }


def _join_time_tags(tags: Mapping[str, str]) -> str:
    return "; ".join(value for key, value in tags.items() if TIME_TAG_PATTERN.fullmatch(key))


def select_times(candidates: Sequence[TimeCandidates]) -> list[datetime] | None:
    """Return the times of the first origin that every acquisition has, and in which they differ.

    A time that is common to all is usually that of the reference of a co-registration.
    """
    for origin in sorted(set(candidates[0]).intersection(*candidates)):
        if len(set(times := [times[origin] for times in candidates])) > 1:
            return times
    return None


def assign_date_indices(sorted_times: Sequence[datetime]) -> list[int]:
    """Return date indices from 0. Equal times, and the slices of one pass, are one date."""
    is_long = sorted_times[-1] - sorted_times[0] > MIN_SERIES_SPAN
    tolerance = MAX_SLICE_INTERVAL if is_long else timedelta()
    is_new_date = (int(later - earlier > tolerance) for earlier, later in pairwise(sorted_times))
    return list(accumulate(is_new_date, initial=0))
