"""The CPU back end: numba kernels with explicit vectors, on torch's threads."""

from ..front import Front
from . import cross_entropy, divergence
from .adam import adam, sum_of_squares
from .loss_settings import may_stream

_front = Front(cross_entropy.prepare, divergence.prepare, may_stream)
loss_forward, loss_backward = _front.loss_forward, _front.loss_backward
divergence_forward, divergence_backward = _front.divergence_forward, _front.divergence_backward

__all__ = [
    "adam",
    "divergence_backward",
    "divergence_forward",
    "loss_backward",
    "loss_forward",
    "sum_of_squares",
]
