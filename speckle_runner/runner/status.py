"""The status of a finished solve, from the summaries of its band groups."""

from collections.abc import Sequence

from speckle_runner.io.output.schema import Columns
from speckle_runner.runner.pipeline import SolveSummary


def describe_poor_fit(summaries: Sequence[SolveSummary]) -> str | None:
    """Describe the worst failed goodness-of-fit test, or return None if none failed."""
    failed_tests = [test for summary in summaries for test in summary.failed_tests]
    if not failed_tests:
        return None
    reason = max(failed_tests, key=lambda test: test.value / test.limit).format_reason()
    if len(failed_tests) > 1:
        reason += f" (the worst of {len(failed_tests)} tiles that fail)"
    return reason


def build_status_columns(summaries: Sequence[SolveSummary]) -> Columns:
    """Return `status` and any `reason`. `poor_fit` takes precedence over `max_iterations`."""
    if reason := describe_poor_fit(summaries):
        return {"status": "poor_fit", "reason": reason}
    return {"status": "ok" if all(summary.converged for summary in summaries) else "max_iterations"}
