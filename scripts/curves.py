"""Run `speckle_runner.studies.curves`. Pass --help for its options."""

import sys

from speckle_runner.studies.curves import main

# Worker processes import this module.
if __name__ == "__main__":
    sys.exit(main())
