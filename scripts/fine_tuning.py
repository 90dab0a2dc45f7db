"""Run `speckle_runner.studies.fine_tuning`. Pass --help for its options."""

import sys

from speckle_runner.cli.command import tune_process

tune_process()  # This must precede the import of PyTorch.

from speckle_runner.studies.fine_tuning import main  # noqa: E402

sys.exit(main())
