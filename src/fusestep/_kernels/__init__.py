"""The kernel contract, and the choice of the back end that fulfils it."""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch

from .contract import Backend

BACKENDS = ("cpu", "gpu", "reference")
_forced: str | None = None


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Send the whole process's work to one back end. For checks and tests."""
    global _forced
    previous, _forced = _forced, name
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
    if name == "gpu" and not _triton_is_installed():
        name = "reference"
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


@functools.cache
def _triton_is_installed() -> bool:
    installed = importlib.util.find_spec("triton") is not None
    if not installed:
        warnings.warn(
            "Triton is not installed, so fusestep runs CUDA tensors on plain torch operations: "
            "the results are the same, but slower",
            stacklevel=2,
        )
    return installed
