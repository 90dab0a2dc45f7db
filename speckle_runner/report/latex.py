"""LaTeX tables for the booktabs package, with all user-supplied text escaped."""

import math
import re
import unicodedata
from collections.abc import Sequence

from tabulate import LATEX_ESCAPE_RULES

from speckle_runner.report.labels import format_key, format_key_value, format_value
from speckle_runner.report.summary import Comparison, Configuration, format_score, group_by

# Each pivot column has a PSNR, its standard deviation and an SSIM; three fill the page width.
MAX_PIVOT_COLUMNS = 3
# pdfLaTeX supports these symbols only in math mode.
MATH_COMMANDS = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
} | {"ϑ": "vartheta", "±": "pm"}
ESCAPES = str.maketrans(
    LATEX_ESCAPE_RULES
    | {symbol: rf"\ensuremath{{\{name}}}" for symbol, name in MATH_COMMANDS.items()}
    | {"|": r"\textbar{}", "−": r"\ensuremath{-}"}
    | dict.fromkeys(map(chr, range(32)), " ")
)


def format_latex(cells: Sequence[Sequence[str]]) -> str:
    """Format a header row and data rows as a tabular, with numeric columns right-aligned."""
    header, *rows = cells
    alignment = "".join(
        "r" if all(re.fullmatch(r"[-+\d.e]*", row[index]) for row in rows) else "l"
        for index in range(len(header))
    )
    header_line, *body = (_format_row([_escape_text(cell) for cell in row]) for row in cells)
    return _format_tabular(alignment, [header_line], body)


def format_comparison_latex(comparison: Comparison) -> str:
    """Format a sweep's PSNR and SSIM, with the best of each per task configuration in bold."""
    pivot, configurations = comparison.build_pivot(MAX_PIVOT_COLUMNS), comparison.configurations
    has_ssim = any(not math.isnan(c.compute_mean("ssim")) for c in configurations)
    metrics = [comparison.metric, *["ssim"] * has_ssim]
    task_groups = group_by(configurations, lambda c: c.get_values(comparison.task_keys)).values()
    best_cells = {
        (id(comparison.find_best(group, metric)), metric)
        for group in task_groups
        for metric in metrics
    }

    def format_cell(configuration: Configuration | None, metric: str) -> str:
        if configuration is None:
            return "--"
        if metric != "ssim":
            text = _escape_text(format_score(configuration, metric))
        elif math.isnan(ssim := configuration.compute_mean(metric)):
            return "--"
        else:
            text = f"{ssim:.3f}"
        return rf"\textbf{{{text}}}" if (id(configuration), metric) in best_cells else text

    names = [*pivot.row_keys, *metrics * len(pivot.columns)]
    header = [_format_row([_escape_text(format_key(name)) for name in names])]
    if pivot.column_key:
        titles = [format_key_value(pivot.column_key, value) for value in pivot.columns]
        header = [*_format_spanning_header(titles, len(pivot.row_keys), len(metrics)), *header]

    # A midrule separates the task configurations, unless each has a single row.
    task_key_count = len(set(pivot.row_keys) & set(comparison.task_keys))
    blocks = group_by(pivot.rows, lambda values: values[:task_key_count]).values()
    body: list[str] = []
    for block in blocks:
        body += [r"\midrule"] * (bool(body) and len(blocks) < len(pivot.rows))
        for values in block:
            row = pivot.rows[values]
            labels = [_escape_text(format_value(value)) or "--" for value in values]
            cells = [
                format_cell(row.get(column), metric)
                for column in pivot.columns
                for metric in metrics
            ]
            body.append(_format_row([*labels, *cells]))
    alignment = "l" * len(pivot.row_keys) + "r" * len(metrics) * len(pivot.columns)
    return _format_tabular(alignment, header, body)


def _format_spanning_header(titles: Sequence[str], offset: int, width: int) -> list[str]:
    """Return a row of `titles`, each `width` columns wide after `offset` columns, and its rules."""
    spans = [rf"\multicolumn{{{width}}}{{c}}{{{_escape_text(title)}}}" for title in titles]
    starts = range(offset + 1, offset + 1 + width * len(titles), width)
    rules = " ".join(rf"\cmidrule(lr){{{start}-{start + width - 1}}}" for start in starts)
    return [_format_row([*[""] * offset, *spans]), rules]


def _escape_text(text: str) -> str:
    return text.translate(ESCAPES)


def _format_row(cells: Sequence[str]) -> str:
    # LaTeX would parse a leading [ or * as an option of the previous row's \\.
    return re.sub(r"^\s*(?=[\[*])", "{}", " & ".join(cells)) + r" \\"


def _format_tabular(alignment: str, header: Sequence[str], body: Sequence[str]) -> str:
    lines = [r"\toprule", *header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{alignment}}}", *lines, r"\end{tabular}"])
