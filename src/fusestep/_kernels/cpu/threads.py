"""Runs a kernel on torch's own OpenMP threads.

A kernel is serial code that claims blocks of work from a shared counter until none are left.
Blocks do not depend on the number of threads, so neither do results. A second pool, such as
numba's, would fight torch's for the cores, and would kill a forked child.
"""

import ctypes
import functools
import os
import struct
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, get_type_hints

import torch

from .build import Kernel

_FORKED_WITHOUT_EXEC = 0x40
_WORD = bytes(8)


def _started_by_fork() -> bool:
    try:
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        flags = int(after_name[6])
        return bool(flags & _FORKED_WITHOUT_EXEC)
    except (OSError, IndexError, ValueError):
        return False


# A forked child inherits its parent's pool but not the threads, and would wait for them for ever.
_forked = _started_by_fork()


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def thread_count() -> int:
    return 1 if _forked else torch.get_num_threads()


@functools.cache
def _openmp_parallel() -> Callable[..., None] | None:
    try:
        parallel = ctypes.CDLL(None).GOMP_parallel
    except (AttributeError, OSError, TypeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


@functools.cache
def _fallback_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fusestep")


def record_format(kind: type) -> str:
    """Of a NamedTuple of ints, floats and flat tuples of them: a `struct` code for each word."""
    codes: dict[type, str] = {int: "q", float: "d"}
    return codes.get(kind) or "".join(map(record_format, get_type_hints(kind).values()))


@functools.cache
def _packer(kind: type) -> Callable[..., bytes]:
    return struct.Struct(record_format(kind)).pack


def pack(record: tuple[Any, ...]) -> bytes:
    """As a kernel's `read_record` expects it."""
    words = [word for field in record for word in (field if isinstance(field, tuple) else (field,))]
    return _packer(type(record))(*words)


def launch(kernel: Kernel, job: bytes, blocks: int, results: int = 0) -> "array[float]":
    """Run `blocks` blocks of a packed job. Gives the memory whose address the kernel got.

    That holds the block counter, the job, and last the `results` words, which start as zeros.
    """
    memory = array("d", _WORD + job + _WORD * results)
    address = memory.buffer_info()[0]
    if blocks < 2 or thread_count() == 1:
        kernel.call(address)
    elif parallel := _openmp_parallel():
        # The whole team starts: libgomp would end the spare threads of a smaller one.
        parallel(kernel.address, address, thread_count(), 0)
    else:
        # Helpers hold `memory`, so that it outlives them even if the wait is interrupted.
        spare = min(blocks, thread_count()) - 1
        helpers = [_fallback_pool().submit(_run, kernel, memory) for _ in range(spare)]
        kernel.call(address)
        for helper in helpers:
            helper.result()
    return memory


def _run(kernel: Kernel, memory: "array[float]") -> None:
    kernel.call(memory.buffer_info()[0])
