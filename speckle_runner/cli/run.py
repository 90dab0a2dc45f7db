"""`speckle-run`: recover images from speckled measurements.

  speckle-run                                        simulate and recover a built-in image
  speckle-run task=ormm solver=dipm3 images=photos/  simulate, reconstruct and score
  speckle-run task=multilook input=scan.npz          reconstruct your own measurements
  speckle-run task=sar input=scene.tif               despeckle a radar scene
  speckle-run -m solver=dipm3 solver.lam=0.06,0.12   run a sweep and print one table
  speckle-run task=deblur solver=bcd --help          list the keys of that task and solver

Flags: -m (sweep), --config-dir DIR (your own tasks, solvers and experiments), --config-name NAME
(a config in DIR), --config-path DIR (repeat the run stored there), --cfg job [-p solver] (print
the config), --info (how it was composed), -sc install=bash (Tab completion), --version.
hydra.verbose=true prints the log.
"""

from hydra.types import RunMode

from speckle_runner.cli.command import Argv, print_summary, wrap_command
from speckle_runner.cli.config.compose import (
    build_run_settings,
    open_composer,
    reject_unused_keys,
    resolve_config,
    to_yaml,
)
from speckle_runner.cli.config.hydra_keys import apply_hydra_settings, is_search
from speckle_runner.cli.config.info import handle_info_flags, run_shell_completion
from speckle_runner.cli.config.overrides import parse_arguments
from speckle_runner.cli.sweep.axes import parse_axes
from speckle_runner.cli.sweep.grid import run_sweep
from speckle_runner.cli.sweep.planner import compose_known_keys
from speckle_runner.cli.sweep.search import run_search
from speckle_runner.errors import InputError
from speckle_runner.io.output.directory import resolve_output_directory
from speckle_runner.runner.plan import plan_job


@wrap_command
def main(argv: Argv) -> int:
    """Run `speckle-run` and return its exit code."""
    arguments = parse_arguments("speckle-run", argv)
    if arguments.shell_completion:
        return run_shell_completion(arguments, "config")
    with open_composer(arguments, "config") as compose:
        axes = parse_axes(arguments.overrides)
        first_job = [axis.choices[0] for axis in axes.values()]
        config, unknown_keys = compose_known_keys(compose, first_job)
        is_sweep = arguments.multirun or config.hydra.mode == RunMode.MULTIRUN or is_search(config)
        if unknown_keys and not is_sweep:
            raise next(iter(unknown_keys.values()))
        if handle_info_flags(arguments, config, __doc__):
            return 0
        apply_hydra_settings(compose, config, arguments.overrides, is_sweep)
        if is_sweep:
            run_jobs = run_search if is_search(config) else run_sweep
            return print_summary(run_jobs(compose, config, arguments))
        if swept_keys := [key for key, axis in axes.items() if axis.is_swept]:
            raise InputError(f"{swept_keys[0]} has several values; add -m to sweep over them")
        settings = build_run_settings(resolve_config(config))
        reject_unused_keys([settings], arguments)
        job = plan_job(settings)

    # PyTorch takes seconds to import, so it is loaded only after validation.
    from speckle_runner.runner.job import run_job
    from speckle_runner.runtime.devices import select_device

    output_directory = resolve_output_directory(job.settings.output)
    run_job(job, output_directory, select_device(job.settings.device), to_yaml(job.settings))
    return print_summary(output_directory)
