"""The kernel contract, and the choice of the back end that fulfils it."""

import functools
import importlib
import importlib.util
import os
import shutil
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import torch

from .contract import Backend

BACKENDS = ("cpu", "gpu", "reference")
_forced: str | None = None


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Send the whole process's work to one back end. For checks and tests."""
    global _forced
    previous = _forced
    _forced = name
    try:
        yield
    finally:
        _forced = previous


def backend_for(device: torch.device) -> Backend:
    return _resolve(device, _forced)


@functools.cache
def _resolve(device: torch.device, forced: str | None) -> Backend:
    name = forced or {"cpu": "cpu", "cuda": "gpu"}.get(device.type, "reference")
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"the cpu back end needs CPU tensors, got one on {device}")
    if name == "gpu" and not _triton_can_launch():
        name = "reference"
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


def missing_for_triton() -> str | None:
    """Why the GPU kernels cannot run, if they cannot."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    knobs = importlib.import_module("triton").knobs
    if knobs.build.impl or knobs.runtime.interpret:
        return None
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler (gcc, clang or $CC) for its launcher, and there is none"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's headers (python3-dev) for its launcher, and they are missing"
    return None


@functools.cache
def _triton_can_launch() -> bool:
    if missing := missing_for_triton():
        warnings.warn(
            f"{missing}, so fusestep runs CUDA tensors on plain torch operations: "
            "the results are the same, but slower",
            stacklevel=2,
        )
    return not missing
