"""The conventions of NISAR products: frequency grids, masks, and variables that index the data."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress

import numpy as np

from speckle_runner.io.containers.variables import Variable, to_text
from speckle_runner.io.source import Window

FREQUENCY_GROUP = re.compile(r".*/(swaths|grids)/frequency[A-Z]\b")
VALID_SAMPLES_EXPRESSION = "mask > 0 && mask < 255"
"""`mask` is the subswath number: 0 for partially focused samples, and 255 outside the swath."""


def is_subswath_mask(variable: Variable) -> bool:
    """Return whether `variable` is the `mask` of a GCOV or GSLC grid, even outside its product."""
    description = "".join(map(variable.get_text_attribute, ("long_name", "description")))
    is_nisar = FREQUENCY_GROUP.fullmatch(variable.group) or "subswath" in description.lower()
    return variable.name == "mask" and bool(is_nisar)


def is_on_other_grid(path: str, image: Variable) -> bool:
    """Return whether `path` is within a frequency group that does not contain `image`."""
    group, image_group = FREQUENCY_GROUP.match(path), FREQUENCY_GROUP.match(image.path)
    return bool(group and image_group and group[0] != image_group[0])


def rewrite_variables(
    variables: Collection[Variable], window: Window, is_cropped: bool
) -> Iterator[tuple[Variable, np.ndarray]]:
    """Yield the new values of those of a result's `variables` that describe the others.

    An empty array means that nothing in the variable remains true.
    """
    paths = [variable.path for variable in variables]
    times = next((v for v in variables if v.path.endswith("swaths/zeroDopplerTime")), None)
    for variable in variables:
        name, group = variable.name, re.escape(variable.group)
        if name in ("listOfPolarizations", "listOfCovarianceTerms", "listOfFrequencies"):
            entries = np.ravel(variable.data[...])
            prefix = ".*(swaths|grids)/frequency" if name == "listOfFrequencies" else f"{group}/?"
            patterns = (rf"{prefix}({re.escape(to_text(entry))})+\b" for entry in entries)
            is_present = [any(re.match(pattern, path) for path in paths) for pattern in patterns]
            if variable.shape and FREQUENCY_GROUP.search("\n".join(paths)):
                yield variable, entries[np.array(is_present, bool)]
        elif is_cropped and name == "boundingPolygon":
            yield variable, np.empty(0)
        elif is_cropped and name.startswith("validSamples") and len(variable.shape) == 2:
            columns = variable.data[window.rows].astype(np.int64) - window.columns.start
            yield variable, columns.clip(0, window.shape[1])
        elif is_cropped and times and re.fullmatch("zeroDoppler(Start|End)Time", name):
            index, seconds = -("End" in name), times.read(slice(None))
            shift = round(1e9 * (seconds[window.rows][index] - seconds[index]))
            with suppress(ValueError):  # The text is a placeholder, not a time.
                time = np.datetime64(to_text(np.ravel(variable.data[...])[0]).rstrip("Z"), "ns")
                text = str(time + np.timedelta64(shift, "ns"))
                yield variable, np.full(variable.shape, text.encode())
