"""`speckle-train`: train the despeckler, the noise estimator, or one of the paper's baselines.

  speckle-train output=mine                           the despeckler, on openly licensed data
  speckle-train images=photos/ steps=5000             the despeckler, on your own images
  speckle-train input='scenes/*.tif' start=default    the despeckler, on your own speckled data
  speckle-train network=dncnn task=ormm task.rate=0.1 a baseline, for another setting

Repeat the command with the same output= to resume. Use the result as
solver.weights=OUTPUT/weights.safetensors.
"""

from speckle_runner.cli.command import Argv, wrap_command
from speckle_runner.cli.config.compose import (
    build_training_settings,
    open_composer,
    resolve_config,
    to_yaml,
)
from speckle_runner.cli.config.hydra_keys import apply_hydra_settings
from speckle_runner.cli.config.info import handle_info_flags, run_shell_completion
from speckle_runner.cli.config.overrides import get_override_keys, parse_arguments
from speckle_runner.errors import InputError
from speckle_runner.io.output.directory import resolve_output_directory


@wrap_command
def main(argv: Argv) -> int:
    """Run `speckle-train` and return its exit code."""
    arguments = parse_arguments("speckle-train", argv)
    if arguments.shell_completion:
        return run_shell_completion(arguments, "train")
    if arguments.multirun:
        raise InputError("speckle-train trains one network at a time; remove -m")
    has_input = "input" in get_override_keys(arguments.overrides)
    if has_input:  # The data determine which of these two tasks reads them.
        redundant = ("task=sar", "task=series")
        arguments.overrides = [entry for entry in arguments.overrides if entry not in redundant]
    with open_composer(arguments, "fine_tune" if has_input else "train") as compose:
        config = compose(arguments.overrides)
        if handle_info_flags(arguments, config, __doc__):
            return 0
        apply_hydra_settings(compose, config, arguments.overrides, is_sweep=False)
        settings = build_training_settings(resolve_config(config))

    from speckle_runner.runtime.devices import select_device
    from speckle_runner.training.job import run_training

    output_directory = resolve_output_directory(settings.output)
    print(f"training into {output_directory}", flush=True)
    device = select_device(settings.device)
    step = run_training(settings, output_directory, device, to_yaml(settings))
    if settings.input:
        outcome = f"step {step}" if step else "step 0, so the weights are those of start"
        print(f"lowest validation loss: {outcome}")
    print(f"weights: {output_directory / 'weights.safetensors'}")
    print(f"validation: {output_directory / 'validation.csv'}")
    return 0
