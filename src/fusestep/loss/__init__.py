"""The losses: functions, modules and autograd."""

import torch

from .cross_entropy import CrossEntropyLoss, cross_entropy
from .divergence import Terms, divergence, linear_divergence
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
    "Terms",
    "TopK",
    "cross_entropy",
    "divergence",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "linear_top_k",
    "log_probs",
]

# They are plain records of tensors and numbers, so `torch.load` may build them by default.
torch.serialization.add_safe_globals([Head, LossStats, Scores, Terms, TopK])
