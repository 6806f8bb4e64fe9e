"""Memory for large CPU results. Fresh pages cost as much as a kernel, so used ones are kept.

A region is lent to torch as a Python buffer, and comes back when torch lets go of that: once no
tensor, view or storage refers to it. The idle regions are in a dict that only single operations
change, so there is no lock for a finalizer or a fork to find held.

A tensor may be lent a region much larger than itself, and then be kept for long. So before the pool
takes fresh memory, it gives the system the spare pages of every region that is on loan.
"""

import contextlib
import ctypes
import math
import mmap
import os
import sys
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
DEFAULT_LIMIT = 1 << 30
LOOSEST_FIT = 8  # a region serves tensors down to this fraction of its capacity

_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None
_limit = DEFAULT_LIMIT
_idle: dict[int, "_Region"] = {}  # by id, the longest idle first
_loans: dict[int, weakref.finalize] = {}  # by the region's id


class _Region:
    def __init__(self, size: int) -> None:
        # Room to grow costs nothing until it is touched.
        self.capacity = 1 << (size - 1).bit_length()
        self.touched = 0
        self.memory = mmap.mmap(-1, self.capacity + HUGE_PAGE, access=mmap.ACCESS_COPY)
        self.start = -ctypes.addressof(ctypes.c_char.from_buffer(self.memory)) % HUGE_PAGE
        self.advise("MADV_HUGEPAGE", self.capacity)

    def advise(self, advice: str, size: int, offset: int = 0) -> None:
        with contextlib.suppress(AttributeError, OSError):  # not every system takes it
            self.memory.madvise(getattr(mmap, advice), self.start + offset, size)

    def shrink(self, size: int) -> int:
        """Give the pages after the first `size` bytes to the system. Returns their bytes."""
        kept = _rounded_up(size, mmap.PAGESIZE)
        spare = self.touched - kept
        self.touched = kept
        self.advise("MADV_DONTNEED", spare, kept)
        return spare


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def set_buffer_limit(max_bytes: int) -> int:
    """Bound the idle CPU memory that fusestep keeps for its next large results. 0 keeps none.

    Returns the previous limit, which is 1 GiB at first.

    Examples:
        >>> previous = set_buffer_limit(0)
        >>> set_buffer_limit(previous)
        0
    """
    global _limit
    if not isinstance(max_bytes, int) or max_bytes < 0:
        raise ValueError(f"max_bytes is {max_bytes!r}: expected an integer, at least 0")
    previous = _limit
    _limit = max_bytes
    _trim(_limit)
    _shrink_loans()
    return previous


def release_buffers() -> int:
    """Give the idle CPU memory that fusestep keeps back to the system. Returns its bytes.

    Examples:
        >>> _ = release_buffers()
        >>> release_buffers()
        0
    """
    return _trim(0) + _shrink_loans()


def _shrink_loans() -> int:
    released = 0
    for loan in _loans.copy().values():
        # While this holds the lease, the region cannot come back and go to a larger tensor.
        if details := loan.peek():
            lease, _, (region,), _ = details
            released += region.shrink(lease.nbytes)
    return released


def _trim(most: int) -> int:
    regions = list(_idle.copy().values())
    released = 0
    excess = sum(region.touched for region in regions) - most
    for region in regions:
        if released < excess and _idle.pop(id(region), None) is not None:
            released += region.touched
    return released


def _take(size: int) -> _Region:
    regions = _idle.copy().values()
    fitting = [region for region in regions if size <= region.capacity <= LOOSEST_FIT * size]
    # The fewest fresh pages, and then the least to spare.
    for region in sorted(fitting, key=lambda r: (max(size - r.touched, 0), r.touched)):
        if _idle.pop(id(region), None):
            return region
    for region in regions:
        if size // LOOSEST_FIT < region.capacity < size:  # outgrown
            _idle.pop(id(region), None)
    _shrink_loans()
    return _Region(size)


def _give_back(region: _Region) -> None:
    _loans.pop(id(region), None)
    region.advise("MADV_FREE", region.touched)  # the system may take it if memory runs short
    _idle[id(region)] = region
    _trim(_limit)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _pooled(form: Tensor) -> Tensor:
    """`form` is dense, on the meta device."""
    size = _rounded_up(form.nbytes, HUGE_PAGE)
    try:
        region = _take(size)
    except OSError:  # torch may yet find the memory, or else it says so in its usual way
        release_buffers()
        return torch.empty_like(form, device="cpu")
    region.touched = max(region.touched, size)
    lease = memoryview(region.memory)[region.start : region.start + form.nbytes]
    _loans[id(region)] = loan = weakref.finalize(lease, _give_back, region)
    loan.atexit = False
    flat = torch.frombuffer(lease, dtype=form.dtype)
    # Not a view, and no Python object for its storage: either would stop autograd adding in place.
    return flat.as_strided_(form.shape, form.stride())


def new_buffer(model: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`model.new_empty`, for a result that will soon be dropped."""
    size = math.prod(shape) * dtype.itemsize
    if size < HUGE_PAGE:
        return model.new_empty(shape, dtype=dtype)
    if size <= _limit and model.is_cpu:
        return _pooled(torch.empty(shape, dtype=dtype, device="meta"))
    return with_huge_pages(model.new_empty(shape, dtype=dtype))


def buffer_like(model: Tensor) -> Tensor:
    """`torch.empty_like`, for the same."""
    if (size := model.nbytes) < HUGE_PAGE:
        return torch.empty_like(model)
    if size <= _limit and model.is_cpu:
        return _pooled(torch.empty_like(model, device="meta"))
    return with_huge_pages(torch.empty_like(model))


def with_huge_pages(fresh: Tensor) -> Tensor:
    """Advise the system about a dense tensor that is about to be written for the first time."""
    if type(fresh) is Tensor and fresh.nbytes >= 2 * HUGE_PAGE and fresh.is_cpu and _madvise:
        start = _rounded_up(fresh.data_ptr(), HUGE_PAGE)
        stop = (fresh.data_ptr() + fresh.nbytes) // HUGE_PAGE * HUGE_PAGE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_HUGEPAGE)
    return fresh
