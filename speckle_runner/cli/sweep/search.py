"""`hydra/sweeper=optuna`: a sweep in which Optuna proposes jobs from the previous scores.

Optuna is called directly, since Hydra's plugin requires Optuna 2. The trials are stored in the
sweep's manifest and their scores in the jobs' records, so a search resumes like any other sweep.
"""

import math
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import chain, product
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

import yaml
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from speckle_runner.cli.config.compose import Composer, ConfigError, wrap_config_errors
from speckle_runner.cli.sweep.axes import Axis, expand_grid, parse_axes
from speckle_runner.cli.sweep.grid import Sweep, Trial
from speckle_runner.cli.sweep.planner import PlannedJob, Planner, deduplicate_jobs, validate_jobs
from speckle_runner.io.files import MANIFEST_NAME, write_text
from speckle_runner.io.output.directory import (
    NOT_APPLICABLE,
    read_manifest,
    read_record,
)
from speckle_runner.io.output.schema import KeyValues, Manifest

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

# A search over these keys would select the easiest data, so every trial runs all their values.
REPLICATE_KEYS = ("seed", "images", "input")
ALLOWED_SAMPLERS = "optuna.samplers.*"
FULL_REFERENCE_METRICS = ("psnr", "ssim")
MAXIMIZED_METRICS = (*FULL_REFERENCE_METRICS, "cnr", "gcnr")
# The precision of the tables, so that a value copied from a table repeats its job.
SIGNIFICANT_DIGITS = 6


def run_search(compose: Composer, first_config: DictConfig, arguments: Namespace) -> Path:
    """Run the trials, write the best to `optimization_results.yaml`, and return the directory."""
    options = first_config.hydra.sweeper
    search = Search(compose, options, parse_axes(arguments.overrides, options.params))
    search.validate_options(arguments)
    sweep = Sweep(compose, first_config, search.get_design())
    directory = sweep.output_directory
    stored: Manifest = read_manifest(directory) if (directory / MANIFEST_NAME).exists() else {}
    is_resumed = stored.get("design") == sweep.design
    trials = stored["trials"] if is_resumed else search.propose_trials([], [])
    trial_jobs = [search.plan_trial(trial) for trial in trials]
    scores: list[float | None] = []
    with sweep.lock_directory(deduplicate_jobs(chain(*trial_jobs)), trials):
        while len(scores) < len(trials):
            sweep.run_jobs(deduplicate_jobs(chain(*trial_jobs)), trials)
            for jobs in trial_jobs[len(scores) :]:
                scores.append(search.score_trial(jobs, sweep))
                description = search.format_trial(jobs, scores[-1])
                print(f"trial {len(scores)} of {options.n_trials}: {description}", file=sys.stderr)
            trials = [*trials, *search.propose_trials(trials, scores)]
            trial_jobs += map(search.plan_trial, trials[len(trial_jobs) :])
        if successful := {index: score for index, score in enumerate(scores) if score is not None}:
            select_best = max if search.direction == "maximize" else min
            best = select_best(successful, key=successful.__getitem__)
            values = search.get_searched_values(trial_jobs[best])
            result = {"name": "optuna", "best_params": values, "best_value": successful[best]}
            write_text(directory / "optimization_results.yaml", yaml.safe_dump(result))
            print(f"best trial: {search.format_trial(trial_jobs[best], successful[best])}\n")
    return directory


class Search:
    """The search space that `axes` span. `options` is the `hydra.sweeper` node."""

    def __init__(self, compose: Composer, options: DictConfig, axes: dict[str, Axis]) -> None:
        if not find_spec("optuna"):
            raise ConfigError("this sweeper needs the extra 'optuna': pip install '.[optuna]'")
        self.options, self.axes = options, axes
        self.direction: Literal["maximize", "minimize"] | None = options.direction or (
            "maximize" if options.metric in MAXIMIZED_METRICS else None
        )
        swept_keys = [key for key, axis in axes.items() if axis.is_swept]
        self.space = {
            key: _build_distribution(axes[key]) for key in swept_keys if key not in REPLICATE_KEYS
        }
        self._planner = Planner(compose, swept_keys, options.params)

    def validate_options(self, arguments: Namespace) -> None:
        """Validate the sweeper's keys, and probe jobs that vary one searched key at a time."""
        for key in ("n_trials", "n_jobs"):
            if not isinstance(value := self.options[key], int) or value < 1:
                raise ConfigError(f"hydra.sweeper.{key}={value}: must be a positive integer")
        if self.direction not in ("maximize", "minimize"):
            raise ConfigError(
                f"hydra.sweeper.direction={self.direction}: must be maximize or minimize"
            )
        if not self.space:
            raise ConfigError(
                "there is nothing to search; give a numeric key from --help a range, "
                "as in 'KEY=interval(LOW,HIGH)'"
            )
        baseline = {key: axis.choices[0] for key, axis in self.axes.items()}
        probes = [
            tuple((baseline | {key: choice}).values())
            for key in self.space
            for choice in self.axes[key].choices[
                : 2 if self.axes[key].override.is_range_sweep() else None
            ]
        ]
        jobs = [self._planner(overrides) for overrides in dict.fromkeys(probes)]
        validate_jobs(jobs, arguments)
        settings = next(planned.job.settings for planned in jobs if planned.job)
        metric = self.options.metric
        if metric in FULL_REFERENCE_METRICS and settings.input and not settings.reference:
            raise ConfigError(f"hydra.sweeper.metric={metric} with input= requires reference=")

    def get_design(self) -> KeyValues:
        """Return the space and the options, which must not change when the search resumes."""
        return {
            **{
                key: str(self.axes[key].override.input_line).partition("=")[2] for key in self.space
            },
            "hydra.sweeper.metric": self.options.metric,
            "hydra.sweeper.direction": self.direction,
            "hydra.sweeper.sampler": OmegaConf.to_container(self.options.sampler, resolve=True),
        }

    def propose_trials(
        self, trials: Sequence[Trial], scores: Sequence[float | None]
    ) -> list[Trial]:
        """Return the next trials. They depend only on the arguments, so resuming is exact."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        seed = self.options.sampler.seed
        if not isinstance(seed, int | None):
            raise ConfigError(f"hydra.sweeper.sampler.seed={seed}: must be an integer")
        if not isinstance(startup_count := self.options.sampler.get("n_startup_trials", 0), int):
            raise ConfigError(
                f"hydra.sweeper.sampler.n_startup_trials={startup_count}: must be an integer"
            )
        with wrap_config_errors():
            batch_seed = None if seed is None else hash((seed, len(trials))) % 2**32
            sampler = instantiate(
                self.options.sampler, seed=batch_seed, _execution_whitelist_=ALLOWED_SAMPLERS
            )
        study = optuna.create_study(direction=self.direction, sampler=sampler)
        study.add_trials(
            optuna.trial.create_trial(params=trial, distributions=self.space, value=score)
            for trial, score in zip(trials, scores, strict=True)
            if score is not None
        )
        trial_count = min(self.options.n_jobs, self.options.n_trials - len(trials))
        return [study.ask(self.space).params for _ in range(trial_count)]

    def plan_trial(self, trial: Trial) -> list[PlannedJob]:
        """Plan one job for each replicate of `trial`."""
        sampled = {key: _format_override(self.axes[key], value) for key, value in trial.items()}
        choices = [
            [sampled[key]] if key in sampled else [choice for (choice,) in expand_grid([axis])]
            for key, axis in self.axes.items()
        ]
        return [self._planner(overrides) for overrides in product(*choices)]

    def score_trial(self, jobs: Sequence[PlannedJob], sweep: Sweep) -> float | None:
        """Return the mean metric, or None if an image failed: a partial mean is not comparable."""
        records = [
            read_record(sweep.job_directories[planned.identity], name)
            for planned in jobs
            for name in planned.manifest["images"]
        ]
        rows = [record["row"] for record in records if record]
        if len(rows) < len(records) or any(row["status"] == "failed" for row in rows):
            return None
        metric, scores = self.options.metric, []
        for row in rows:
            numeric = {key: value for key, value in row.items() if isinstance(value, int | float)}
            if metric not in numeric:
                raise ConfigError(
                    f"hydra.sweeper.metric={metric}: must be one of {', '.join(numeric)}"
                )
            scores.append(numeric[metric])
        mean = fmean(scores)
        return None if math.isnan(mean) else mean

    def get_searched_values(self, jobs: Sequence[PlannedJob]) -> KeyValues:
        """Return the values of the searched keys that apply to the jobs of a trial."""
        swept_values = jobs[0].manifest["swept"]
        return {key: swept_values[key] for key in self.space if swept_values[key] != NOT_APPLICABLE}

    def format_trial(self, jobs: Sequence[PlannedJob], score: float | None) -> str:
        """Describe the overrides and the score of a trial."""
        values = self.get_searched_values(jobs)
        overrides = " ".join(f"{key}={value}" for key, value in values.items())
        outcome = "failed" if score is None else f"{self.options.metric} {score:.4g}"
        return f"{overrides}, {outcome}"


def _build_distribution(axis: Axis) -> "BaseDistribution":
    """Return a distribution over the values of an interval, or the indices of a range or list."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    override = axis.override
    sweep: Any = override.value()
    is_log = "log" in sweep.tags
    if is_log and not (override.is_interval_sweep() and sweep.start > 0):
        raise ConfigError(f"{override.input_line}: the tag log needs an interval above 0")
    if override.is_interval_sweep():
        distribution_class = IntDistribution if isinstance(sweep.start, int) else FloatDistribution
        return distribution_class(sweep.start, sweep.end, log=is_log)
    if override.is_range_sweep():
        return IntDistribution(0, len(axis.choices) - 1)
    return CategoricalDistribution(range(len(axis.choices)))


def _format_override(axis: Axis, sample: float) -> str:
    if not axis.override.is_interval_sweep():
        return axis.choices[int(sample)]
    value = sample if isinstance(sample, int) else float(f"{sample:.{SIGNIFICANT_DIGITS}g}")
    return f"{axis.override.get_key_element()}={value}"
