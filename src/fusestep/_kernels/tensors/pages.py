"""Huge pages for large outputs. Faulting in 4 KiB pages costs more than computing a gradient."""

import ctypes
import sys

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14

_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def fresh_like(model: Tensor) -> Tensor:
    return with_huge_pages(torch.empty_like(model))


def with_huge_pages(fresh: Tensor) -> Tensor:
    """Advise the system about a dense tensor that is about to be written for the first time."""
    if type(fresh) is Tensor and fresh.nbytes >= 2 * HUGE_PAGE and fresh.is_cpu and _madvise:
        start = -(-fresh.data_ptr() // HUGE_PAGE) * HUGE_PAGE
        stop = (fresh.data_ptr() + fresh.nbytes) // HUGE_PAGE * HUGE_PAGE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), _MADV_HUGEPAGE)
    return fresh
