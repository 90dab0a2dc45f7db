"""Values of `input` that enumerate their files: lists, and STAC item collections."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from speckle_runner.errors import InputError
from speckle_runner.io.files import make_unique_names
from speckle_runner.io.formats import complete_dicom_name
from speckle_runner.io.sentinel1.product import Product, is_product
from speckle_runner.io.stac import is_stac_document, read_stac_assets
from speckle_runner.io.subdatasets import is_url, parse_subdataset_name
from speckle_runner.io.urls import redact_urls


def expand_input_list(
    entries: Sequence[str], find_inputs: Callable[[str], list[Path]]
) -> dict[str, Path]:
    """Return the inputs by output name, in the given order.

    Each entry is a STAC document, or a pattern for `find_inputs`.
    """
    asset_names: dict[Path, str | None] = {}
    for entry in entries:
        if is_stac_document(entry):
            asset_names |= {path: name for name, path in read_stac_assets(entry).items()}
        else:
            asset_names |= dict.fromkeys(find_inputs(entry))
    unnamed = [path for path, name in asset_names.items() if name is None]
    names = dict(zip(unnamed, make_output_names(unnamed), strict=True)) if unnamed else {}
    inputs = {name or names[path]: path for path, name in asset_names.items()}
    if len(inputs) < len(asset_names):
        raise InputError("two entries of input would have the same output name")
    return inputs


def make_output_names(paths: Sequence[Path]) -> list[str]:
    """Name each input by the stem of its file, its URL or its product, and resolve collisions."""
    return make_unique_names([_get_naming_path(path) for path in paths])


def _get_naming_path(path: Path) -> Path:
    if is_url(str(path)):
        return Path(redact_urls(str(path)))
    if not os.path.exists(path):
        return parse_subdataset_name(str(path)).file
    if is_product(path):
        product = Product(path)
        return product.path.with_name(product.name + (".zip" if product.is_archive else ".SAFE"))
    return complete_dicom_name(path)
