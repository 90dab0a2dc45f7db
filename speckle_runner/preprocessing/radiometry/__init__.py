"""Detection of, and conversion between, amplitude, intensity, dB and log-compressed values."""

from speckle_runner.preprocessing.radiometry.domains import (
    Domain,
    from_intensity,
    resolve_domain,
    to_intensity,
)
from speckle_runner.preprocessing.radiometry.log_compression import LogCompression

__all__ = ["Domain", "LogCompression", "from_intensity", "resolve_domain", "to_intensity"]
