"""The wait policy of idle OpenMP threads."""

import os

# Tens of microseconds, which is about the cost of waking a thread and covers most gaps between two
# operations. GNU OpenMP's default of 300,000 occupies a core for milliseconds, and can starve the
# thread that is being waited for.
SPIN_COUNT = 1000


def limit_spin_count() -> None:
    """Shorten the busy-wait of idle threads, so that concurrent processes can share cores.

    This sets `GOMP_SPINCOUNT` for the whole process, unless that variable or `OMP_WAIT_POLICY` is
    already set. OpenMP reads it once, so call this before PyTorch is imported. The commands call
    it; library functions never do.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPIN_COUNT))
