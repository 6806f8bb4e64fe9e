"""Builds the C++ machine on first use, and runs a decoded kernel on it."""

import ctypes
import functools
import hashlib
import os
import subprocess
import threading
from pathlib import Path

import numpy as np
import triton

from .decode import Program

APPROXIMATIONS = ("rounded", "high", "low", "mixed")
FLAGS = "-std=c++20 -O2 -march=native -ffp-contract=off -fno-math-errno -fno-strict-aliasing"
_one_at_a_time = threading.Lock()


class KernelFault(RuntimeError):
    """The kernel did something that is illegal or undefined on a GPU."""


class _Launch(ctypes.Structure):
    _fields_ = (
        ("arrays", ctypes.c_void_p * 4),
        ("sizes", ctypes.c_int64 * 6),
        ("grid", ctypes.c_int64 * 3),
        ("approximation", ctypes.c_int64),
        ("twice", ctypes.c_int64),
        ("failed_at", ctypes.c_int64),
        ("message", ctypes.c_char * 512),
    )


@functools.cache
def library() -> ctypes.CDLL:
    here = Path(__file__).parent
    sources = sorted(here.glob("*.cpp"))
    text = b"".join(path.read_bytes() for path in (*sources, here / "machine.h")) + FLAGS.encode()
    folder = Path(triton.knobs.cache.dir) / "ptxsim"
    built = folder / f"{hashlib.sha256(text).hexdigest()[:16]}.so"
    if not built.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        command = [os.environ.get("CXX", "g++"), *FLAGS.split(), "-shared", "-fPIC", *sources]
        subprocess.run([*command, "-o", partial], check=True)
        partial.rename(built)
    loaded = ctypes.CDLL(str(built))
    loaded.run.restype = ctypes.c_bool
    return loaded


def run(
    program: Program,
    grid: tuple[int, int, int],
    warps: int,
    shared_bytes: int,
    parameters: list[bytes],
    regions: list[tuple[int, int]],
    approximation: str,
    twice: bool,
) -> None:
    if [len(value) for value in parameters] != program.parameter_sizes:
        raise KernelFault(f"{program.name}: the arguments do not fit its parameters")
    slots = np.frombuffer(b"".join(value.ljust(8, b"\0") for value in parameters), np.uint64)
    arrays = (program.code, program.literals, np.array(regions, np.uint64), slots)
    launch = _Launch(
        tuple(array.ctypes.data for array in arrays),
        (program.registers, len(program.literals), len(regions), slots.nbytes, shared_bytes, warps),
        grid,
        APPROXIMATIONS.index(approximation),
        twice,
    )
    with _one_at_a_time:
        finished = library().run(ctypes.byref(launch))
    if not finished:
        where = f", at {program.origins[launch.failed_at]}" if launch.failed_at >= 0 else ""
        raise KernelFault(f"{program.name}: {launch.message.decode()}{where}")
