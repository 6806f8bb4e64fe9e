"""The losses: functions, modules and autograd."""

from .cross_entropy import CrossEntropyLoss, cross_entropy
from .divergence import divergence, linear_divergence
from .head import Head
from .linear_cross_entropy import LinearCrossEntropyLoss, linear_cross_entropy
from .log_probs import Scores, linear_log_probs, log_probs
from .stats import LossStats
from .top_k import TopK, linear_top_k

__all__ = [
    "CrossEntropyLoss",
    "Head",
    "LinearCrossEntropyLoss",
    "LossStats",
    "Scores",
    "TopK",
    "cross_entropy",
    "divergence",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "linear_top_k",
    "log_probs",
]
