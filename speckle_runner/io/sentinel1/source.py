"""The source for a GRD product or one swath of an SLC product: calibrated linear intensity."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import override

import numpy as np
from rasterio.crs import CRS
from rasterio.errors import RasterioError
from rasterio.windows import Window as GdalWindow

from speckle_runner.errors import FileFormatError, ParameterError
from speckle_runner.io.files import prefix_errors
from speckle_runner.io.gdal.geotiff_sink import open_geotiff_sink
from speckle_runner.io.gdal.open import configure_gdal, open_with_drivers
from speckle_runner.io.sentinel1.border_noise import RUN_LENGTH, detect_border_noise, is_near_border
from speckle_runner.io.sentinel1.geometry import Burst, Geometry
from speckle_runner.io.sentinel1.product import Measurement, Product
from speckle_runner.io.sentinel1.tables import NoiseTable, RangeTable, read_calibration_table
from speckle_runner.io.source import BandInfo, BandSelection, Sink, Source, Window

logger = logging.getLogger(__name__)

MIN_SCALED_NOISE_VERSION = 2.5
"""Earlier processors, before July 2015, wrote noise tables on another scale than DN²."""
TAG_ELEMENTS = {
    "MISSION_ID": "adsHeader/missionId",
    "PRODUCT_TYPE": "adsHeader/productType",
    "MODE": "adsHeader/mode",
    "SWATH": "adsHeader/swath",
    "ACQUISITION_START_TIME": "adsHeader/startTime",
    "ORBIT_NUMBER": "adsHeader/absoluteOrbitNumber",
    "ORBIT_DIRECTION": "generalAnnotation/productInformation/pass",
}


class CalibratedImage:
    """One polarisation with its tables. `exit_stack` closes its measurement file."""

    def __init__(
        self,
        product: Product,
        measurement: Measurement,
        calibration: str,
        remove_thermal_noise: bool,
        exit_stack: ExitStack,
    ) -> None:
        self.measurement, self.is_complex = measurement, measurement.product_type == "SLC"
        with product.open_xml(measurement.annotation_path) as root:
            self.geometry = Geometry(root)
            self.tags = {key: root.findtext(path, "") for key, path in TAG_ELEMENTS.items()}
            self.is_denoised = root.findtext(".//thermalNoiseCorrectionPerformed") == "true"
        self._calibration_table: RangeTable | None = None
        if calibration != "none":
            with product.open_xml(measurement.get_table_path("calibration")) as root:
                self._calibration_table = read_calibration_table(root, calibration)
        self.noise_table = None
        if not self.is_denoised:
            self.noise_table = _read_noise_table(product, measurement, remove_thermal_noise)
        with prefix_errors(Path(measurement.path)):
            dataset = open_with_drivers(product.get_gdal_path(measurement.path), ["GTiff"])
            self._dataset = exit_stack.enter_context(dataset)
            if dataset.shape != self.geometry.file_shape:
                raise FileFormatError(
                    f"has shape {dataset.shape}, but is annotated as {self.geometry.file_shape}"
                )

    def read(self, window: Window, is_noise: bool = False) -> np.ndarray:
        """Return the calibrated intensity of the image, or of its thermal noise, in `window`."""
        values = np.full(window.shape, np.nan, np.float32)
        for burst, part in self.geometry.split_window(window):
            if is_noise and self.noise_table:
                power = self.noise_table.interpolate(part, burst.start_time)
            else:
                power = (
                    self._read_slc_power(burst, part)
                    if self.is_complex
                    else self._read_grd_power(part)
                )
            if self._calibration_table:
                gain = self._calibration_table.interpolate(part)
                power /= np.square(gain, out=gain)
            values[part.translate(burst.first_row - burst.first_line, 0).relative_to(window)] = (
                power
            )
        return values

    def _read_slc_power(self, burst: Burst, window: Window) -> np.ndarray:
        power = self._read_power(window)
        if (valid_mask := burst.compute_valid_mask(window)) is not None:
            power[~valid_mask] = np.nan
        return power

    def _read_grd_power(self, window: Window) -> np.ndarray:
        shape = self.geometry.file_shape
        if self.noise_table and is_near_border(window, shape):
            padded = window.pad(RUN_LENGTH, shape)
            power = self._read_power(padded)
            power[
                detect_border_noise(power / self.noise_table.interpolate(padded), padded, shape)
            ] = 0
            power = power[window.relative_to(padded)]
        else:
            power = self._read_power(window)
        power[power == 0] = np.nan
        return power

    def _read_power(self, window: Window) -> np.ndarray:
        """Read |DN|² in a window of the measurement file."""
        try:
            numbers = self._dataset.read(1, window=GdalWindow.from_slices(*window))
        except RasterioError as error:
            raise FileFormatError(
                f"{self.measurement.path} is truncated or corrupt ({error.__cause__ or error})"
            ) from error
        power: np.ndarray = np.square(numbers.real, dtype=np.float32)
        return power + np.square(numbers.imag, dtype=np.float32) if self.is_complex else power


def _read_noise_table(
    product: Product, measurement: Measurement, is_required: bool
) -> NoiseTable | None:
    """Read the noise table. If it is not required, it serves only to detect border noise."""
    path, version = measurement.get_table_path("noise"), product.read_processor_version()
    try:
        if version is not None and version < MIN_SCALED_NOISE_VERSION:
            raise FileFormatError(f"the noise table of processor {version:.2f} is not calibrated")
        with product.open_xml(path) as root:
            return NoiseTable(root)
    except FileFormatError as error:
        if is_required:
            raise FileFormatError(
                f"{error}; set task.remove_thermal_noise=false to proceed without it"
            ) from error
        if measurement.product_type == "GRD":
            logger.warning("%s: border noise is not masked: %s", product.name, error)
        return None


class ProductSource(Source):
    """A band for each polarisation. `read` includes the thermal noise, so it is never negative."""

    suffix = ".tif"

    def __init__(self, images: list[CalibratedImage], tags: dict[str, str]) -> None:
        self.images, self.tags = images, tags
        self.band_count, self.shape = len(images), images[0].geometry.shape
        self.georeferencing = images[0].geometry.georeferencing
        if any(image.geometry.shape != self.shape for image in images):
            raise FileFormatError("its polarisations differ in size")

    @override
    def get_dtype(self, band: int) -> np.dtype:
        return np.dtype(np.float32)

    @override
    def get_band_info(self, band: int) -> BandInfo:
        return BandInfo(self.images[band].measurement.polarisation, unit="intensity")

    @override
    def read(self, band: int, window: Window) -> np.ndarray:
        return self.images[band].read(window)

    @override
    def get_control_points(self) -> list[tuple[float, float, float, float]]:
        return [(p.col, p.row, p.x, p.y) for p in self.georeferencing.control_points]

    @override
    def get_control_point_crs(self) -> CRS | None:
        return self.georeferencing.crs

    @override
    def open_sink(self, path: Path, selection: BandSelection) -> AbstractContextManager[Sink]:
        band_tags = [{"POLARISATION": self.get_band_info(band).name} for band in selection.bands]
        return open_geotiff_sink(path, self, selection, self.georeferencing, self.tags, band_tags)


@contextmanager
def open_product(
    product: Product, swath: str | None, calibration: str, remove_thermal_noise: bool
) -> Iterator[ProductSource]:
    """Open a GRD product, or one swath of an SLC product with its bursts merged.

    Parameters
    ----------
    product : Product
        The files. Polarisations whose measurement file is absent are omitted.
    swath : str or None
        One of `product.swaths`; None for a GRD product.
    calibration : {"sigma0", "gamma0", "beta0", "none"}
        The unit of the intensity. "none" gives the squared digital numbers.
    remove_thermal_noise : bool
        Whether the noise tables are required.

    Yields
    ------
    ProductSource
        The bands, which can be read until the context exits.
    """
    is_known = swath in product.swaths if product.swaths else swath is None
    if not is_known:
        swaths = ", ".join(product.swaths) or "merged, since it is a GRD product"
        raise ParameterError("task.swaths", swath, f"the product's swaths are {swaths}")
    with configure_gdal(), ExitStack() as exit_stack:
        images = [
            CalibratedImage(product, measurement, calibration, remove_thermal_noise, exit_stack)
            for measurement in product.measurements
            if swath in (None, measurement.swath)
        ]
        is_removed = remove_thermal_noise or images[0].is_denoised
        tags = {"PRODUCT": product.name, "CALIBRATION": calibration, **images[0].tags}
        yield ProductSource(images, tags | {"THERMAL_NOISE": "removed" if is_removed else "kept"})
