"""The scene of a time series, from a simulation, from files or from sources."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from speckle_runner.errors import InputError
from speckle_runner.io.arrays.files import read_npy
from speckle_runner.io.arrays.source import MAX_BANDS, ArraySource
from speckle_runner.io.files import prefix_errors
from speckle_runner.io.input_group import InputGroup
from speckle_runner.io.open import open_raster
from speckle_runner.io.source import BandInfo, Source
from speckle_runner.preprocessing.radiometry.domains import from_intensity
from speckle_runner.runtime.memory import raise_open_file_limit
from speckle_runner.settings.series import Series
from speckle_runner.tasks import sar
from speckle_runner.tasks.scene import Scene, Simulation
from speckle_runner.tasks.series.analysis import analyze_files
from speckle_runner.tasks.series.assembly import assemble_scene, format_names
from speckle_runner.tasks.series.simulation import simulate_changes

# The input, the result and the intervals, plus one for a sidecar file.
OPEN_FILES_PER_ACQUISITION = 4


def simulate(
    settings: Series, image: np.ndarray, rng: np.random.Generator, seed: int
) -> Simulation:
    """Simulate a speckled series with the base amplitude `image`; see `simulate_changes`."""
    looks, domain = settings.L or settings.simulated_looks, settings.domain or "amplitude"
    ground_truth = simulate_changes(image, settings.dates, rng)
    f = np.array([x**2 * sar.draw_speckle(settings, x.shape, rng) for x in ground_truth])
    measurements = from_intensity(f, domain) / settings.scale
    bands = settings.bands or list(range(1, settings.dates + 1))
    effective_settings = replace(
        settings, L=looks, domain=domain, bands=bands, check_registration=False
    )
    source = ArraySource(lambda: measurements, band_axis=0)
    return Simulation(
        lambda: measurements,
        partial(build_scene, {"": source}, effective_settings),
        lambda: ground_truth[[number - 1 for number in bands]],
    )


@contextmanager
def load(settings: Series, group: InputGroup) -> Iterator[Scene]:
    """Open the files of `group` as one scene. They stay open until the context exits."""
    raise_open_file_limit(OPEN_FILES_PER_ACQUISITION * len(group.files))
    with ExitStack() as stack:
        sources = {}
        for name, path in group.files.items():
            band_axis = settings.band_axis
            with prefix_errors(path):
                if len(group.files) == 1 and path.suffix.lower() == ".npy":
                    band_axis = resolve_time_axis(settings, read_npy(path).shape)
                sources[name] = stack.enter_context(
                    open_raster(path, settings.variables or (), band_axis)
                )
        scene = build_scene(sources, settings)
        if group.skipped_files:
            diagnostics = {**scene.diagnostics, "left_out": format_names(group.skipped_files)}
            scene = replace(scene, diagnostics=diagnostics)
        yield scene


def resolve_time_axis(settings: Series, shape: tuple[int, ...]) -> int | None:
    """Return the `band_axis` of an array that contains all acquisitions; by default, the first."""
    if settings.band_axis is not None or len(shape) != 3:
        return settings.band_axis
    # Such a shape is either many narrow images, or a few images with the time axis last.
    if shape[2] <= MAX_BANDS < min(shape[:2]):
        raise InputError(
            f"the time axis of an array of shape {shape} may be first or last: set "
            "task.band_axis=0 or task.band_axis=2"
        )
    return 0


def build_scene(sources: Mapping[str, Source], settings: Series) -> Scene:
    """Build a scene from one source with all acquisitions, or from one source per acquisition."""
    source, *other_sources = sources.values()
    if not (other_sources or settings.bands or settings.variables) and _is_plain_stack(source):
        settings = replace(settings, bands=list(range(1, source.band_count + 1)))
    files, window, grid_shape = analyze_files(sources, settings)
    scene = assemble_scene(files, window.shape, settings.check_registration, len(sources) > 1)
    return replace(
        scene, crop_reference=lambda image: image[window] if image.shape == grid_shape else image
    )


def _is_plain_stack(source: Source) -> bool:
    """Return whether `source` is a 3-D array without metadata, whose planes are acquisitions."""
    return (
        isinstance(source, ArraySource)
        and len(source.layout.shape) == 3
        and source.get_band_info(0) == BandInfo()
    )
