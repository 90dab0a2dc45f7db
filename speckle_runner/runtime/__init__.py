"""Devices, memory and threads.

Importing this package does not import PyTorch. Its modules for devices and tensors do, so their
names are not exported here.
"""

from speckle_runner.runtime.memory import require_memory, tune_allocator
from speckle_runner.runtime.threads import limit_spin_count

__all__ = ["limit_spin_count", "require_memory", "tune_allocator"]
