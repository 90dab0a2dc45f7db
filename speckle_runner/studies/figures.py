"""Reproduce the paper's figures of images. Their runs are shared with the tables."""

from collections.abc import Callable, Iterator
from statistics import mean
from typing import TYPE_CHECKING, NamedTuple

from speckle_runner.cli.command import Argv, wrap_command
from speckle_runner.report.charts import (
    Panel,
    create_figure,
    draw_image_grid,
    draw_panels,
    save_print_figure,
)
from speckle_runner.studies.common import build_study_parser
from speckle_runner.studies.curves import DEFAULT_LOOKS
from speckle_runner.studies.paper import MAIN_SCENARIOS, MATRIX_SCENARIOS, PaperProtocol, Sweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The side length of an image in Figure 2, in inches.
PANEL_SIDE = 1.5
OVERVIEW_SCENARIOS = ("ormm50", "brmm")


class FigurePlan(NamedTuple):
    """The sweeps that a figure needs, and the function that draws it from their results."""

    name: str
    sweeps: list[Sweep]
    draw_figure: Callable[[], "Figure"]


@wrap_command
def main(argv: Argv) -> int:
    """Run the sweeps, save the figures, and return the exit status."""
    paper = PaperProtocol(build_study_parser(__doc__).parse_args(argv))
    plans = [_plan_overview_figure(paper), *_plan_image_grids(paper)]
    paper.run_sweeps([sweep for plan in plans for sweep in plan.sweeps])
    for plan in plans:
        figure = plan.draw_figure()
        if paper.is_quick:
            figure.suptitle("Quick run: not the paper's protocol")
        save_print_figure(paper.output_directory / plan.name, figure)
        print(f"{paper.output_directory / plan.name}.pdf and .png")
    return 0


def _load_panels(paper: PaperProtocol, sweep: Sweep, preview: str) -> dict[str, Panel]:
    return {name: entry.load_panel(preview) for name, entry in paper.load_entries(sweep).items()}


def _plan_overview_figure(paper: PaperProtocol) -> FigurePlan:
    by_solver = {
        s: {name: paper.build_sweep(s, name) for name in paper.list_solvers(s)}
        for s in OVERVIEW_SCENARIOS
    }

    def draw_figure() -> "Figure":
        montage_width = PANEL_SIDE * len(paper.images) + 0.4
        figure = create_figure(montage_width + 5, 4 * (PANEL_SIDE + 0.3))
        halves = figure.add_gridspec(1, 2, width_ratios=(montage_width, 5))
        montage, charts = (figure.add_subfigure(halves[index]) for index in range(2))
        rows = {
            f"{paper.get_scenario_label(scenario)}\n{name}": _load_panels(
                paper, sweeps["dipm3"], preview
            )
            for scenario, sweeps in by_solver.items()
            for name, preview in {"start": "input", "DIP-M³": "estimate"}.items()
        }
        draw_panels(montage, rows)
        for axes, (scenario, sweeps) in zip(charts.subplots(2), by_solver.items(), strict=True):
            labels = [paper.get_solver_label(name) for name in sweeps]
            means = [mean(paper.load_psnrs(sweep)) for sweep in sweeps.values()]
            axes.bar_label(axes.barh(labels, means), fmt="%.2f", label_type="center", color="w")
            axes.set(title=f"{paper.get_scenario_label(scenario)}: mean", xlabel="PSNR (dB)")
        return figure

    sweeps = [sweep for by_name in by_solver.values() for sweep in by_name.values()]
    return FigurePlan("figure02_overview", sweeps, draw_figure)


def _plan_image_grids(paper: PaperProtocol) -> Iterator[FigurePlan]:
    def plan_grid(name: str, rows: dict[str, tuple[Sweep, str]]) -> FigurePlan:
        """Plan an image grid. Each row is a sweep and the label of the preview to show."""
        rows = {"Ground truth": (next(iter(rows.values()))[0], "truth"), **rows}

        def draw_figure() -> "Figure":
            return draw_image_grid(
                {row: _load_panels(paper, *source) for row, source in rows.items()}
            )

        return FigurePlan(name, [sweep for sweep, _ in rows.values()], draw_figure)

    for number, scenario in enumerate(MAIN_SCENARIOS, 5):
        results = {
            paper.get_solver_label(name): (paper.build_sweep(scenario, name), "estimate")
            for name in paper.list_solvers(scenario)
        }
        start = (paper.build_sweep(scenario, "dipm3"), "input")
        yield plan_grid(f"figure{number:02}_{scenario}", {"Start": start, **results})
    # The tables' looks take no override, so that their runs are shared.
    by_looks = {
        looks: paper.build_sweep("ormm50", "dipm3", *[f"task.L={looks}"] * (looks != DEFAULT_LOOKS))
        for looks in paper.variant["looks"]
    }
    yield plan_grid(
        "figure08_looks", {f"L = {looks}": (s, "estimate") for looks, s in by_looks.items()}
    )
    for number, scenario in enumerate(OVERVIEW_SCENARIOS, 10):
        sweep = paper.build_sweep(scenario, "dipm3")
        iterates = {f"t = {t}": (sweep, f"t{t}") for t in paper.variant["iterates"]}
        yield plan_grid(f"figure{number}_iterates_{scenario}", iterates)
    matrices = {
        paper.get_scenario_label(s): (paper.build_sweep(s, "dipm3"), "estimate")
        for s in MATRIX_SCENARIOS
    }
    yield plan_grid("figure12_matrices", matrices)
