"""Tables as CSV, Markdown, LaTeX and plain text, with user-supplied text escaped."""

import re
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from speckle_runner.io.files import write_text
from speckle_runner.report.labels import format_key, format_value
from speckle_runner.report.latex import format_latex

DECIMALS = {"psnr": 2, "ssim": 3, "ratio_mean": 3, "mean_change": 4}
# The number that fits the width of a terminal.
MAX_COLUMNS = 9
# Larger magnitudes are written in scientific notation.
MAX_FIXED_POINT = 1e9


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write `table` at full precision."""

    def escape_formula(cell: object) -> object:
        """Prepend an apostrophe to a string that a spreadsheet would evaluate as a formula."""
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell

    escaped = table.rename(columns=escape_formula)
    for column in escaped.select_dtypes(exclude="number"):
        escaped[column] = escaped[column].map(escape_formula)
    write_text(path, escaped.to_csv(index=False, lineterminator="\n"))


def format_cells(table: pd.DataFrame) -> list[list[str]]:
    """Return the header row and the data rows as strings, with numbers rounded."""

    def format_cell(column: str, value: object) -> str:
        if isinstance(value, float):
            return "" if pd.isna(value) else _format_number(column, value)
        return "" if value is None else re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(value))

    header = [format_cell("", column) for column in table.columns]
    rows = table.itertuples(index=False)
    return [
        header,
        *([format_cell(*pair) for pair in zip(header, row, strict=True)] for row in rows),
    ]


def _format_number(column: str, value: float) -> str:
    """Round a metric to three significant digits or an integer; a swept value keeps six."""
    if column.startswith(("task.", "solver.")):
        return format_value(value)
    if column in DECIMALS:
        return f"{value:z.{DECIMALS[column]}f}"
    if abs(value) < MAX_FIXED_POINT and (value.is_integer() or abs(value) >= 99.95):
        return f"{value:z.0f}"
    return f"{value:#.3g}"


def transpose_if_wide(cells: list[list[str]]) -> list[list[str]]:
    """Transpose a table with few rows and many columns, such as a scene's diagnostics."""
    is_wide = len(cells) <= 5 and len(cells[0]) > MAX_COLUMNS and cells[0][0].lower() == "image"
    return [list(column) for column in zip(*cells, strict=True)] if is_wide else cells


def format_text(table: pd.DataFrame) -> str:
    """Format `table` for a terminal."""
    return _format_table(transpose_if_wide(format_cells(table)), "simple")


def format_markdown(table: pd.DataFrame) -> str:
    """Format `table` as Markdown, escaping markup in its cells."""
    escaped = [
        [re.sub(r"([\\`*_\[\]|~$!])", r"\\\1", cell) for cell in row] for row in format_cells(table)
    ]
    entities = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
    return _format_table([[cell.translate(entities) for cell in row] for row in escaped], "github")


def write_tables(output_directory: Path, stem: str, table: pd.DataFrame) -> None:
    """Write `table` as `STEM.md` and `STEM.tex` in `output_directory`."""
    write_text(output_directory / f"{stem}.md", format_markdown(table) + "\n")
    header, *rows = format_cells(table)
    cells = transpose_if_wide([list(map(format_key, header)), *rows])
    write_text(output_directory / f"{stem}.tex", format_latex(cells) + "\n")


def _format_table(cells: list[list[str]], style: str) -> str:
    return str(tabulate(cells[1:], cells[0], tablefmt=style, disable_numparse=True))
