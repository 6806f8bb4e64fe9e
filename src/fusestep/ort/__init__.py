"""ONNX Runtime's training operators, on NumPy arrays or torch tensors. See docs/onnxruntime.md."""

from . import training
from .adam import AdamOutputs, adam_optimizer
from .cross_entropy import (
    softmax_cross_entropy,
    softmax_cross_entropy_grad,
    sparse_softmax_cross_entropy,
    sparse_softmax_cross_entropy_grad,
)
from .session import Session

__all__ = [
    "AdamOutputs",
    "Session",
    "adam_optimizer",
    "softmax_cross_entropy",
    "softmax_cross_entropy_grad",
    "sparse_softmax_cross_entropy",
    "sparse_softmax_cross_entropy_grad",
    "training",
]
