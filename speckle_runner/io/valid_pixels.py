"""SNAP's valid-pixel expressions: arithmetic, comparisons and logic on bands and numbers."""

import ast
import logging
import re
from collections.abc import Callable, Collection
from functools import reduce
from typing import Any

import numpy as np

from speckle_runner.io.source import Encoding

logger = logging.getLogger(__name__)

PYTHON_OPERATORS = {
    "&&": " and ",
    "||": " or ",
    "!": " not ",
    "AND": "and",
    "OR": "or",
    "NOT": "not",
}
FUNCTIONS: dict[object, Callable[..., Any]] = {
    **{ast.And: np.logical_and, ast.Or: np.logical_or, ast.Not: np.logical_not},
    **{ast.Eq: np.equal, ast.NotEq: np.not_equal, ast.Lt: np.less, ast.LtE: np.less_equal},
    **{ast.Gt: np.greater, ast.GtE: np.greater_equal, ast.USub: np.negative},
    **{ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide},
    **{"nan": np.isnan, "inf": np.isinf, "abs": np.abs},
}


def evaluate_expression(expression: str, read_band: Callable[[str], tuple[Any, Encoding]]) -> Any:
    """Evaluate `expression` elementwise, on NumPy or xarray arrays.

    `read_band` returns the raw values of a named band, and their encoding. As in SNAP, an operand
    is scaled unless it has the suffix `.raw`, and its fill values are not masked.
    """

    def evaluate(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name) | ast.Attribute(ast.Name(name), "raw"):
                raw_values, encoding = read_band(name)
                encoding = encoding if isinstance(node, ast.Name) else Encoding()
                values = raw_values * float(encoding.scale) + encoding.offset
                return 10**values if encoding.is_log10 else values
            case ast.Call(ast.Name(name), [operand]):
                return FUNCTIONS[name](evaluate(operand))
            case ast.UnaryOp(operator, operand):
                return FUNCTIONS[type(operator)](evaluate(operand))
            case ast.BoolOp(operator, operands):
                return reduce(FUNCTIONS[type(operator)], map(evaluate, operands))
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return FUNCTIONS[type(operator)](evaluate(left), evaluate(right))
        raise SyntaxError(ast.unparse(node))

    source = re.sub(
        r"&&|\|\||!(?!=)|\b(AND|OR|NOT)\b", lambda m: PYTHON_OPERATORS[m[0]], expression
    )
    with np.errstate(all="ignore"):
        return evaluate(ast.parse(" ".join(source.split()), mode="eval").body)


def is_supported_expression(expression: str, band_names: Collection[str]) -> bool:
    """Return whether `expression` is a supported function of `band_names`. Log one that is not."""
    if expression.strip().lower() in ("", "true"):
        return False
    operands = dict.fromkeys(band_names, (np.ones(1), Encoding()))
    try:
        if np.ndim(evaluate_expression(expression, operands.__getitem__)):
            return True
    except (SyntaxError, KeyError, TypeError, RecursionError):
        pass
    logger.warning("the valid-pixel expression %r is not supported, and is ignored", expression)
    return False
