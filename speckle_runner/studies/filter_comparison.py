"""Scoring a default solver against the best plain filter, on a family of random problems."""

import warnings
from collections.abc import Iterable

import numpy as np
import pandas as pd

from speckle_runner.errors import InputError
from speckle_runner.studies.random_problems import PROBLEM_GENERATORS, RandomProblem

IMAGE_SIZE = 96
# The best filter is selected with the ground truth, so a small excess is no fault.
MAX_ERROR_RATIO = 1.1
# Of a nominal 90 % interval, on one problem.
MIN_COVERAGE = 0.75


def score_family(
    family: str, seed: int, indices: Iterable[int], size: int = IMAGE_SIZE
) -> pd.DataFrame:
    """Return each problem's parameters, `status`, `error_ratio` and interval `coverage`."""
    draw_problem = PROBLEM_GENERATORS[family]
    problems = (draw_problem(np.random.default_rng([seed, index]), size) for index in indices)
    table = pd.DataFrame(problem.parameters | _score_problem(problem) for problem in problems)
    return table.reindex(columns=list(dict.fromkeys([*table, "error_ratio", "coverage"])))


def select_failures(table: pd.DataFrame) -> pd.DataFrame:
    """Return the problems whose status is not `ok`, or on which a plain filter is better."""
    return table[(table["status"] != "ok") | (table["error_ratio"] > MAX_ERROR_RATIO)]


def format_summary(family: str, table: pd.DataFrame) -> str:
    """Summarise a table of `score_family`."""
    ratios = table["error_ratio"]
    text = (
        f"{family}: {len(select_failures(table))} of {len(table)} problems failed. The error "
        f"relative to the best filter has the geometric mean {np.exp(np.log(ratios).mean()):.2f} "
        f"and the maximum {ratios.max():.2f}."
    )
    if table["coverage"].notna().any():
        low_count = (table["coverage"] < MIN_COVERAGE).sum()
        text += f" The intervals of {low_count} cover less than {MIN_COVERAGE:.0%} of the pixels."
    return text


def _score_problem(problem: RandomProblem) -> dict[str, object]:
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            result = problem.solve()
    except InputError as error:
        return {"status": type(error).__name__}
    baseline_error = min(_compute_error(estimate, problem) for estimate in problem.baselines)
    row = {
        "status": next((status for status in result.table["status"] if status != "ok"), "ok"),
        "error_ratio": _compute_error(result.estimate, problem) / baseline_error,
    }
    if result.intervals is not None:
        (lower, upper), truth = result.intervals, problem.ground_truth
        row["coverage"] = np.mean((lower <= truth) & (truth <= upper))
    return row


def _compute_error(estimate: np.ndarray, problem: RandomProblem) -> float:
    """Return the RMSE of an amplitude, or the root mean Gamma deviance of an intensity."""
    if problem.is_amplitude:
        return float(np.sqrt(np.mean((estimate - problem.ground_truth) ** 2)))
    # Limited to ±13 dB, because the mean deviance of single-look data is otherwise infinite.
    ratio = (problem.ground_truth / estimate).clip(1 / 20, 20)
    return float(np.sqrt(2 * np.mean(ratio - 1 - np.log(ratio))))
