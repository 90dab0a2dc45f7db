"""Formulas by which a band is computed from two others, such as VV/VH."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Formula = Callable[[np.ndarray, np.ndarray], np.ndarray]

DIFFERENCE_FORMULA = "{} - {}"
FORMULAS: dict[str, Formula] = {
    "{} / {}": np.divide,
    DIFFERENCE_FORMULA: np.subtract,
    "sqrt({} / {})": lambda a, b: np.sqrt(a / b),
    "({} / {})^2": lambda a, b: (a / b) ** 2,
    "10 log10({} / {})": lambda a, b: 10 * np.log10(a / b),
    "20 log10({} / {})": lambda a, b: 20 * np.log10(a / b),
    "10^(({} - {}) / 10)": lambda a, b: 10 ** ((a - b) / 10),
    "({0} - {1}) / ({0} + {1})": lambda a, b: (a - b) / (a + b),
    "4 {1} / ({0} + {1})": lambda a, b: 4 * b / (a + b),
}
"""The last two are the radar forest degradation index and the dual-polarised vegetation index."""


class BandRatio(NamedTuple):
    """A formula applied to the bands with indices `first` and `second`."""

    formula: str
    """A key of `FORMULAS`."""
    first: int
    second: int
    factor: float = 1.0
    """The power of ten by which a ratio is multiplied for storage as integers."""

    def __str__(self) -> str:
        text = self.formula.format(f"band {self.first + 1}", f"band {self.second + 1}")
        return text if self.factor == 1 else f"{self.factor:g} x ({text})"

    def compute_values(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Evaluate the formula, with NaN where an operand is nodata or the result is undefined."""
        with np.errstate(all="ignore"):
            values = self.factor * FORMULAS[self.formula](first, second)
        return np.where(np.isfinite(values), values, np.nan)

    def compute_misfit(
        self, values: np.ndarray, first: np.ndarray, second: np.ndarray, quantization_step: float
    ) -> float:
        """Return the upper quartile of the formula's error, relative to the variation of `values`.

        Errors up to `quantization_step` are ignored. The misfit is infinite if the formula is
        defined on at most half of the valid pixels.
        """
        errors = np.maximum(0, abs(self.compute_values(first, second) - values) - quantization_step)
        valid_mask = ~np.isnan(errors)
        if 2 * np.count_nonzero(valid_mask) <= np.count_nonzero(~np.isnan(values)):
            return np.inf
        deviation = np.mean(abs(values[valid_mask] - np.median(values[valid_mask])))
        return float(np.quantile(errors[valid_mask], 0.75) / deviation) if deviation else np.inf
