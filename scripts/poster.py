"""See `speckle_runner.studies.poster`, or pass --help."""

import sys

from speckle_runner.studies.poster import main

sys.exit(main())
