"""Fused softmax cross-entropy and mixed-precision Adam for PyTorch."""

import importlib
from types import ModuleType

from ._kernels.tensors.pages import release_buffers, set_buffer_limit
from .loss import (
    CrossEntropyLoss,
    LinearCrossEntropyLoss,
    LossStats,
    cross_entropy,
    linear_cross_entropy,
)
from .optim import Adam, AdamW

__version__ = "0.1.0"
__all__ = [
    "Adam",
    "AdamW",
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "LossStats",
    "cross_entropy",
    "linear_cross_entropy",
    "release_buffers",
    "set_buffer_limit",
]


def __getattr__(name: str) -> ModuleType:
    """`fusestep.ort`, `.paddle` and `.hf` are imported on first use."""
    if name in ("ort", "paddle", "hf"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
