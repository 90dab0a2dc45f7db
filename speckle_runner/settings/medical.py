"""Settings of the presets `ultrasound` and `oct`."""

from dataclasses import dataclass

from speckle_runner.settings.tasks import Sar


@dataclass
class Ultrasound(Sar):
    """`Sar` for ultrasound: every band is a scan, and 8-bit values are log-compressed."""

    name = "ultrasound"
    expects_scans = True


@dataclass
class Oct(Sar):
    """`Sar` for OCT: every band is a scan, and 8-bit values are log-compressed."""

    name = "oct"
    expects_scans = True
