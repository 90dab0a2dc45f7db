"""The rasters of a STAC item or item collection, in a local file or at a URL."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from speckle_runner.errors import FileFormatError
from speckle_runner.io.band_names import POLARISATION, split_words
from speckle_runner.io.files import wrap_read_errors
from speckle_runner.io.formats import TIFF_SUFFIXES
from speckle_runner.io.subdatasets import is_url
from speckle_runner.io.urls import (
    RETRY_COUNT,
    RETRY_DELAY_SECONDS,
    TIMEOUT_SECONDS,
    redact_urls,
    wrap_url,
)

logger = logging.getLogger(__name__)

type JsonObject = Mapping[str, Any]

STAC_SUFFIXES = (".json", ".geojson")
AUXILIARY_ROLES = frozenset(("thumbnail", "overview", "visual", "metadata", "mask", "data-mask"))


def is_stac_document(name: str) -> bool:
    """Return whether the path or URL `name` has the suffix of a STAC document."""
    return redact_urls(name).lower().endswith(STAC_SUFFIXES) and (
        is_url(name) or Path(name).is_file()
    )


def read_stac_assets(location: str) -> dict[str, Path]:
    """Return the backscatter GeoTIFFs of all items by the name `ID_ASSET`, in order of time."""
    with wrap_read_errors(Path(redact_urls(location)), "a STAC item collection"):
        document = json.loads(
            _download(location) if is_url(location) else Path(location).read_bytes()
        )
        if document.get("type") not in ("Feature", "FeatureCollection"):
            raise FileFormatError("must be a STAC item, or a FeatureCollection of items")
        if any(link.get("rel") == "next" for link in document.get("links", ())):
            logger.warning(
                "%s is one page of a search; the next is not read", redact_urls(location)
            )
        assets: dict[str, Path] = {}
        for item in sorted(document.get("features", [document]), key=_get_timestamp):
            for key, href in _select_assets(item["assets"]):
                name = re.sub(r"[^\w.-]", "_", f"{item['id']}_{key}").lstrip(".")
                if assets.setdefault(name, path := _resolve_href(href, location)) != path:
                    raise FileFormatError(f"has two different assets named {name}")
        if not assets:
            raise FileFormatError("has no item with a GeoTIFF asset")
        return assets


def _download(url: str) -> bytes:
    import urllib3

    retries = urllib3.Retry(
        RETRY_COUNT, backoff_factor=RETRY_DELAY_SECONDS, status_forcelist=(429, 500, 502, 503, 504)
    )
    parts = urllib3.util.parse_url(url)
    headers = urllib3.make_headers(basic_auth=parts.auth and unquote(parts.auth))
    try:
        response = urllib3.request(
            "GET", url, headers=headers, retries=retries, timeout=TIMEOUT_SECONDS
        )
    except urllib3.exceptions.MaxRetryError as error:  # Its own message contains the query.
        raise FileFormatError(f"cannot be downloaded ({error.reason})") from None
    if response.status != 200:
        raise FileFormatError(f"cannot be downloaded (HTTP status {response.status})")
    return response.data


def _get_timestamp(item: JsonObject) -> float:
    properties = item.get("properties", {})
    time = properties.get("datetime") or properties.get("start_datetime")
    return datetime.fromisoformat(time).timestamp() if time else 0.0


def _select_assets(assets: JsonObject) -> Iterator[tuple[str, str]]:
    """Yield the key and the href of the GeoTIFFs: those named after a polarisation, if any are."""
    hrefs = {
        key: asset["href"]
        for key, asset in assets.items()
        if AUXILIARY_ROLES.isdisjoint(asset.get("roles", ()))
        and (
            "tiff" in asset.get("type", "")
            or urlsplit(asset["href"]).path.lower().endswith(TIFF_SUFFIXES)
        )
    }
    polarised = [key for key in hrefs if re.search(rf"\b({POLARISATION})\b", split_words(key))]
    return ((key, hrefs[key]) for key in polarised or hrefs)


def _resolve_href(href: str, location: str) -> Path:
    """Resolve `href` against its document. A remote document cannot reference a local file."""
    if is_url(location):
        href = urljoin(location, href)
    parts = urlsplit(href)
    if parts.scheme in ("http", "https", "s3", "gs", "az"):
        return wrap_url(href)
    if is_url(location) or is_url(href):
        raise FileFormatError(f"has the unsupported asset {redact_urls(href)}")
    return Path(location).absolute().parent / (
        unquote(parts.path) if parts.scheme == "file" else href
    )
