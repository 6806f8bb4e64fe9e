"""The logit transform and a softmax over the last axis, accurate for confident rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..contract import LogitTransform, LossSpec
from .sums import sum_last


@dataclass  # torch 2.10 cannot compile the properties of a NamedTuple
class Softmax:
    top: Tensor
    sumexp_m1: Tensor
    depth: Tensor  # z - top

    @property
    def log_prob(self) -> Tensor:
        return self.depth - self.sumexp_m1.log1p()

    @property
    def logsumexp(self) -> Tensor:
        return self.top + self.sumexp_m1.log1p()

    @property
    def entropy(self) -> Tensor:
        return -sum_last(times(self.log_prob.exp(), self.log_prob))


def times(q: Tensor, x: Tensor) -> Tensor:
    """q * x, with 0 * -inf = 0."""
    return q * torch.where((q == 0) & x.isinf(), 0, x)


def transformed(x: Tensor, transform: LogitTransform | LossSpec) -> Tensor:
    scale = transform.logit_scale
    softcap = transform.softcap
    return x * scale if softcap is None else softcap * torch.tanh(x * (scale / softcap))


def over_temperature(z: Tensor, temperature: Tensor | None) -> Tensor:
    """An infinite logit is left as it is, or the temperature's gradient would be 0 * inf."""
    if temperature is None:
        return z
    return z.where(z.isinf(), z.masked_fill(z.isinf(), 0) / temperature)


def transform_slope(x: Tensor, transform: LogitTransform | LossSpec) -> Tensor | float:
    scale = transform.logit_scale
    softcap = transform.softcap
    return scale if softcap is None else scale / (x * (scale / softcap)).cosh().square()


def gradient_only(x: Tensor) -> Tensor:
    """Zeros, with the derivatives that `x` has where it is finite."""
    return x.nan_to_num() - x.detach().nan_to_num()


def depth_below(z: Tensor, top: Tensor, floor: float | None) -> Tensor:
    depth = z - top
    if floor is None:
        return depth
    # The floor changes the value and leaves the gradient alone.
    return torch.where(depth < floor, floor + gradient_only(depth), depth)


def softmax_of(z: Tensor, floor: float | None = None) -> Softmax:
    if z.shape[-1] == 0:
        zero = z.sum(-1, keepdim=True)
        return Softmax(zero, zero, z)
    top, peak = z.max(-1, keepdim=True)
    depth = depth_below(z, top, floor)
    is_peak = torch.arange(z.shape[-1], device=z.device) == peak
    # The peak's depth is the constant 0. Saying so keeps autograd from adding and removing a 1.
    depth = torch.where(is_peak, depth.detach(), depth)
    return Softmax(top, sum_last(torch.where(is_peak, depth, depth.exp())), depth)
