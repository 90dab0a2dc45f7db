"""Fine-tune the despeckler on a simulated sensor, and score it on new scenes.

The sensor images a swell with slicks, through a sheared, tilted and off-centre spectrum. Training
receives only the measurements. Both sets of weights are then scored by `speckle-run task=sar`.
"""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from scipy.special import expit

from speckle_runner.cli.command import Argv, wrap_command
from speckle_runner.errors import InputError
from speckle_runner.studies.common import build_study_parser, publish_table, run_command

SCENE_SIZE = 256
# For the training scenes and the test scenes.
SCENE_COUNTS, SEEDS = (20, 6), (1, 2)
# The swell's wave vector and its spread, in cycles per pixel, and its RMS modulation in nepers.
SWELL_FREQUENCY, SWELL_BANDWIDTH, SWELL_CONTRAST = (0.06, 0.11), 0.015, 0.4
# The passband's centre and its widths, along the rows and the columns, in cycles per pixel.
PASSBAND_CENTRE, PASSBAND_WIDTHS = (0.23, -0.11), (0.6, 0.85)
PASSBAND_SHEAR, PASSBAND_TILT = 0.25, 0.4
TRAINING_COMMAND = [
    *(sys.executable, "-c"),
    "import sys; from speckle_runner.cli.train import main; sys.exit(main())",
]


def draw_scene(size: int, rng: np.random.Generator) -> np.ndarray:
    """Draw the amplitude, in [0, 1], of a swell under a varying wind and dark slicks."""

    def draw_field(centre: Sequence[float], bandwidth: float) -> np.ndarray:
        rows, columns = _get_frequency_offsets(size, centre)
        field = _filter_field(
            _draw_white_field(size, rng), np.exp(-(rows**2 + columns**2) / (2 * bandwidth**2))
        )
        return np.asarray(field.real / field.real.std())

    swell, wind = draw_field(SWELL_FREQUENCY, SWELL_BANDWIDTH), draw_field((0, 0), 0.006)
    slicks = expit(20 * (draw_field((0, 0), 0.012) - 1.2))
    log_intensity = SWELL_CONTRAST * swell * (1 - slicks) + 0.3 * wind - 1.8 * slicks
    return np.asarray(np.minimum(0.4 * np.exp(log_intensity / 2), 1))


def simulate_sensor(amplitude: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a single-look complex image of the square `amplitude`."""
    rows, columns = _get_frequency_offsets(len(amplitude), PASSBAND_CENTRE)
    # Each coordinate is ±1 at the edges of the passband.
    u, v = (
        2 * offsets / width
        for offsets, width in zip(
            (rows - PASSBAND_SHEAR * columns, columns), PASSBAND_WIDTHS, strict=True
        )
    )
    response = (abs(u) < 1) * (abs(v) < 1) * (1 + PASSBAND_TILT * u) * (1 - PASSBAND_TILT * v)
    field = amplitude * _draw_white_field(len(amplitude), rng)
    return _filter_field(field, response / np.sqrt(np.mean(response**2))).astype(np.complex64)


def _get_frequency_offsets(size: int, centre: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = ((np.fft.fftfreq(size) - frequency + 0.5) % 1 - 0.5 for frequency in centre)
    return rows[:, None], columns


def _draw_white_field(size: int, rng: np.random.Generator) -> np.ndarray:
    return np.asarray(rng.standard_normal((size, size, 2)).view(complex)[..., 0] / np.sqrt(2))


def _filter_field(field: np.ndarray, response: np.ndarray) -> np.ndarray:
    return np.fft.ifft2(np.fft.fft2(field) * response)


def write_scenes(directory: Path, size: int, count: int, seed: int) -> None:
    """Write `count` scenes to `measured/`, and their amplitudes to `reference/`."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        amplitude = draw_scene(size, rng)
        arrays = {"measured": simulate_sensor(amplitude, rng), "reference": amplitude}
        for name, array in arrays.items():
            (directory / name).mkdir(parents=True, exist_ok=True)
            np.save(directory / name / f"{index}.npy", array)


@wrap_command
def main(argv: Argv) -> int:
    """Run the study, and print the scores of the bundled and the fine-tuned weights."""
    options = build_study_parser(__doc__).parse_args(argv)
    directory = options.results / ("fine-tuning-quick" if options.quick else "fine-tuning")
    size, counts = (64, (2, 1)) if options.quick else (SCENE_SIZE, SCENE_COUNTS)
    for name, count, seed in zip(("training", "test"), counts, SEEDS, strict=True):
        write_scenes(directory / name, size, count, seed)
    overrides = [f"input={directory}/training/measured", f"output={directory}/weights"]
    overrides += ["start=default", *["steps=2"] * options.quick, *options.set]
    start_seconds = _get_child_seconds()
    if subprocess.run([*TRAINING_COMMAND, *overrides], check=False).returncode:
        raise InputError(f"the training in {directory} failed")
    seconds = _get_child_seconds() - start_seconds
    test = [f"input={directory}/test/measured", f"reference={directory}/test/reference"]
    weights = {
        "bundled": [],
        "fine-tuned": [f"solver.weights={directory}/weights/weights.safetensors"],
    }
    rows = []
    for name, override in weights.items():
        run_command(["task=sar", "uncertainty=true", *test, *override], directory / name)
        metrics = pd.read_csv(directory / name / "metrics.csv")
        rows.append({"Weights": name, **metrics[["psnr", "ssim", "coverage"]].mean()})
    table = pd.DataFrame(rows).assign(**{"Training, CPU seconds": [0, round(seconds)]})
    print(publish_table(directory, "fine_tuning", table, options.quick))
    return 0


def _get_child_seconds() -> float:
    times = psutil.Process().cpu_times()
    return float(times.children_user + times.children_system)
