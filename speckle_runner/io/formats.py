"""File suffixes, and the formats and GDAL drivers that they select."""

from contextlib import suppress
from pathlib import Path

PILLOW_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp")
TIFF_SUFFIXES = (".tif", ".tiff", ".gtif", ".gtiff", ".cog")
NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf")
HDF5_SUFFIXES = (".h5", ".hdf5", ".he5", ".hdf")
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
DICOM_PREAMBLE_SIZE = 128

RAW_DRIVERS = ("ENVI", "EHdr", "ISCE", "ROI_PAC", "GenBin")
"""Drivers of raw binary data with a header file of the same name."""
SELF_CONTAINED_DRIVERS = (
    *("GTiff", "HFA", "NITF", "PNG", "JPEG", "JP2OpenJPEG", "PNM", "GIF", "BMP", "WEBP"),
    *("SAR_CEOS", "CEOS", "JAXAPALSAR", "COSAR", "ESAT", "AirSAR", "GFF", "COASP", "CPG", "MFF"),
    *("VICAR", "PCRaster", "LAN", "KRO", "HF2", "SGI", "TGA", "BT", "USGSDEM", "DTED", "SRTMHGT"),
    *("AAIGrid", "GRASSASCIIGrid", "ZMap", "XYZ", *RAW_DRIVERS),
)
"""Drivers that follow no file reference inside a file. They open suffixes not listed below."""
DRIVERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(TIFF_SUFFIXES, ("GTiff",)),
    **dict.fromkeys(NETCDF_SUFFIXES, ("netCDF",)),
    **dict.fromkeys(HDF5_SUFFIXES, ("HDF5", "HDF5Image")),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp", ".webp"), ("PNG", "JPEG", "BMP", "WEBP")),
    **dict.fromkeys((".jp2", ".j2k"), ("JP2OpenJPEG",)),
    **dict.fromkeys((".ntf", ".nitf"), ("NITF",)),
    **dict.fromkeys((".grb", ".grb2", ".grib", ".grib2"), ("GRIB",)),
    **dict.fromkeys(
        (".img", ".dat", ".bin", ".raw", ".bsq", ".bil", ".bip"), SELF_CONTAINED_DRIVERS
    ),
    **dict.fromkeys((".asc", ".pgm", ".ppm", ".cos", ".n1"), SELF_CONTAINED_DRIVERS),
    ".vrt": ("VRT",),
    ".zarr": ("Zarr",),
    ".gpkg": ("GPKG",),
    ".rst": ("RST",),
    ".sdat": ("SAGA",),
    ".grd": ("RRASTER", "GSBG", "GS7BG", "GSAG", "netCDF", *RAW_DRIVERS),
    ".pix": ("PCIDSK",),
    ".ers": ("ERS",),
    ".cub": ("ISIS3", "ISIS2"),
    ".lbl": ("ISIS3", "PDS"),
}
PRODUCT_DRIVERS = {".xml": ("RS2", "TSX", "PDS4"), ".hdr": ("MFF", *RAW_DRIVERS)}
"""Read only when named explicitly: in a directory, most such files are sidecars of a raster."""
RASTER_SUFFIXES = (".npy", ".mat", ".dim", *(suffix for suffix in DRIVERS if suffix != ".rst"))
"""The suffixes that are read from a directory, where `.rst` is more likely reStructuredText."""


def get_drivers(path: Path) -> tuple[str, ...]:
    """Return the GDAL drivers that may open `path`."""
    return (DRIVERS | PRODUCT_DRIVERS).get(path.suffix.lower(), SELF_CONTAINED_DRIVERS)


def is_zarr(path: Path) -> bool:
    """Return whether `path` is a Zarr store, which is a directory of any name."""
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def is_nifti(path: Path) -> bool:
    """Return whether `path` is named as a NIfTI file, which may be compressed."""
    return path.name.lower().endswith((".nii", ".nii.gz"))


def is_medical(path: Path) -> bool:
    """Return whether `path` is NIfTI or DICOM. Scanners write DICOM images without a suffix."""
    if is_nifti(path) or path.suffix.lower() in DICOM_SUFFIXES:
        return True
    if path.suffix.lower() in RASTER_SUFFIXES or path.name == "DICOMDIR" or not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        return file.read(DICOM_PREAMBLE_SIZE + 4)[DICOM_PREAMBLE_SIZE:] == b"DICM"
    return False


def complete_dicom_name(path: Path) -> Path:
    """Append ".dcm" to a DICOM file's name that lacks a suffix, so that a UID is its whole stem."""
    if is_medical(path) and not is_nifti(path) and path.suffix.lower() not in DICOM_SUFFIXES:
        return path.with_name(f"{path.name}.dcm")
    return path


def has_header(path: Path) -> bool:
    """Return whether a header file marks `path`, of any suffix, as a raw binary raster."""
    return any(path.with_name(path.name + suffix).is_file() for suffix in (".hdr", ".rsc"))
