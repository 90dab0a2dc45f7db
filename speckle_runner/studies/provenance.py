"""The hardware and the software versions that are published with a measurement."""

import platform
import subprocess
from pathlib import Path

import psutil
import torch

from speckle_runner.runtime.devices import describe_device


def describe_environment(device: torch.device) -> str:
    """Return the processor, `device`, the version of PyTorch and the commit."""
    return (
        f"{describe_hardware()}; {describe_device(device)}; "
        f"PyTorch {torch.__version__}; commit {get_commit()}"
    )


def get_commit() -> str:
    """Return the Git commit of the working directory, to publish with a measurement."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=10"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def describe_hardware() -> str:
    """Return the processor model and its core count."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {psutil.cpu_count()} cores"
