"""The rules for the tags and attributes of a source that do not apply to its result."""

import re
from collections.abc import Mapping
from enum import Flag, auto

FILL_KEY = re.compile(r"_?fill_?value|missing_value|no_?data(_?val(ue|s))?", re.I)
"""The names of the attributes that declare a fill value."""
VERSION_TAG, SOLVER_TAG, LOOKS_TAG = (
    f"SPECKLE_RUNNER_{key}" for key in ("VERSION", "SOLVER", "LOOKS")
)
"""The provenance tags of a GeoTIFF result. Each despeckled band also has its own `LOOKS_TAG`."""
DOMAIN_UNITS = {"amplitude": "amplitude", "intensity": "intensity", "db": "dB"}


class Change(Flag):
    """The differences between a result and its source."""

    NONE = 0
    STORAGE = auto()
    """The values are stored as floating-point numbers, in a new file layout."""
    SCALING = auto()
    """A scale and an offset were applied."""
    EXTENT = auto()
    """A window was selected."""
    BANDS = auto()
    """Some bands were omitted."""


STALE_ENTRIES = {
    Change.STORAGE: (
        rf"({FILL_KEY.pattern}|scale_factor|add_offset|_Unsigned|actual_range|bidx|ns|SPECKLE_RUNNER_\w+"
        r"|valid_(range|min|max|pixel_expression)|(min|max|mean)_\w*value|sample_st(d|andard)\w*"
        r"|STATISTICS_\w*|TIFFTAG_M..SAMPLEVALUE|NITF_(ABPP|PVTYPE|IC|IMODE)|_Quantize\w+)="
        r'|TIFFTAG_IMAGEDESCRIPTION=(\{.*"shape"|shape=\(|ImageJ=|.*<OME)'
    ),
    Change.SCALING: (  # A map projection has a scale factor too, which WKT quotes.
        r"(data_)?((offset|gain|slope|intercept)s?|(scal(e|ing)(?!_factor_at)|pack(ed|ing))\w*)="
        r'|(?!history=)[^=]*=.*(?<!")(scale_factor|add_offset)'
    ),
    Change.EXTENT: (
        r"(geospatial_(bounds|l(at|on)_m(in|ax))|\w+most_l\w+itude|\w*bounding_?\w+|bbox"
        r"|(proj|spatial):(bbox|shape|geometry|centroid)|actual_range|GeoTransform|NITF_IGEOLO"
        r"|\w+_Metadata:((first|last)_(near|far|line)_|num_(output|samples)_|slant_range_to)\w+)="
        r"|(bounds|i2m|(\w+:)?transform)=\W*\d"
    ),
    Change.BANDS: r"[^=]*polari[sz]ation[^=]*=.*[HV]{2}[\Wb]+[HV]{2}|NETCDF_DIM_\w+=\{",
}
"""For each change, a pattern for the start of `KEY=VALUE`."""


def drop_stale_metadata[K, V](metadata: Mapping[K, V], changes: Change) -> dict[K, V]:
    """Return the entries that remain true after `changes`. GDAL may prefix `VARIABLE#` to a key."""
    patterns = [rf"([^=]*#)?(?:{STALE_ENTRIES[change]})" for change in changes]
    return {
        key: value
        for key, value in metadata.items()
        if not any(re.match(pattern, f"{key}={value}", re.I | re.S) for pattern in patterns)
    }
