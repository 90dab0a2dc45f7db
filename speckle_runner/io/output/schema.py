"""The types of the JSON files in an output directory: `run.json` and `records/NAME.json`.

The keys are part of the stored format. Later releases must read them, so they are never renamed.
"""

from collections.abc import Mapping
from typing import Literal, NotRequired, TypedDict, cast

KeyValues = dict[str, object]
"""Configuration values by dotted key, such as `task.L`."""
Columns = dict[str, float | int | str]
"""Table cells by column name."""


class Row(TypedDict, total=False):
    """A row of `metrics.csv`. Tasks and solvers add further columns; see `to_row`."""

    image: str
    status: str
    """`ok`, `max_iterations`, `poor_fit`, `nothing_despeckled` or `failed`."""
    reason: str
    """The cause of the status `failed`, `poor_fit` or `nothing_despeckled`."""
    seconds: float
    """The solver's time, excluding input, output and scoring."""
    psnr: float
    """In dB. Like `ssim`, it requires a ground truth."""
    ssim: float
    previews: str
    """Why the input has no previews."""


class HistoryRow(TypedDict):
    """A row of `history.csv`: the state after one outer iteration."""

    iteration: int
    seconds: float
    objective: NotRequired[float]
    psnr: NotRequired[float]


class Record(TypedDict):
    """The results of one input. All paths are relative to the output directory.

    The record of a failed input has only `row` and `traceback`.
    """

    row: Row
    rows: NotRequired[list[Row]]
    """If present, these replace `row` in the table: a series has one per acquisition."""
    history: NotRequired[list[HistoryRow]]
    previews: NotRequired[dict[str, str]]
    """The paths of the PNG previews by label."""
    preview_psnr: NotRequired[dict[str, float]]
    """The PSNR in dB by preview label. Absent in release 0.1.0."""
    files: NotRequired[dict[str, int]]
    """The sizes of the results in bytes, by path. Absent in release 0.1.0."""
    traceback: NotRequired[str]


class JobManifest(TypedDict, total=False):
    """Everything that determines the results of one job."""

    kind: Literal["run", "sweep", "training run", "merged report"]
    images: list[str]
    """The names of the inputs, each of which gets a record."""
    settings: KeyValues
    chosen: list[str]
    """The keys whose values differ from their defaults. Absent in release 0.1.0."""
    files: dict[str, str]
    """The hashes of the input files by label."""
    groups: dict[str, list[str]]
    """The names of the files of each input that has several. Absent before release 0.3.0."""
    weights: dict[str, str]
    """The hashes of the bundled weights by file name."""
    swept: KeyValues
    """In a sweep: this job's values of the swept keys."""
    error: str
    """In a sweep: the reason why this job could not be planned."""


class Manifest(JobManifest, total=False):
    """The contents of `run.json`. A run has the keys of a job, and a sweep has `jobs`."""

    format: int
    device: str
    versions: dict[str, str]
    """The versions of Python and of the packages, by name."""
    jobs: list[JobManifest]
    folders: list[str]
    """The jobs' subdirectories, if `hydra.sweep.subdir` is set. Otherwise they are numbered."""
    design: KeyValues
    """The search space, the sampler and `hydra.sweep.subdir`, which must not change on resuming."""
    trials: list[dict[str, float]]
    """In a search: each trial's values of the searched keys."""


def to_row(columns: Mapping[str, object]) -> Row:
    """Return a copy of `columns` as a `Row`, including the columns that `Row` does not declare."""
    return cast(Row, dict(columns))
