"""The solver's progress by iteration, aggregated over the tiles of a scene."""

from typing import NamedTuple

from speckle_runner.io.output.schema import HistoryRow
from speckle_runner.runner.metrics.full_reference import SquaredError, compute_pooled_psnr


class HistoryEntry(NamedTuple):
    """The state of one tile after one iteration."""

    iteration: int
    seconds: float
    objective: float | None
    error: SquaredError | None


def aggregate_history(
    tile_histories: list[list[HistoryEntry]], total_seconds: float
) -> list[HistoryRow]:
    """Build the rows of `history.csv`. A tile that stopped early contributes its last entry.

    The part of `total_seconds` that no tile used, which resolved the automatic settings, is
    added to every row.
    """
    histories = [history for history in tile_histories if history]
    setup_seconds = total_seconds - sum(history[-1].seconds for history in histories)
    longest_history: list[HistoryEntry] = max(histories, key=len) if histories else []
    rows = []
    for index, latest in enumerate(longest_history):
        entries = [history[min(index, len(history) - 1)] for history in histories]
        row: HistoryRow = {
            "iteration": latest.iteration,
            "seconds": setup_seconds + sum(entry.seconds for entry in entries),
        }
        objectives = [entry.objective for entry in entries if entry.objective is not None]
        if len(objectives) == len(entries):
            row["objective"] = sum(objectives)
        if errors := [entry.error for entry in entries if entry.error]:
            row["psnr"] = compute_pooled_psnr(*errors)
        rows.append(row)
    return rows
