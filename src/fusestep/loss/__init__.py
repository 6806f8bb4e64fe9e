"""Cross-entropy: functions, modules and autograd."""

from .cross_entropy import CrossEntropyLoss, cross_entropy
from .linear_cross_entropy import LinearCrossEntropyLoss, linear_cross_entropy
from .stats import LossStats

__all__ = [
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "LossStats",
    "cross_entropy",
    "linear_cross_entropy",
]
