"""Reads where each tensor of a list lies, through torch's stable C interface.

Asking in Python takes longer than Adam's update of a small tensor; this takes a fifth of that.
"""

import ctypes
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .build import kernel
from .jobs import SurveyJob, TensorFacts, TensorQueries
from .threads import launch, pack

_FACTS = np.dtype([(field, np.int64) for field in TensorFacts._fields])


@functools.cache
def _queries() -> TensorQueries:
    # Elsewhere, a search of the extension module goes on into the libraries that it needs.
    on_windows = Path(torch.__file__).with_name("lib") / "torch_cpu.dll"
    library = ctypes.CDLL(str(on_windows) if sys.platform == "win32" else torch._C.__file__)
    functions = (getattr(library, f"aoti_torch_get_{name}") for name in TensorQueries._fields)
    return TensorQueries(*(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions))


@functools.cache
def _objects_hold_handles() -> bool:
    """Whether a Python tensor keeps its C++ tensor right after the object header."""
    probe = torch.empty(0, device="cpu")
    return ctypes.c_void_p.from_address(id(probe) + object.__basicsize__).value == probe._cdata


class Survey:
    """Of strided tensors. It follows them through `.data =`, `set_` and `swap_tensors`."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._handles = np.fromiter(map(id, tensors), np.int64, len(tensors)) + object.__basicsize__

    def facts(self) -> np.ndarray:
        """A record with the fields of `TensorFacts` for each tensor, as it is now."""
        handles, count = self._handles, len(self._tensors)
        if not _objects_hold_handles():  # a handle is the address of a pointer to the tensor
            pointers = np.array([tensor._cdata for tensor in self._tensors], dtype=np.int64)
            handles = pointers.ctypes.data + pointers.itemsize * np.arange(count, dtype=np.int64)
        facts = np.empty(count, _FACTS)
        job = SurveyJob(_queries(), handles.ctypes.data, facts.ctypes.data, count)
        # On one thread: records that another core has read are slow for this one to write next.
        launch(kernel("survey"), pack(job), 1)
        return facts
