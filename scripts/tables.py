"""Run `speckle_runner.studies.tables`. Pass --help for its options."""

import sys

from speckle_runner.studies.tables import main

sys.exit(main())
