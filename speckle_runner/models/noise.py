"""The speckle model that all solvers and priors share."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

ScalarOrMap = Tensor | float
"""One value for a whole image, or a tensor that broadcasts to the image."""
MAX_LOOKS = 1e6
"""The number of looks assigned to speckle-free data."""


def threshold_correlation(correlation: float) -> float:
    """Limit an estimated correlation to 0 or the range (0.07, 0.95].

    Estimates up to 0.07 are within the sampling error for white speckle, and 1 is singular.
    """
    return min(correlation, 0.95) if correlation > 0.07 else 0.0


class Noise(NamedTuple):
    """The distribution of the speckle, and the additive noise floor.

    The measured intensity at a pixel of true intensity u is::

        f = (u + floor) · η,    η ~ Gamma(looks, rate=looks)

    so that η has mean 1 and variance 1 / looks. Each parameter is a float, or a map: a tensor that
    broadcasts to the shape of the image.

    Parameters
    ----------
    looks : float or Tensor
        The equivalent number of looks, which is positive and need not be an integer.
    correlation : (float or Tensor, float or Tensor)
        The correlation coefficient of η between a pixel and its neighbour in the next row, and in
        the next column. The default is white speckle.
    floor : float or Tensor
        The mean power of the additive noise, in the unit of u. It is speckled with the scene.
    """

    looks: ScalarOrMap
    correlation: tuple[ScalarOrMap, ScalarOrMap] = (0.0, 0.0)
    floor: ScalarOrMap = 0.0

    def map(self, function: Callable[[Tensor], Tensor]) -> "Noise":
        """Apply `function`, such as a crop or a device transfer, to each map but not to floats."""

        def apply_to_map(value: ScalarOrMap) -> ScalarOrMap:
            return function(value) if isinstance(value, Tensor) else value

        return self._convert_parameters(apply_to_map)

    def to_scalars(self) -> "Noise":
        """Replace each map with its median, ignoring NaN."""

        def compute_median(value: ScalarOrMap) -> float:
            return float(value.nanmedian()) if isinstance(value, Tensor) else value

        return self._convert_parameters(compute_median)

    def _convert_parameters(self, convert: Callable[[ScalarOrMap], ScalarOrMap]) -> "Noise":
        looks, (row_correlation, column_correlation), floor = self
        return Noise(
            convert(looks), (convert(row_correlation), convert(column_correlation)), convert(floor)
        )

    def compute_independent_looks(self) -> float:
        """Compute the number of looks that each pixel contributes to the mean of a large region.

        This assumes a Gaussian autocorrelation, ρ(lag) = ρ(1)^(lag²), along each axis.
        """
        looks, correlations, _ = self.to_scalars()
        for correlation in correlations:
            looks /= 1 + 2 * sum(correlation ** (lag**2) for lag in (1, 2, 3))
        return float(looks)

    def compute_redundancy(self) -> float:
        """Compute the factor by which the correlation increases the variance of a wide mean."""
        return 1 / self._replace(looks=1.0).compute_independent_looks()

    def get_diagnostics(self) -> dict[str, float]:
        """Return the median looks and correlations, keyed by their columns in `metrics.csv`."""
        looks, (row_correlation, column_correlation), _ = self.to_scalars()
        return {
            "looks": float(looks),
            "correlation_rows": float(row_correlation),
            "correlation_columns": float(column_correlation),
        }
