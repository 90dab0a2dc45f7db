"""The full result of an API call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

NOISE_COLUMN_PATTERN = "looks|correlation|noise_floor|oversampling|sigma_z"
INDEX_COLUMNS = ["item", "series", "date", "band"]


@dataclass(frozen=True)
class Result[T]:
    """An estimate with its intervals, metrics and iteration history.

    A call returns this with `full=True`, `uncertainty`, `reference` or `save_iterates`. The array
    type `T` is that of the input: a NumPy array, a tensor or an xarray object.

    Attributes
    ----------
    estimate : T
        The value that the call returns without these keywords.
    intervals : T or None
        With `uncertainty=True`, the lower and upper bounds of pixelwise 90 % intervals, in the
        units of `estimate`, along a new first axis. In an xarray object it is named `bound`.
    table : pandas.DataFrame
        The columns of the command's `metrics.csv`, with one row for each `band` or `date`, and for
        each `item` of a batch. Empty for xarray input.
    history : pandas.DataFrame
        The cumulative solver time in seconds, the objective and the PSNR in dB after each
        iteration. Empty for xarray input.
    iterates : mapping of int to T
        The iterates that `save_iterates` requests, by iteration. An iterate is NaN for the items
        of a batch that stopped earlier.
    layers : mapping of str to T
        The additional outputs of a custom solver, by name. A series has the change products `mean`,
        `step_date`, `step_db` and `step_probability`, with a leading axis if it has several bands.
        For xarray input they have its type, without the time dimension.

    Examples
    --------
    >>> import numpy as np
    >>> import speckle_runner as sr
    >>> intensity = np.random.default_rng(0).gamma(4, 1 / 4, (64, 64))
    >>> result = sr.despeckle(intensity, "lee", domain="intensity", looks=4, full=True)
    >>> result.estimate.shape, len(result.table)
    ((64, 64), 1)
    """

    estimate: T
    intervals: T | None
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    history: pd.DataFrame = field(default_factory=pd.DataFrame)
    iterates: Mapping[int, T] = field(default_factory=dict)
    layers: Mapping[str, T] = field(default_factory=dict)

    @property
    def noise(self) -> pd.DataFrame:
        """The columns of `table` that describe the noise, and those that identify a row."""
        return self.table.filter(regex=f"^({'|'.join(INDEX_COLUMNS)})$|{NOISE_COLUMN_PATTERN}")

    @property
    def diagnostics(self) -> pd.DataFrame:
        """The columns of `table` that do not describe the noise."""
        return self.table.drop(columns=self.table.filter(regex=NOISE_COLUMN_PATTERN).columns)


def convert_arrays[T, U](result: Result[T], convert: Callable[[T], U]) -> Result[U]:
    """Return a copy of `result` with `convert` applied to every array."""
    return Result(
        convert(result.estimate),
        None if result.intervals is None else convert(result.intervals),
        result.table,
        result.history,
        {iteration: convert(array) for iteration, array in result.iterates.items()},
        {name: convert(array) for name, array in result.layers.items()},
    )


def stack_batch(arrays: Sequence[np.ndarray], batch_shape: tuple[int, ...]) -> np.ndarray:
    """Stack one array per item, in row-major order, along leading axes of `batch_shape`."""
    return np.stack(arrays).reshape(*batch_shape, *arrays[0].shape)


def stack_results(
    results: Sequence[Result[np.ndarray]], batch_shape: tuple[int, ...]
) -> Result[np.ndarray]:
    """Combine the results of a batch. An iterate or a layer that an item lacks is NaN."""

    def stack_by_key[K](mappings: list[Mapping[K, np.ndarray]]) -> dict[K, np.ndarray]:
        defaults = {
            key: np.full_like(array, np.nan)
            for mapping in mappings
            for key, array in mapping.items()
        }
        return {
            key: stack_batch([mapping.get(key, default) for mapping in mappings], batch_shape)
            for key, default in defaults.items()
        }

    intervals = None
    if bounds := [result.intervals for result in results if result.intervals is not None]:
        intervals = np.moveaxis(stack_batch(bounds, batch_shape), len(batch_shape), 0)
    return Result(
        stack_batch([result.estimate for result in results], batch_shape),
        intervals,
        _concatenate_tables([result.table for result in results]),
        _concatenate_tables([result.history for result in results]),
        stack_by_key([result.iterates for result in results]),
        stack_by_key([result.layers for result in results]),
    )


def _concatenate_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate one table per batch item, with the item's index in the column `item`."""
    table = pd.concat(tables, keys=range(len(tables)), names=["item", None])
    return table.reset_index("item").reset_index(drop=True)
