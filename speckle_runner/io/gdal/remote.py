"""The source for a GeoTIFF at a URL, which is read by window with HTTP range requests."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import override
from urllib.parse import urlsplit

import numpy as np
import rasterio
from rasterio._env import del_gdal_config, get_gdal_config, set_gdal_config

from speckle_runner.errors import FileFormatError
from speckle_runner.io.gdal.open import OFFLINE_OPTIONS, configure_gdal, open_with_drivers
from speckle_runner.io.gdal.source import GdalSource, build_gdal_source
from speckle_runner.io.source import Window
from speckle_runner.io.urls import RETRY_COUNT, RETRY_DELAY_SECONDS, TIMEOUT_SECONDS, redact_urls


class RemoteSource(GdalSource):
    """A remote GeoTIFF, which may be open at the same time as local rasters."""

    url: str

    @override
    def read(self, band: int, window: Window) -> np.ndarray:
        with _allow_requests(self.url):
            return super().read(band, window)


@contextmanager
def open_remote_geotiff(url: str) -> Iterator[RemoteSource]:
    """Open a GeoTIFF at a URL that the user passed, without searching for sidecar files."""
    with configure_gdal(allow_network=True):
        with _allow_requests(url):
            dataset = open_with_drivers(url, ["GTiff"])
            bands = build_gdal_source(dataset)
        with dataset:
            source = RemoteSource(bands.bands, bands.georeferencing, bands.tags)
            source.url = url
            yield source


@contextmanager
def _allow_requests(url: str) -> Iterator[None]:
    """Suspend the offline options of local rasters, retry requests, and redact any error."""
    options = {
        "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
        "GDAL_HTTP_MAX_RETRY": RETRY_COUNT,
        "GDAL_HTTP_RETRY_DELAY": str(RETRY_DELAY_SECONDS),
        "GDAL_HTTP_CONNECTTIMEOUT": TIMEOUT_SECONDS,
        "GDAL_HTTP_LOW_SPEED_TIME": TIMEOUT_SECONDS,
        "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
    }
    suspended = {k: v for k, v in OFFLINE_OPTIONS.items() if get_gdal_config(k, False) == v}
    try:
        with rasterio.Env(**options):
            for key in suspended:
                del_gdal_config(key)
            yield
    except FileFormatError as error:
        # GDAL may quote only the end of a URL. The cause is dropped, because it is not redacted.
        message = redact_urls(str(error)).replace(f"?{urlsplit(url).query or '?'}", "")
        raise FileFormatError(message) from None
    finally:
        for key, value in suspended.items():
            set_gdal_config(key, value)
