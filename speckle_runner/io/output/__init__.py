"""The output directory: its manifest, its lock, its records, and the checks for resuming."""

from speckle_runner.io.output.directory import lock_output_directory, read_manifest, read_record
from speckle_runner.io.output.schema import HistoryRow, JobManifest, Manifest, Record, Row

__all__ = [
    "HistoryRow",
    "JobManifest",
    "Manifest",
    "Record",
    "Row",
    "lock_output_directory",
    "read_manifest",
    "read_record",
]
