"""Paddle's cross-entropy on torch tensors, and as plain PyTorch source. See docs/paddle.md."""

from .convert import to_torch
from .functional import cross_entropy, softmax_with_cross_entropy

__all__ = ["cross_entropy", "softmax_with_cross_entropy", "to_torch"]
