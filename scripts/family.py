"""See `speckle_runner.studies.family`, or pass --help."""

import sys

from speckle_runner.studies.family import main

sys.exit(main())
