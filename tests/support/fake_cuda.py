"""A simulated GPU, whose tensors are CPU tensors that report and enforce the device `cuda:0`."""

from contextlib import contextmanager, nullcontext
from threading import current_thread
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
MEMORY_BYTES = 2**34
PROPERTIES = {
    Tensor.device.__get__: GPU,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
}
# These accept a CPU tensor beside a GPU tensor that is their first argument.
MIXED_DEVICE_FUNCTIONS = {"__getitem__", "__setitem__", "index_put_", "tensor_split"}
DEVICE_AGNOSTIC_FUNCTIONS = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_simulated", False)


def transfer_tensor(tensor, to_gpu):
    if is_on_gpu(tensor) != to_gpu:
        tensor = tensor.clone()
        tensor.untyped_storage().is_simulated = to_gpu
    return tensor


def list_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


class DeviceMode(TorchFunctionMode):
    """Tracks the device of each storage, and raises the errors that CUDA raises."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "_parse_to" or name in DEVICE_AGNOSTIC_FUNCTIONS or func is torch.device:
            return func(*args, **kwargs)
        if func in PROPERTIES:
            return PROPERTIES[func] if is_on_gpu(args[0]) else func(*args)
        if name in ("to", "cpu", "cuda"):
            return self._convert_tensor(args[0], args[1:] if name == "to" else [name], kwargs)
        inputs = list_tensors((args, kwargs))
        has_gpu_input = any(map(is_on_gpu, inputs))
        device = kwargs.get("device")
        to_gpu = has_gpu_input if device is None else torch.device(device).type == "cuda"
        if to_gpu and getattr(kwargs.get("generator"), "device", None) == CPU:
            raise RuntimeError(f"{name} on the GPU received a CPU generator")
        if device is not None:
            result = func(*args, **kwargs | {"device": CPU})
            return transfer_tensor(result, to_gpu)
        if not has_gpu_input:
            return func(*args, **kwargs)
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("cannot convert a GPU tensor to NumPy")
        accepts_cpu = name in MIXED_DEVICE_FUNCTIONS or name.startswith("new_")
        is_first_checked = accepts_cpu or name.endswith("_as")
        if any(x.ndim and not is_on_gpu(x) for x in inputs[: 1 if is_first_checked else None]):
            raise RuntimeError(f"{name} received tensors on two devices")
        result = func(*args, **kwargs)
        for tensor in list_tensors(result):
            tensor.untyped_storage().is_simulated = True
        return result

    @staticmethod
    def _convert_tensor(tensor, args, kwargs):
        to_gpu, dtype = is_on_gpu(tensor), tensor.dtype
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                to_gpu, dtype = is_on_gpu(value), value.dtype
            elif isinstance(value, str | torch.device):
                to_gpu = torch.device(value).type == "cuda"
            elif isinstance(value, torch.dtype):
                dtype = value
        options = {key: kwargs[key] for key in ("copy", "memory_format") if key in kwargs}
        return transfer_tensor(tensor.to(dtype, **options), to_gpu)


class FakeGraph(TorchDispatchMode):
    """Records in-place operations without running them, and rejects all that allocate."""

    def capture_begin(self, capture_error_mode):
        self.operations = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.is_view:
            return func(*args, **kwargs)
        if not func._schema.is_mutable:
            raise RuntimeError(f"{func} is not permitted during a capture")
        self.operations.append((func, args, kwargs))
        return (list_tensors(kwargs) or [args[0]])[0] if func._schema.returns else None

    def replay(self):
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            for func, args, kwargs in self.operations:
                func(*args, **kwargs)


@contextmanager
def simulate_gpu():
    """Make `device="cuda"` available, and yield the GPU's mutable state."""
    state, owner = SimpleNamespace(free_bytes=MEMORY_BYTES), current_thread()
    mocks = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_name": lambda device: "simulated",
        "is_bf16_supported": lambda including_emulation=True: True,
        "mem_get_info": lambda device: (state.free_bytes, MEMORY_BYTES),
        "memory_reserved": lambda device: 0,
        "memory_allocated": lambda device: 0,
        "max_memory_allocated": lambda device: 0,
        "reset_peak_memory_stats": lambda device: None,
        "synchronize": lambda device: None,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "Stream": lambda device: SimpleNamespace(synchronize=lambda: None),
        "stream": lambda stream: nullcontext() if current_thread() is owner else DeviceMode(),
        "CUDAGraph": FakeGraph,
    }
    with patch.multiple(torch.cuda, **mocks), DeviceMode():
        yield state
