"""The `sar` task: f = u ⊙ η, where the ground-truth image is the amplitude √u."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from speckle_runner.errors import ParameterError
from speckle_runner.io.arrays.files import read_npy
from speckle_runner.io.arrays.source import ArraySource
from speckle_runner.io.open import open_raster
from speckle_runner.io.sentinel1.product import Product, is_product
from speckle_runner.io.source import BandSelection, Source, Window
from speckle_runner.io.subdatasets import SubdatasetName, parse_subdataset_name
from speckle_runner.models.problem import Diagnostics
from speckle_runner.preprocessing.band_analysis import BandAnalysis, BandProperties, analyze_bands
from speckle_runner.preprocessing.band_reader import BandReader
from speckle_runner.preprocessing.classification.band_ratios import BandRatio
from speckle_runner.preprocessing.classification.roles import format_band_label
from speckle_runner.preprocessing.radiometry.domains import from_intensity
from speckle_runner.settings.tasks import Sar
from speckle_runner.tasks.case import Case
from speckle_runner.tasks.output_format import add_footprint, apply_output_format
from speckle_runner.tasks.scene import BandGroup, DerivedBand, Scene, Simulation
from speckle_runner.tasks.volume import link_slices, resolve_slice_axis, unify_oversampling

# The constant term of the Hamming window that Sentinel-1's processor applies.
HAMMING_COEFFICIENT = 0.75


def simulate(settings: Sar, image: np.ndarray, rng: np.random.Generator, seed: int) -> Simulation:
    """Speckle the amplitude `image`. The measurements are read like a file with known looks."""
    looks, domain = settings.L or settings.simulated_looks, settings.domain or "amplitude"
    speckle = draw_speckle(settings, image.shape, rng)
    measurements = from_intensity(image**2 * speckle, domain) / settings.scale
    effective_settings = replace(settings, L=looks, domain=domain, bands=settings.bands or [1])
    source = ArraySource(lambda: measurements)
    return Simulation(lambda: measurements, partial(build_scene, source, effective_settings))


def draw_speckle(settings: Sar, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw unit-mean speckle η, which is spatially correlated if `task.bandwidth` is set."""
    looks = settings.L or settings.simulated_looks
    if settings.bandwidth is None:
        return rng.gamma(looks, 1 / looks, shape)
    return _draw_correlated_speckle(shape, int(looks), settings.bandwidth, rng)


@contextmanager
def load(settings: Sar, path: Path) -> Iterator[Scene]:
    """Open a raster or a Sentinel-1 product as a scene. It stays open until the context exits."""
    file, swath, _ = SubdatasetName(path) if path.exists() else parse_subdataset_name(str(path))
    if file.exists() and is_product(file):
        from speckle_runner.tasks.sentinel1 import load_product

        with load_product(settings, Product(file), swath, build_analyzed_scene) as scene:
            yield scene
        return
    for key in {*settings.product_keys} & {*settings.get_non_default_keys()}:
        reason = "applies only to a Sentinel-1 SAFE product, which has the tables"
        raise ParameterError(f"task.{key}", getattr(settings, key), reason)
    band_axis = settings.band_axis
    if path.suffix.lower() == ".npy":
        band_axis = resolve_slice_axis(settings, read_npy(path).shape)
    with open_raster(path, settings.variables or (), band_axis) as source:
        yield add_footprint(build_scene(source, settings), source, settings)


def build_scene(source: Source, settings: Sar) -> Scene:
    """Analyse the selected bands of `source`, and build their scene."""
    reader = BandReader(source, settings)
    return build_analyzed_scene(reader, analyze_bands(reader))


def build_analyzed_scene(reader: BandReader, analysis: BandAnalysis) -> Scene:
    """Build a scene with one group per backscatter band.

    Ratio bands are recomputed from the results, and all other bands are copied.
    """
    source, (properties, roles) = reader.source, analysis
    if reader.settings.volume:
        properties = unify_oversampling(properties)
    log_bands = {band for band in properties if str(properties[band].domain) in ("db", "log")}
    selection = reader.selection._replace(
        copied=set(roles.passed_through), signed=log_bands | set(roles.ratios)
    )
    groups, derived_bands, bands = [], [], list(selection.bands)
    for output_index, band in enumerate(bands):
        if band in properties:
            groups.append(_build_band_group(reader, output_index, band, properties[band]))
        elif ratio := roles.ratios.get(band):
            input_bands = [bands.index(ratio.first), bands.index(ratio.second)]
            compute_ratio = partial(_compute_ratio_band, ratio)
            derived_bands.append(DerivedBand(output_index, compute_ratio, input_bands))
        else:
            derived_bands.append(DerivedBand(output_index, partial(reader.read_unprocessed, band)))
    if reader.settings.volume:
        groups = link_slices(groups, source, bands)
    scene = Scene(
        reader.shape,
        groups,
        partial(source.open_sink, selection=selection),
        source.suffix,
        derived_bands=derived_bands,
        is_tiled=True,
        crop_reference=partial(_crop_to_selection, source, selection),
        diagnostics=_describe_band_roles(reader, analysis),
    )
    return apply_output_format(scene, reader, selection, properties)


def _crop_to_selection(source: Source, selection: BandSelection, image: np.ndarray) -> np.ndarray:
    """Crop an image or a volume of the shape of `source`; return any other unchanged."""
    if image.shape == (source.band_count, *source.shape):
        return image[(list(selection.bands), *selection.window)]
    return image[selection.window] if image.shape == source.shape else image


def _compute_ratio_band(
    ratio: BandRatio, _: Window, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    return ratio.compute_values(first, second)


def _describe_band_roles(reader: BandReader, analysis: BandAnalysis) -> Diagnostics:
    """Return the table columns that list the copied, recomputed and combined bands."""
    roles = analysis.roles
    entries = {
        "passed_through": [
            f"{format_band_label(reader, band)}: {reason}"
            for band, reason in roles.passed_through.items()
        ],
        "recomputed": [f"band {band + 1} = {ratio}" for band, ratio in roles.ratios.items()],
        "combined_with_q": [
            format_band_label(reader, band) for band in sorted(reader.selection.combined)
        ],
    }
    diagnostics = {column: "; ".join(items) for column, items in entries.items() if items}
    if not analysis.bands:
        diagnostics["status"] = "nothing_despeckled"
        diagnostics["reason"] = (
            "no band is classified as backscatter; set task.bands=[1] to despeckle band 1 anyway"
        )
    return diagnostics


def _build_band_group(
    reader: BandReader, output_index: int, band: int, properties: BandProperties
) -> BandGroup:
    domain, noise = properties.domain, properties.noise
    to_display_image = reader.make_display_conversion(band, domain, power=0.5)

    def build_case(values: np.ndarray) -> Case:
        f = reader.to_intensity(values, domain)
        problem, upsample = noise.build_problem(f)
        return Case(
            problem,
            tuple(f.shape),
            show_input=lambda: to_display_image(upsample(problem.f.numpy())),
            to_picture=to_display_image,
            to_array=partial(reader.from_intensity, domain=domain),
            speckled=f,
            enlarge=upsample,
        )

    return BandGroup(
        [output_index],
        partial(reader.read, band, static_detector=properties.static_detector),
        build_case,
        label=f"band{band + 1}",
        diagnostics={"domain": str(domain), **noise.get_diagnostics()},
        build_sample_problems=lambda: [
            noise.build_problem(f)[0] for f in properties.read_samples()
        ],
        noise=noise,
    )


def _draw_correlated_speckle(
    shape: tuple[int, ...], looks: int, bandwidth: float, rng: np.random.Generator
) -> np.ndarray:
    """Average looks whose Hamming-windowed spectra cover the fraction `bandwidth` of each axis."""
    windows = []
    for frequency in map(np.fft.fftfreq, shape):
        cosine = np.cos(2 * np.pi * frequency / bandwidth)
        taper = HAMMING_COEFFICIENT + (1 - HAMMING_COEFFICIENT) * cosine
        window = np.where(2 * abs(frequency) < bandwidth, taper, 0)
        windows.append(window / np.sqrt(np.mean(window**2)))
    response, speckle = np.outer(*windows), np.zeros(shape)
    for _ in range(looks):
        spectrum = rng.standard_normal((*shape, 2)).view(complex)[..., 0]
        speckle += abs(np.fft.ifft2(response * spectrum, norm="ortho")) ** 2 / (2 * looks)
    return speckle
