"""Reproduce Table 1, 2 or 3 of the paper, with the published PSNR and the difference."""

from decimal import Decimal
from statistics import mean

import pandas as pd

from speckle_runner.cli.command import Argv, wrap_command
from speckle_runner.io.files import write_text
from speckle_runner.report.tables import format_markdown
from speckle_runner.studies.common import build_study_parser, load_study_config, publish_table
from speckle_runner.studies.paper import MAIN_SCENARIOS, MATRIX_SCENARIOS, PaperProtocol


@wrap_command
def main(argv: Argv) -> int:
    """Run the sweeps of one table, write it, and return the exit status."""
    parser = build_study_parser(__doc__)
    parser.add_argument("number", type=int, choices=(1, 2, 3))
    columns = list(load_study_config("paper")["solvers"])
    parser.add_argument("--solvers", nargs="+", choices=columns, help="only these columns")
    options = parser.parse_args(argv)
    paper, stem = PaperProtocol(options), f"table{options.number}"
    cells = [
        (scenario, solver) for scenario in MAIN_SCENARIOS for solver in paper.list_solvers(scenario)
    ]
    if options.number == 3:
        cells = [(scenario, "dipm3") for scenario in MATRIX_SCENARIOS]
    sweeps = [paper.build_sweep(*cell) for cell in cells]
    paper.run_sweeps(sweeps)

    table = {1: _tabulate_means, 2: _tabulate_by_image, 3: _tabulate_by_matrix}[options.number](
        paper
    )
    text = publish_table(paper.output_directory, stem, table, paper.is_quick)
    provenance = format_markdown(pd.DataFrame(map(paper.load_provenance, sweeps)))
    write_text(
        paper.output_directory / f"{stem}_runs.md", f"The runs of `make {stem}`:\n\n{provenance}\n"
    )
    print(f"\nPSNR in dB\n{text}\n\nwritten to {paper.output_directory / stem}.csv, .md and .tex")
    return 0


def _tabulate_means(paper: PaperProtocol) -> pd.DataFrame:
    all_images = slice(len(paper.images))
    return pd.DataFrame(
        {"Task": paper.get_scenario_label(scenario)} | _score_solvers(paper, scenario, all_images)
        for scenario in MAIN_SCENARIOS
    )


def _tabulate_by_image(paper: PaperProtocol) -> pd.DataFrame:
    return pd.DataFrame(
        {"Task": paper.get_scenario_label(scenario), "Image": image}
        | _score_solvers(paper, scenario, slice(index, index + 1))
        for scenario in MAIN_SCENARIOS
        for index, image in enumerate(paper.images)
    )


def _tabulate_by_matrix(paper: PaperProtocol) -> pd.DataFrame:
    rows: list[dict[str, object]] = [{"Image": image} for image in paper.images]
    for index, row in enumerate(rows):
        for scenario in MATRIX_SCENARIOS:
            label = paper.get_scenario_label(scenario)
            row |= _compare_with_published(paper, scenario, "dipm3", slice(index, index + 1), label)
    return pd.DataFrame(rows)


def _score_solvers(paper: PaperProtocol, scenario: str, images: slice) -> dict[str, Decimal]:
    cells: dict[str, Decimal] = {}
    for solver in paper.list_solvers(scenario):
        label = paper.get_solver_label(solver)
        cells |= _compare_with_published(paper, scenario, solver, images, label)
    return cells


def _compare_with_published(
    paper: PaperProtocol, scenario: str, solver: str, images: slice, label: str
) -> dict[str, Decimal]:
    measured_psnr = Decimal(
        f"{mean(paper.load_psnrs(paper.build_sweep(scenario, solver))[images]):.2f}"
    )
    # A quick run is not comparable with the published values.
    if paper.is_quick or solver not in paper.config["published"][scenario]:
        return {label: measured_psnr}
    published = paper.config["published"][scenario][solver]
    average = mean(published[images])
    if published[images] == published:
        average = paper.config["published_means"].get(scenario, {}).get(solver, average)
    published_psnr = Decimal(f"{average:.2f}")
    return {
        label: measured_psnr,
        f"{label} paper": published_psnr,
        f"{label} diff.": measured_psnr - published_psnr,
    }
