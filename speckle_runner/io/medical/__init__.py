"""DICOM and NIfTI files, whose libraries are in the extra `medical`."""

from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path

from speckle_runner.errors import FileFormatError
from speckle_runner.io.formats import is_medical, is_nifti
from speckle_runner.io.source import Source

__all__ = ["may_show_patient_text", "open_medical_image"]


def open_medical_image(path: Path) -> AbstractContextManager[Source]:
    """Open a NIfTI or a DICOM file, and import only the library that it needs."""
    library = "nibabel" if is_nifti(path) else "pydicom"
    if find_spec(library) is None:
        raise FileFormatError(f"requires {library}: pip install 'speckle-runner[medical]'")
    if is_nifti(path):
        from speckle_runner.io.medical.nifti import open_nifti

        return open_nifti(path)
    from speckle_runner.io.medical.dicom import DicomSource

    return nullcontext(DicomSource(path))


def may_show_patient_text(path: Path) -> bool:
    """Return whether `path` is a DICOM file that does not declare its pixels free of such text."""
    if not is_medical(path) or is_nifti(path):
        return False
    from speckle_runner.io.medical.dicom import read_burned_in_annotation

    return read_burned_in_annotation(path) != "NO"
