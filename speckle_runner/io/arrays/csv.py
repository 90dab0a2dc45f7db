"""Reading one column of a CSV file with pandas. Ambiguous files are rejected.

The tables in this module contain strings, and are indexed by line number in the file.
"""

from __future__ import annotations

import logging
import re
import unicodedata
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from speckle_runner.errors import FileFormatError, ParameterError
from speckle_runner.io.files import quote_override_value, wrap_read_errors

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

SEPARATORS = {"semicolon": ";", "tab": "\t", "bar": "|", "comma": ",", "space": " "}
DECIMAL_MARKS = {"point": ".", "comma": ","}
MISSING_VALUES = ("", "nan", "na", "n/a", "#n/a", "null")
SKIPPED_LINE = re.compile(r"#(?!N/A|[A-Z/0]+[!?])|sep=.$| +$")
"""A comment, Excel's `sep=` line or only spaces. Spreadsheet errors such as #DIV/0! are cells."""
NUMBER_TEMPLATE = (
    r"[-+]?(?:(?:(?:\d+|[1-9]\d{0,2}(?:[T' ]\d{3})+)(?:[D]\d*)?|[D]\d+)(?:[eE][-+]?\d+)?|inf)"
)
NUMBER_PATTERNS = {
    decimal_mark: NUMBER_TEMPLATE.replace("D", decimal_mark).replace("T", thousands_separator)
    for decimal_mark, thousands_separator in (".,", ",.")
}
"""The pattern of a number for each decimal mark."""
AMBIGUOUS_NUMBER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
NUMBER_OR_TIME = r"[-+]?(?:\.?\d[-+\d.,':/eETZ ]*(?:[AP]M)?|inf)"
SUMMARY_LABEL = (
    r"(?i)(?:grand |sub)?(?:total[se]?|sum(?:me|a)?|somme|gesamt\w*|mean|average|avg)\W*"
)
MIN_SAMPLES_FOR_ROW_CHECKS = 8
"""In a shorter column, a sample may resemble a sum or a header by chance."""


def read_signal(
    path: Path,
    column: int | str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
) -> np.ndarray:
    """Read one numeric column of a CSV file.

    Parameters
    ----------
    path : pathlib.Path
        A UTF-8 file, with or without a header.
    column : int or str, optional
        A name in the header, or a one-based column number. By default, the only numeric column.
    separator : str, optional
        A key of `SEPARATORS`. By default it is detected.
    decimal : str, optional
        A key of `DECIMAL_MARKS`. By default it is detected.

    Returns
    -------
    numpy.ndarray
        The float64 samples, of shape (n,), with NaN for empty cells.
    """
    with wrap_read_errors(path, "CSV"):
        text = unicodedata.normalize("NFKC", path.read_bytes().decode("utf-8-sig"))
        all_lines = enumerate(re.split(r"\r*\n|\r", text.replace("−", "-").rstrip()), 1)
        lines = {n: line.strip(" ") for n, line in all_lines if not SKIPPED_LINE.match(line)}
        separator = separator or _detect_separator(list(filter(None, lines.values())), column)
        delimiter = SEPARATORS[separator]
        header, body, index = _split_header(_parse_table(lines, delimiter), column)
        logger.debug("%s: reading column %d with delimiter %r", path.name, index + 1, delimiter)
        values = _parse_numbers(body[index], DECIMAL_MARKS.get(decimal or ""), delimiter)
        if len(header) and (column is None or column == index + 1):
            _check_column_name(header, body, index, values)
        _check_sample_rows(body, index, values)
        return values


def _detect_separator(lines: list[str], column: int | str | None) -> str:
    """Return the first separator that most of the last lines contain. `1,5` may be one number."""
    for name in ("semicolon", "tab", "bar"):
        if 2 * sum(SEPARATORS[name] in line for line in lines[-5:]) > len(lines[-5:]):
            return name
    body = [line for line in lines if re.match(r"[-+]?\d", line)]
    if not body or not all(re.fullmatch(r"[-+\d.' ]+(,\d[-+\d.eE]*)?", line) for line in body):
        return "comma"
    # The lines contain no bar, so "bar" parses them as a single column.
    header = [line for line in lines[: lines.index(body[0])] if line.lower() not in MISSING_VALUES]
    if header:
        return "comma" if "," in header[-1] else "bar"
    if not all("," in line for line in body):
        return "bar"
    if column is None and not any("." in line for line in body):
        raise FileFormatError(
            f"'{body[0]}' may be one number with a decimal comma, or two numbers: set "
            "task.separator=semicolon task.decimal=comma for one, or task.column for two"
        )
    return "comma"


def _parse_table(lines: dict[int, str], delimiter: str) -> pd.DataFrame:
    """Parse from the first non-empty line. Cells beyond the end of their line are NaN."""
    import pandas as pd  # The settings import this module, and must import quickly.

    if not any(lines.values()):
        raise FileFormatError("contains no numbers")
    first_number = next(number for number, line in lines.items() if line)
    table = pd.read_csv(
        StringIO("".join(f"{line}\n" for number, line in lines.items() if number >= first_number)),
        sep=delimiter,
        names=range(1 + max(line.count(delimiter) for line in lines.values())),
        engine="python",
        dtype=object,
        keep_default_na=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    table.index = pd.Index(list(lines)[-len(table) :])
    return table.map(str.strip, na_action="ignore").dropna(axis=1, how="all")


def _split_header(
    table: pd.DataFrame, column: int | str | None
) -> tuple[pd.DataFrame, pd.DataFrame, int]:
    """Return the leading text rows, the body, and the zero-based index of the signal's column.

    The body may start with a missing value.
    """
    cells = table.fillna("")
    is_data = cells.apply(lambda texts: texts.str.fullmatch(NUMBER_OR_TIME)).any(axis=1)
    if len(cells.columns) > 1:  # pandas numbers unnamed columns, after an empty cell for the index.
        is_data.iloc[0] &= cells.iloc[0].tolist() != ["", *map(str, cells.columns[:-1])]
    index = column - 1 if isinstance(column, int) and column - 1 in cells.columns else None
    if column is not None and index is None:
        matches = np.argwhere(cells.map(str.casefold) == str(column).casefold())
        if len(matches):
            is_data.iloc[: matches[0, 0] + 1], index = False, int(matches[0, 1])
    if not is_data.any():
        raise FileFormatError("contains no numbers; task.separator sets the column delimiter")
    is_missing = cells.map(str.lower).isin(MISSING_VALUES).all(axis=1)
    is_header = ~(is_missing | is_data.cummax())[::-1].cummin()[::-1]
    header, body = table[is_header], table[~is_header].dropna(axis=1, how="all")
    is_nonempty = (cells[~is_header] != "").any(axis=1)
    # An empty line is a missing value only in a single-column file.
    body = body[is_nonempty] if len(body.columns) > 1 else body[is_nonempty[::-1].cummax()[::-1]]
    return header, body, _select_column(header, body, column, index)


def _select_column(
    header: pd.DataFrame, body: pd.DataFrame, column: int | str | None, index: int | None
) -> int:
    """Validate the `index` of the requested `column`, or select the only numeric column."""
    # An unquoted 1,234 makes its row longer than the header, and shifts the following cells.
    width = len(header.dropna(axis=1, how="all").columns)
    if width > 1 and (is_long := (body.fillna("").iloc[:, width:] != "").any(axis=1)).any():
        raise FileFormatError(
            f"line {is_long.idxmax()} has more cells than the header; quote cells that have commas"
        )
    full_rows = header[body.columns].dropna()
    names = ", ".join(full_rows.iloc[0]) if len(full_rows) else f"1 to {len(body.columns)}"
    if column is None:
        any_number = "|".join(NUMBER_PATTERNS.values())
        numeric = [label for label in body if body[label].str.fullmatch(any_number).any()]
        if len(numeric) > 1:
            raise FileFormatError(f"has {len(numeric)} numeric columns ({names}); set task.column")
        return int(numeric[0]) if numeric else 0
    if index is None or index not in body:
        hint = "; task.separator sets the column delimiter" * (len(body.columns) == 1)
        raise ParameterError("task.column", column, f"the columns are {names}{hint}")
    return index


def _parse_numbers(column: pd.Series, decimal_mark: str | None, delimiter: str) -> np.ndarray:
    cells = column[~column.fillna("").str.lower().isin(MISSING_VALUES)]
    if cells.empty:
        raise FileFormatError("the column contains no numbers")
    is_valid = {mark: cells.str.fullmatch(pattern) for mark, pattern in NUMBER_PATTERNS.items()}
    decimal_mark = decimal_mark or _detect_decimal_mark(cells, is_valid, delimiter)
    if not is_valid[decimal_mark].all():
        line = is_valid[decimal_mark].idxmin()
        has_other_mark = is_valid["."][line] or is_valid[","][line]
        detail = f" with '{decimal_mark}' as the decimal mark" if has_other_mark else ""
        raise FileFormatError(f"line {line}: '{cells[line]}' is not a number{detail}")
    normalized = cells.str.translate(str.maketrans(dict.fromkeys(".,' ") | {decimal_mark: "."}))
    values: np.ndarray = normalized.astype(float).reindex(column.index).to_numpy(copy=True)
    return values


def _detect_decimal_mark(cells: pd.Series, is_valid: dict[str, pd.Series], delimiter: str) -> str:
    """Return the decimal mark of the first unambiguous cell, such as 0,5 or 1,234.5.

    `is_valid` maps each decimal mark to the mask of `cells` that are numbers with that mark.
    """
    if (is_unambiguous := is_valid["."] != is_valid[","]).any():
        return "." if is_valid["."][is_unambiguous.idxmax()] else ","
    ambiguous = cells[cells.str.fullmatch(AMBIGUOUS_NUMBER)]
    if ambiguous.empty:
        return "."
    # Three decimals in every cell are common, with the mark that is usual for the delimiter.
    if len(ambiguous) == len(cells) and (cells.iloc[0][-4] == "." or delimiter == ";"):
        return str(cells.iloc[0][-4])
    raise FileFormatError(
        f"line {ambiguous.index[0]}: '{ambiguous.iloc[0]}' may have a thousands separator or a "
        "decimal mark; set task.decimal=point or task.decimal=comma to the file's decimal mark"
    )


def _check_column_name(
    header: pd.DataFrame, body: pd.DataFrame, index: int, values: np.ndarray
) -> None:
    """Reject a column name that may be a malformed first sample, which would shift the signal."""
    is_multicolumn = len(body.columns) > 1
    if is_multicolumn and (len(header[body.columns].dropna()) > 1 or header.iloc[-1, 0] == ""):
        return  # A row of units, or a header that pandas wrote.
    texts = header[index].fillna("")
    name = re.sub(r"\(.*\)|\[.*\]", "", texts.iloc[-1]).strip()  # Remove the unit.
    if " " in name and not body[index].fillna("").iloc[0]:
        raise FileFormatError(
            f"line {body.index[0]} is empty, and may be a missing value or a blank line below a "
            "title: delete it, or write NaN there"
        )
    follows_text = not is_multicolumn and texts.get(header.index[-1] - 1)
    if name and (follows_text or _is_malformed_number(name, values)):
        raise FileFormatError(
            f"line {header.index[-1]}: '{texts.iloc[-1]}' is not a number; if it is the column "
            f"name, set task.column={quote_override_value(texts.iloc[-1])}"
        )


def _is_malformed_number(name: str, values: np.ndarray) -> bool:
    """Return True for `~3`, `1.5x`, `O.5`, `#REF!` or `about 980`; False for `ch1` or `Band 2`."""
    if not re.search(r"[^\W\d]", name) or re.search(r"^#|^\W*\d|\w[.,]\d|\b\d{3,}\b", name):
        return True
    number, finite = re.search(r"\b\d+\b", name), values[np.isfinite(values)]
    are_integers = len(finite) > 0 and (finite == finite.round()).all()
    return bool(number and are_integers and finite.min() <= int(number[0]) <= finite.max())


def _check_sample_rows(body: pd.DataFrame, index: int, values: np.ndarray) -> None:
    """Reject a row that has a summary label, lacks the others' timestamp, or is their sum."""
    cells = body.fillna("")
    lacks_timestamp = ~cells[0].str.fullmatch(NUMBER_OR_TIME) & (index > 0)
    has_label = cells.apply(lambda texts: texts.str.fullmatch(SUMMARY_LABEL)).any(axis=1)
    is_rejected = lacks_timestamp & body[index].isna()
    # A property of most rows does not identify an exceptional row.
    if has_label.mean() <= 0.5:
        is_rejected |= has_label
    if lacks_timestamp.mean() < 0.5:
        is_rejected |= lacks_timestamp & body.index.isin(body.index[[0, -1]])
    # Without an index column, pandas writes the header 0, or 0,1 and so on.
    has_default_header = cells.iloc[0].tolist() == list(map(str, cells.columns))
    if has_default_header and len(cells) > MIN_SAMPLES_FOR_ROW_CHECKS:
        is_rejected.iloc[0] |= cells[index].iloc[1:].str.contains("[.,]").all()
    if np.count_nonzero(np.nan_to_num(values[:-1])) >= MIN_SAMPLES_FOR_ROW_CHECKS:
        is_rejected.iloc[-1] |= np.isclose(values[-1], np.nansum(values[:-1]), rtol=1e-4, atol=0)
    if is_rejected.any():
        line = is_rejected.idxmax()
        raise FileFormatError(
            f"line {line}: '{' '.join(cells.loc[line]).strip()}' appears to be a total, a note or "
            "a header, not a sample; delete the row, or set task.column to the header's name"
        )
