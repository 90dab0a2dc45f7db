"""See `speckle_runner.studies.quality`, or pass --help."""

import sys

from speckle_runner.studies.quality import main

sys.exit(main())
