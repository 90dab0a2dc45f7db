"""The default solvers on seeded families of random problems."""

import pytest

from speckle_runner.studies import family
from speckle_runner.studies.filter_comparison import MIN_COVERAGE, score_family, select_failures


def test_family_study_runs_without_rejections(capsys):
    assert family.main(["multilook", "sar", "--problems", "2"]) == 0
    output = capsys.readouterr().out
    assert "auto rejected 0" in output
    assert "sar: 0 of 2 problems failed" in output


@pytest.mark.parametrize(
    ("name", "problem_count"), [("sar", 16), ("series", 3), ("polsar", 6), ("holography", 8)]
)
def test_default_is_no_worse_than_plain_filters(name, problem_count):
    table = score_family(name, seed=0, indices=range(problem_count), size=48)
    assert select_failures(table).empty, table.to_string()
    assert table.error_ratio.mean() < 0.95
    assert (table.coverage < MIN_COVERAGE).sum() <= 1, table.to_string()
