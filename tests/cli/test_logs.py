"""The package logger, in the library and in the commands."""

import logging

import pytest

from speckle_runner.cli.logs import PACKAGE_LOGGER
from speckle_runner.runner import job

SMALL_RUN = "task.block=8 task.L=8 solver=average images=photo.png"
pytestmark = pytest.mark.usefixtures("image_path", "disable_charts")


@pytest.fixture(autouse=True)
def log_from_each_job(monkeypatch):
    run_job = job.run_job

    def log_and_run_job(*args, **kwargs):
        logger = logging.getLogger(job.__name__)
        logger.debug("debug probe")
        logger.warning("warning probe")
        return run_job(*args, **kwargs)

    monkeypatch.setattr(job, "run_job", log_and_run_job)


@pytest.mark.parametrize("flag", ["", "-m"])
@pytest.mark.parametrize("is_verbose", [False, True])
def test_command_prints_each_record_once_and_restores_loggers(run_cli, flag, is_verbose):
    root_level = logging.getLogger().level
    result = run_cli(f"{flag} {SMALL_RUN}", *["hydra.verbose=true"] * is_verbose)
    assert result.exit_code == 0, result.stderr
    assert result.stderr.count("warning: warning probe\n") == 1
    assert result.stderr.count("debug: debug probe\n") == is_verbose
    assert [type(handler) for handler in PACKAGE_LOGGER.handlers] == [logging.NullHandler]
    assert (PACKAGE_LOGGER.level, logging.getLogger().level) == (logging.NOTSET, root_level)


def test_non_boolean_verbosity_is_rejected(run_cli):
    result = run_cli(f"{SMALL_RUN} hydra.verbose=numpy")
    assert result.exit_code == 2
    assert "hydra.verbose=numpy: must be true or false" in result.stderr
