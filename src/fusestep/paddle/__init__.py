"""Paddle's cross-entropy on torch tensors, and as plain PyTorch source. See docs/paddle.md."""

from .convert import to_torch
from .functional import cross_entropy, softmax_with_cross_entropy
from .layer import CrossEntropyLoss

__all__ = ["CrossEntropyLoss", "cross_entropy", "softmax_with_cross_entropy", "to_torch"]
