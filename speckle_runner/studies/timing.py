"""Measuring the time and memory of subprocesses and calls, and generating benchmark inputs."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from skimage import color, data

from speckle_runner.errors import InputError

# A child inherits its parent's peak RSS, so a small intermediate process launches the command.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
# A large scene is written this many rows at a time, to limit memory use.
STRIP_HEIGHT = 512
Rows = Iterator[dict[str, object]]


class ResourceUsage(NamedTuple):
    """Wall time and peak resident memory."""

    seconds: float
    megabytes: int


def run_script(
    python: str, code: str, arguments: Sequence[object], variables: Mapping[str, str] | None = None
) -> list[float]:
    """Run `code` with the additional environment `variables`, and return the numbers it prints."""
    argv, environment = list(map(str, arguments)), {**os.environ, **(variables or {})}
    # With -c, the package in the working directory would shadow the installed one.
    with tempfile.TemporaryDirectory() as directory:
        script = Path(directory, "timed.py")
        script.write_text(code, "utf-8")
        command = [python, str(script), *argv]
        process = subprocess.run(
            command, capture_output=True, text=True, env=environment, check=False
        )
    if process.returncode:
        raise InputError(f"{' '.join(argv)} failed:\n{process.stderr}")
    return list(map(float, process.stdout.split()))


def measure_usage(
    command: Sequence[str | os.PathLike[str]],
    repeats: int = 1,
    variables: Mapping[str, str] | None = None,
) -> ResourceUsage:
    """Run `command` `repeats` times, and return the time and peak memory of the fastest run."""
    seconds, max_rss = min(
        run_script(sys.executable, LAUNCHER_SCRIPT, command, variables) for _ in range(repeats)
    )
    return ResourceUsage(seconds, round(max_rss * (1 if sys.platform == "darwin" else 1024) / 1e6))


def time_call(function: Callable[[], object], budget: float = 1.0) -> float:
    """Call `function` for about `budget` seconds, at least once, and return the minimum time."""
    times: list[float] = []
    while sum(times) < budget and len(times) < 20:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def make_benchmark_image(side: int) -> np.ndarray:
    """Crop or mirror a photograph, unused in training and tuning, to `side` x `side` pixels."""
    image: np.ndarray = color.rgb2gray(data.coffee())  # type: ignore[no-untyped-call]
    return np.pad(image[72:328, 172:428], (0, max(0, side - 256)), mode="symmetric")[:side, :side]


def write_scene(directory: Path, side: int) -> Path:
    """Write a 16-bit, four-look amplitude GeoTIFF that resembles a GRD product."""
    import rasterio  # The GPU check imports this module, and must run without GDAL.
    from rasterio.transform import from_origin
    from rasterio.windows import Window

    path, rng = directory / f"scene{side}.tif", np.random.default_rng(0)
    ground_truth = np.tile(
        50 + 500 * make_benchmark_image(STRIP_HEIGHT), (1, side // STRIP_HEIGHT + 1)
    )[:, :side]
    georeferencing = {"crs": "EPSG:32633", "transform": from_origin(500_000, 5_000_000, 10, 10)}
    with rasterio.open(path, "w", "GTiff", side, side, 1, dtype="uint16", **georeferencing) as file:
        for top in range(0, side, STRIP_HEIGHT):
            strip = (ground_truth * np.sqrt(rng.gamma(4, 0.25, ground_truth.shape)))[: side - top]
            file.write(strip.astype(np.uint16), 1, window=Window(0, top, side, len(strip)))
    return path
