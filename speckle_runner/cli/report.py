"""`speckle-report`: rebuild the tables and report of an output directory, or merge several."""

import argparse
import re
from functools import partial
from pathlib import Path

from speckle_runner.cli.command import Argv, print_summary, wrap_command
from speckle_runner.io.output.directory import lock_output_directory, resolve_output_directory
from speckle_runner.io.output.schema import Manifest


@wrap_command
def main(argv: Argv) -> int:
    """Run `speckle-report` and return its exit code."""
    parser = argparse.ArgumentParser("speckle-report", description=__doc__)
    parser.add_argument(
        "directories", nargs="+", type=Path, help="output directories of runs or sweeps"
    )
    parser.add_argument(
        "-o", "--output", help="directory of the merged report; default: a new one in results/"
    )
    parser.add_argument(
        "--name",
        nargs=2,
        action="append",
        default=[],
        metavar=("METHOD", "NAME"),
        help="display name of a method, such as dipm3 or 'auto solver.prior=tv'; repeatable",
    )
    parser.add_argument("--grid", action="store_true", help="draw a grid of images by methods")
    parser.add_argument("--images", nargs="+", default=[], metavar="IMAGE", help="the grid's rows")
    parser.add_argument(
        "--inset",
        type=_parse_inset,
        action="append",
        default=[],
        metavar="[IMAGE=]COLUMN,ROW,WIDTH,HEIGHT",
        help="the grid's zoomed region; repeatable. Default: the region with the most detail",
    )
    arguments = parser.parse_args(argv)

    from speckle_runner.report.build import write_report
    from speckle_runner.report.charts import Box
    from speckle_runner.report.image_grid import GridOptions
    from speckle_runner.report.results import load_results, merge_results

    insets = {name: Box(*numbers) for name, numbers in arguments.inset}
    has_grid = arguments.grid or arguments.images or insets
    grid_options = GridOptions(arguments.images, insets) if has_grid else None
    write = partial(write_report, method_names=dict(arguments.name), grid_options=grid_options)
    sources = list(dict.fromkeys(arguments.directories))
    if len(sources) == 1 and not arguments.output:
        write(load_results(sources[0]), sources[0])
        return print_summary(sources[0])
    results, output_directory = merge_results(sources), resolve_output_directory(arguments.output)
    manifest: Manifest = {"kind": "merged report", "settings": {}, "files": {}}
    with lock_output_directory(output_directory, manifest):
        write(results, output_directory)
    return print_summary(output_directory, *sources)


def _parse_inset(text: str) -> tuple[str, list[int]]:
    name, _, box = text.rpartition("=")
    if not re.fullmatch(r"\d+,\d+,[1-9]\d*,[1-9]\d*", box := box.strip("[]")):
        raise argparse.ArgumentTypeError(f"{text} must end with COLUMN,ROW,WIDTH,HEIGHT in pixels")
    return name, list(map(int, box.split(",")))
