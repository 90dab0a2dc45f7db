"""The scene of a Sentinel-1 product in the task `sar`, with its thermal noise."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from speckle_runner.errors import ParameterError
from speckle_runner.io.sentinel1.product import Product
from speckle_runner.io.sentinel1.source import CalibratedImage, open_product
from speckle_runner.io.source import Patch, Window
from speckle_runner.models.gamma import GammaProblem
from speckle_runner.preprocessing.band_analysis import BandAnalysis, analyze_bands
from speckle_runner.preprocessing.band_reader import BandReader
from speckle_runner.settings.tasks import Sar
from speckle_runner.tasks.case import Case
from speckle_runner.tasks.output_format import add_footprint
from speckle_runner.tasks.scene import BandGroup, Scene


@contextmanager
def load_product(
    settings: Sar,
    product: Product,
    swath: str | None,
    build_scene: Callable[[BandReader, BandAnalysis], Scene],
) -> Iterator[Scene]:
    """Open a GRD product, or one swath of an SLC product, as a scene of calibrated intensity."""
    for key in {"domain", "scale", "nodata", "band_axis", "volume"} & {
        *settings.get_non_default_keys()
    }:
        reason = "does not apply to a Sentinel-1 product, whose metadata determine it"
        if (key, settings.domain) != ("domain", "intensity"):
            raise ParameterError(f"task.{key}", getattr(settings, key), reason)
    with open_product(
        product, swath, settings.calibration, settings.remove_thermal_noise
    ) as source:
        looks = settings.L or (1.0 if source.images[0].is_complex else None)
        reader = BandReader(source, replace(settings, domain="intensity", L=looks))
        reader.has_explicit_bands = True  # Each is backscatter, whatever its texture.
        # The product has its native sampling, and no areas without speckle.
        analysis = analyze_bands(reader, allow_decimation=False)
        bands = {
            band: replace(analysis.bands[band], static_detector=None) for band in analysis.bands
        }
        scene = build_scene(reader, analysis._replace(bands=bands))
        groups = [
            _attach_thermal_noise(group, source.images[band], reader.selection.window)
            if settings.remove_thermal_noise and source.images[band].noise_table
            else group
            for group, band in zip(scene.groups, bands, strict=True)
        ]
        scene = add_footprint(scene, source, settings)
        columns = {key.lower(): source.tags[key] for key in ("CALIBRATION", "THERMAL_NOISE")}
        yield replace(scene, groups=groups, diagnostics={**columns, **scene.diagnostics})


def _attach_thermal_noise(group: BandGroup, image: CalibratedImage, selected: Window) -> BandGroup:
    """Read the noise as a second plane of each window, and pass it to each tile's problem."""

    def read_planes(window: Window) -> Patch:
        patch = group.read(window)
        noise = image.read(window.to_absolute(selected), is_noise=True)
        # The pipeline skips a tile only if every plane is nodata.
        noise[np.isnan(patch.values)] = np.nan
        return patch._replace(values=np.stack([patch.values, noise]))

    def build_case(planes: np.ndarray) -> Case:
        intensity, noise = planes
        case, noise = group.build_case(intensity), np.nan_to_num(noise, nan=np.nanmean(noise))
        assert isinstance(case.problem, GammaProblem)
        problem = replace(case.problem, thermal_noise=torch.from_numpy(noise))
        return replace(case, problem=problem, to_speckled=lambda estimate: estimate + noise)

    diagnostics = dict(group.diagnostics)
    centre = Window.from_shape((1, selected.shape[1])).translate(selected.shape[0] // 2, 0)
    profile = image.read(centre.to_absolute(selected), is_noise=True)
    diagnostics["noise_floor"] = float(np.median(np.nan_to_num(profile)))
    return replace(group, read=read_planes, build_case=build_case, diagnostics=diagnostics)
