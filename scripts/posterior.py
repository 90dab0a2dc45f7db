"""Run `speckle_runner.studies.posterior`. Pass --help for its options."""

import sys

from speckle_runner.studies.posterior import main

sys.exit(main())
