"""The reference back end: the contract in plain torch operations, for any device."""

from .adam import adam
from .cross_entropy import differentiable_loss, loss_backward, loss_forward
from .divergence import differentiable_divergence, divergence_backward, divergence_forward
from .muon import descend, momentum
from .scores import differentiable_scores
from .storage import hold
from .sums import sum_of_squares

__all__ = [
    "adam",
    "descend",
    "differentiable_divergence",
    "differentiable_loss",
    "differentiable_scores",
    "divergence_backward",
    "divergence_forward",
    "hold",
    "loss_backward",
    "loss_forward",
    "momentum",
    "sum_of_squares",
]
