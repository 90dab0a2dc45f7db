"""Recover images from speckled measurements.

The package exports the functions of `speckle_runner.api`, the settings classes of the tasks and
solvers, and the exception classes. It logs to the `speckle_runner` logger.
"""

import logging
from typing import TYPE_CHECKING

from speckle_runner.errors import (
    FileFormatError,
    InputError,
    ModelMismatchError,
    NoValidDataError,
    OutputDirectoryError,
    ParameterError,
    ResourceLimitError,
)
from speckle_runner.settings.baselines import DnCnn, IstaNet, IstaNetPlus
from speckle_runner.settings.insar import Emi, Fringe, Goldstein, Insar
from speckle_runner.settings.polsar import Boxcar, Polsar, Wishart
from speckle_runner.settings.series import Quegan, Series, Temporal
from speckle_runner.settings.solvers import (
    Auto,
    Average,
    Bcd,
    BcdLog,
    DipM2,
    DipM3,
    Em,
    Learned,
    Lee,
    Rms,
    Vamp,
)
from speckle_runner.settings.tasks import (
    Brmm,
    Deblur,
    Grmm,
    Holography,
    Inpainting,
    Ormm,
    Sar,
    Signal,
)
from speckle_runner.settings.window_filters import Frost, GammaMap, Kuan, RefinedLee

if TYPE_CHECKING:
    from speckle_runner.api import (
        GaussianPrior,
        Result,
        despeckle,
        despeckle_covariance,
        despeckle_series,
        filter_interferogram,
        reconstruct,
        restore,
        simulate,
    )

__all__ = [
    "Auto",
    "Average",
    "Bcd",
    "BcdLog",
    "Boxcar",
    "Brmm",
    "Deblur",
    "DipM2",
    "DipM3",
    "DnCnn",
    "Em",
    "Emi",
    "FileFormatError",
    "Fringe",
    "Frost",
    "GammaMap",
    "GaussianPrior",
    "Goldstein",
    "Grmm",
    "Holography",
    "Inpainting",
    "InputError",
    "Insar",
    "IstaNet",
    "IstaNetPlus",
    "Kuan",
    "Learned",
    "Lee",
    "ModelMismatchError",
    "NoValidDataError",
    "Ormm",
    "OutputDirectoryError",
    "ParameterError",
    "Polsar",
    "Quegan",
    "RefinedLee",
    "ResourceLimitError",
    "Result",
    "Rms",
    "Sar",
    "Series",
    "Signal",
    "Temporal",
    "Vamp",
    "Wishart",
    "despeckle",
    "despeckle_covariance",
    "despeckle_series",
    "filter_interferogram",
    "reconstruct",
    "restore",
    "simulate",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())

# Type checkers would accept any attribute of a module that defines `__getattr__`.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import the API on first use, so that `speckle-run --help` does not load PyTorch."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from speckle_runner import api

        return getattr(api, name)
