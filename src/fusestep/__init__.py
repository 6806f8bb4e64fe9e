"""Fused softmax losses and mixed-precision Adam and Muon for PyTorch."""

import importlib
from types import ModuleType

from ._kernels.tensors.pages import release_buffers, set_buffer_limit
from .loss import (
    CrossEntropyLoss,
    Head,
    LinearCrossEntropyLoss,
    LossStats,
    Scores,
    Terms,
    TopK,
    cross_entropy,
    divergence,
    linear_cross_entropy,
    linear_divergence,
    linear_log_probs,
    linear_top_k,
    log_probs,
)
from .optim import Adam, AdamW, Muon, muon_groups

__version__ = "0.4.0"
__all__ = [
    "Adam",
    "AdamW",
    "CrossEntropyLoss",
    "Head",
    "LinearCrossEntropyLoss",
    "LossStats",
    "Muon",
    "Scores",
    "Terms",
    "TopK",
    "cross_entropy",
    "divergence",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "linear_top_k",
    "log_probs",
    "muon_groups",
    "release_buffers",
    "set_buffer_limit",
]


def __getattr__(name: str) -> ModuleType:
    """`fusestep.ort`, `.paddle` and `.hf` are imported on first use."""
    if name in ("ort", "paddle", "hf"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
