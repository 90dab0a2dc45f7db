"""Run `speckle_runner.studies.figures`. Pass --help for its options."""

import sys

from speckle_runner.studies.figures import main

sys.exit(main())
