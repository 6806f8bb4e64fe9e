"""The CPU back end: numba kernels with explicit vectors, on torch's threads."""

from .adam import adam, sum_of_squares
from .cross_entropy import loss_backward, loss_forward
from .divergence import divergence_backward, divergence_forward

__all__ = [
    "adam",
    "divergence_backward",
    "divergence_forward",
    "loss_backward",
    "loss_forward",
    "sum_of_squares",
]
