"""The CPU back end: numba kernels with explicit vectors, on torch's threads."""

from ..front import Front
from . import cross_entropy, divergence
from .loss_settings import may_stream
from .updates import adam, descend, hold, momentum, sum_of_squares

_front = Front(cross_entropy.prepare, divergence.prepare, may_stream)
loss_forward = _front.loss_forward
loss_backward = _front.loss_backward
divergence_forward = _front.divergence_forward
divergence_backward = _front.divergence_backward

__all__ = [
    "adam",
    "descend",
    "divergence_backward",
    "divergence_forward",
    "hold",
    "loss_backward",
    "loss_forward",
    "momentum",
    "sum_of_squares",
]
