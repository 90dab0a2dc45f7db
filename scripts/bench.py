"""See `speckle_runner.studies.bench`, or pass --help."""

import sys

from speckle_runner.studies.bench import main

sys.exit(main())
