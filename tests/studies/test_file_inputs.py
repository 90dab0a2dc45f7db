import pytest

from speckle_runner.runner.plan import plan_job
from speckle_runner.studies.common import compose_settings
from speckle_runner.studies.file_inputs import INPUTS
from speckle_runner.studies.timed_cases import SIDES, add_time_ratios
from speckle_runner.tasks import registry


@pytest.mark.parametrize(("name", "overrides", "write_input"), INPUTS, ids=[i[0] for i in INPUTS])
def test_task_reads_its_benchmark_input(tmp_path, name, overrides, write_input):
    side = SIDES[0] if "autofocus" in name else 48
    settings = compose_settings([*overrides.split(), f"input={write_input(tmp_path, side)}"])
    (item,) = plan_job(settings).items
    with registry.load(settings.task, item.source) as scene:
        assert scene.groups


def test_time_ratio_is_added_only_for_two_sizes():
    row = {"8²: command, s": 2.0, "8²: API, s": 1.0, "26²: command, s": 7.0}
    assert add_time_ratios(row) == row | {"Ratio, command": 3.5}
