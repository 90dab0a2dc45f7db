"""Reproduce the poster's figures, and compare the three methods for the u step."""

from pathlib import Path

import pandas as pd

from speckle_runner.cli.command import Argv, wrap_command
from speckle_runner.datasets.builtin import load_phantom, make_steps
from speckle_runner.io.arrays.files import read_npy
from speckle_runner.numerics.descent import DESCENT_METHODS
from speckle_runner.report.charts import create_figure, draw_image_grid, save_print_figure
from speckle_runner.report.results import Entry
from speckle_runner.studies.common import (
    build_study_parser,
    compose_settings,
    publish_table,
    require_data,
    run_command,
)
from speckle_runner.studies.local_minima import compare_initializations

# The poster's white level, and a row of the phantom that crosses its small ellipses.
PEAK, CROSS_SECTION_ROW = 4, 300
# Close to total variation, which keeps the edges that r = -1 smooths. ϑ is tuned on this image.
CONVEX_OVERRIDES = ("solver.r=1", "solver.beta=1.501", "solver.vartheta=16")
# The problems are convex, so that all methods have the same minimiser, and small, since
# priorconditioning is slow.
U_STEP_PROBLEMS = {
    "signal, log model": "task=signal solver=bcd_log solver.vartheta=0.01",
    "sar, log model": "task=sar solver=bcd_log solver.vartheta=2 crop=[64,32,128,128]",
    "inpainting": "experiment=poster_inpainting crop=[64,32,128,128]",
    "deblurring": "task=deblur solver=bcd solver.vartheta=1 crop=[64,32,128,128]",
}


@wrap_command
def main(argv: Argv) -> int:
    """Run the experiments, save the figures and tables, and return the exit status."""
    options = build_study_parser(__doc__).parse_args(argv)
    output_directory = options.results / ("poster-quick" if options.quick else "poster")
    require_data([options.data_dir / "sar" / "s1_slc_cint16.tif"])
    extra_overrides = [
        f"data_dir={options.data_dir}",
        *["solver.T=3"] * options.quick,
        *options.set,
    ]

    def run_experiment(name: str, *changes: str) -> list[Entry]:
        return run_command(
            [f"experiment=poster_{name}", *changes, *extra_overrides],
            output_directory / "runs" / name,
        ).entries

    _save_signal_figure(
        run_experiment("signal", "save_measurements=true"), output_directory / "signal"
    )
    _save_preview_row(
        run_experiment("inpainting")[0],
        ("truth", "input", "estimate"),
        output_directory / "inpainting",
    )
    (scene,) = run_experiment("sar")
    _save_preview_row(
        scene, ("detail-input", "detail-estimate", "detail-ratio"), output_directory / "sar"
    )
    (deblurred,) = run_experiment("deblur")
    convex = run_command(
        ["experiment=poster_deblur", *CONVEX_OVERRIDES, *extra_overrides],
        output_directory / "runs" / "convex",
    ).entries
    estimates = {"r = −1": deblurred, "r = 1": convex[0]}
    panels = {label: deblurred.load_panel(label) for label in ("truth", "input")}
    panels |= {label: entry.load_panel("estimate") for label, entry in estimates.items()}
    save_print_figure(output_directory / "deblur", draw_image_grid({"": panels}, side=3))
    _save_cross_section(estimates, output_directory / "deblur_cross_section")
    minima = pd.DataFrame(
        compare_initializations(compose_settings(["experiment=poster_deblur", *extra_overrides]))
    )
    print(f"\n{publish_table(output_directory, 'deblur_objective', minima, options.quick)}\n")

    rows = []
    for index, (problem, overrides) in enumerate(U_STEP_PROBLEMS.items()):
        sweep = [
            "-m",
            *overrides.split(),
            f"solver.u_step={','.join(DESCENT_METHODS)}",
            "solver.tol_inner=0.1",
            *extra_overrides,
        ]
        for entry in run_command(sweep, output_directory / "runs" / f"u_step{index}").entries:
            row, last = entry.record["row"], entry.record["history"][-1]
            rows.append(
                {"problem": problem, "u step": entry.labels["solver.u_step"]}
                | {"outer": last["iteration"], "inner": row.get("inner_iterations")}
                | {"seconds": row["seconds"], "objective": last["objective"], "psnr": row["psnr"]}
            )
    text = publish_table(output_directory, "u_step", pd.DataFrame(rows), options.quick)
    print(f"\n{text}\n\nthe tables and the figures are in {output_directory}")
    return 0


def _save_signal_figure(entries: list[Entry], stem: Path) -> None:
    figure = create_figure(4 * len(entries), 3.2)
    for axes, entry in zip(figure.subplots(1, len(entries), sharey=True), entries, strict=True):
        measured = read_npy(entry.directory / "measurements" / "steps.npy")
        axes.plot(measured, ".", color="0.75", markersize=2, label="measured")
        axes.plot(PEAK * make_steps(), "k--", linewidth=1, label="ground truth")
        axes.plot(entry.load_array(), label="estimate")
        axes.set(title=f"ϑ = {entry.labels['solver.vartheta']}", xlabel="sample")
    axes.legend()
    save_print_figure(stem, figure)


def _save_preview_row(entry: Entry, labels: tuple[str, ...], stem: Path) -> None:
    panels = {label.removeprefix("detail-"): entry.load_panel(label) for label in labels}
    save_print_figure(stem, draw_image_grid({"": panels}, side=3.6))


def _save_cross_section(estimates: dict[str, Entry], stem: Path) -> None:
    figure = create_figure(7, 3.2)
    axes = figure.add_subplot(title=f"Row {CROSS_SECTION_ROW}", xlabel="column")
    axes.plot(PEAK * load_phantom()[CROSS_SECTION_ROW], "k--", linewidth=1, label="ground truth")
    for label, entry in estimates.items():
        axes.plot(entry.load_array()[CROSS_SECTION_ROW], label=label)
    axes.legend()
    save_print_figure(stem, figure)
