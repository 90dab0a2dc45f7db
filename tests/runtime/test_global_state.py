"""Process-wide state: the commands tune it, and library calls leave it unchanged."""

import json
import os
import subprocess
import sys

import pytest
import torch

import speckle_runner as sr
from speckle_runner.runtime.devices import use_full_precision

TUNING_VARIABLES = ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "THP_MEM_ALLOC_ENABLE")
# Every call of `mallopt` through ctypes is preceded by this audit event.
PREAMBLE = """
import json, os, sys

symbols = []
sys.addaudithook(lambda event, args: event == "ctypes.dlsym" and symbols.append(args[1]))
"""
LIBRARY_CALLS = """
import numpy as np, torch

def get_state():
    return {
        "sys.path": list(sys.path),
        "environment": dict(os.environ),
        "mallopt": "mallopt" in symbols,
        "threads": [torch.get_num_threads(), torch.get_num_interop_threads()],
        "defaults": [str(torch.get_default_dtype()), str(torch.get_default_device())],
        "modes": [torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")],
        "precision": [torch.backends.fp32_precision, torch.backends.cuda.matmul.fp32_precision],
        "backends": [torch.backends.mkldnn.enabled, torch.backends.cudnn.benchmark],
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "random state": hash(torch.get_rng_state().numpy().tobytes()),
    }

before = get_state()
import speckle_runner as sr

image = np.linspace(0.2, 0.9, 1024).reshape(32, 32)
sr.reconstruct(sr.simulate(image, sr.Grmm(block=8)), "em")
sr.despeckle(sr.simulate(image, sr.Sar()), domain="amplitude")
sr.restore(sr.simulate(image, sr.Inpainting()), sr.Bcd(T=2, vartheta=1))
print(json.dumps([before, get_state(), list(sys.modules)]))
"""
TUNING_CALLS = """
import speckle_runner
from speckle_runner.runtime import limit_spin_count, tune_allocator

limit_spin_count()
tune_allocator()
print(json.dumps([dict(os.environ), "mallopt" in symbols, "torch" in sys.modules]))
"""


def run_python(source, variables=None):
    environment = {key: value for key, value in os.environ.items() if key not in TUNING_VARIABLES}
    command = [sys.executable, "-c", PREAMBLE + source]
    return json.loads(subprocess.check_output(command, env=environment | (variables or {})))


def test_library_calls_leave_global_state_unchanged_and_import_no_unused_library():
    before, after, modules = run_python(LIBRARY_CALLS)
    assert after == before
    assert not {"hydra", "matplotlib", "netCDF4", "xarray", "zarr"} & set(modules)


@pytest.mark.parametrize(
    ("variables", "spin_count", "huge_pages"),
    [
        ({}, "1000", "1"),
        ({"GOMP_SPINCOUNT": "7", "THP_MEM_ALLOC_ENABLE": "0"}, "7", "0"),
        ({"OMP_WAIT_POLICY": "active"}, None, "1"),
    ],
)
def test_tuning_respects_preset_variables_without_importing_torch(
    variables, spin_count, huge_pages
):
    environment, has_called_mallopt, has_imported_torch = run_python(TUNING_CALLS, variables)
    assert environment.get("GOMP_SPINCOUNT") == spin_count
    assert environment["THP_MEM_ALLOC_ENABLE"] == huge_pages
    assert has_called_mallopt == (sys.platform == "linux")
    assert not has_imported_torch


def test_results_are_independent_of_default_dtype_and_autocast(image):
    def reconstruct_image():
        measured = sr.simulate(torch.from_numpy(image[:16, :16]), sr.Ormm(block=16, L=10))
        return measured["y"], sr.reconstruct(measured, sr.DipM3(T=1))

    expected = reconstruct_image()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            actual = reconstruct_image()
            assert (torch.get_default_dtype(), torch.is_autocast_enabled("cpu")) == (
                torch.float64,
                True,
            )
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected)
    assert sr.simulate(torch.from_numpy(image), sr.Sar()).dtype == torch.float32


def test_matmul_precision_stays_inherited(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    with use_full_precision(torch.device("cpu")):
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    for precision in ("tf32", "ieee"):
        torch.backends.fp32_precision = precision
        assert torch.backends.cuda.matmul.fp32_precision == precision
