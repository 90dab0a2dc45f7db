"""The task `series`: joint despeckling of co-registered acquisitions."""

from speckle_runner.tasks.series.analysis import SeriesFile, analyze_files
from speckle_runner.tasks.series.assembly import assemble_scene
from speckle_runner.tasks.series.task import build_scene, load, resolve_time_axis, simulate

__all__ = [
    "SeriesFile",
    "analyze_files",
    "assemble_scene",
    "build_scene",
    "load",
    "resolve_time_axis",
    "simulate",
]
