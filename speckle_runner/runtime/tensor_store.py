"""Tensor storage that spills from a GPU to the host, and from there to disk."""

import tempfile
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from speckle_runner.runtime.devices import get_free_memory

# Larger stores move to an anonymous temporary file, which cannot outlive the process.
MAX_IN_MEMORY_BYTES = 2**24
# The GPU memory that is left to the networks and the solver, per element of a stored tensor.
RESERVED_BYTES_PER_ELEMENT = 2500


class SpooledTensorStore:
    """A mapping from keys to copies of tensors with the shape, dtype and device of `like`."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._gpu_tensors: dict[Hashable, Tensor] = {}
        self._slots: dict[Hashable, int] = {}
        self._file = tempfile.SpooledTemporaryFile(MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __setitem__(self, key: Hashable, values: Tensor) -> None:
        like = self._like
        if key in self._gpu_tensors or self._fits_on_gpu():
            self._gpu_tensors[key] = values.to(like, copy=True).reshape(like.shape)
            return
        self._file.seek(self._slots.setdefault(key, len(self._slots)) * like.nbytes)
        self._file.write(values.to("cpu", like.dtype).contiguous().numpy().data)

    def __getitem__(self, key: Hashable) -> Tensor:
        if key in self._gpu_tensors:
            return self._gpu_tensors[key].clone(memory_format=torch.contiguous_format)
        values = torch.empty(self._like.shape, dtype=self._like.dtype, device="cpu")
        self._file.seek(self._slots[key] * self._like.nbytes)
        self._file.readinto(values.numpy().data)
        return values.to(self._like.device)

    def _fits_on_gpu(self) -> bool:
        reserved_bytes = RESERVED_BYTES_PER_ELEMENT * self._like.numel()
        return self._like.is_cuda and get_free_memory(self._like.device) > reserved_bytes
