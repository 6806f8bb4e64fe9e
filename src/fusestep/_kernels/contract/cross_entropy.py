"""The cross-entropy of a row of logits.

With t the target (an index is a one-hot row), c the class weight and r the row weight:

    z = softcap * tanh(logit_scale * x / softcap) / temperature
    L = log_softmax(max(z - max(z), floor))          p = exp(L)
    q = c * (target_scale * t + smoothing / classes) m = 1 if unit_mass else sum(q)
    row loss = r * (-sum(q * L) + z_loss * logsumexp(z)^2)
    dz = upstream / divisor * r * ((m + 2 * z_loss * logsumexp(z)) * p - q)

An ignored row has loss 0 and gradient 0, whatever its logits hold. A mean divides by the sum of
r * c[label] over the other rows (of r, for a dense target).

Callers check shapes, dtypes and devices. Back ends check label values.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


def row_shape(shape: Sequence[int], dim: int) -> tuple[int, ...]:
    """The shape of logits without their class axis."""
    sizes = tuple(shape)
    return sizes[:dim] + sizes[dim + 1 :]


class LossSpec(NamedTuple):
    dim: int  # the class axis, not negative
    reduction: str = "mean"
    ignore_index: int | None = None
    target_scale: float = 1.0
    smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    floor: float | None = None
    unit_mass: bool = False
    # The logits may be a shard of the classes. Labels and class weights cover all of them.
    first_class: int = 0
    total_classes: int | None = None

    def target_shift(self, classes: int) -> float:
        """Each class's share of the smoothing, for logits that hold `classes` of them."""
        return self.smoothing and self.smoothing / max(self.total_classes or classes, 1)


class LossInputs(NamedTuple):
    """Rows are the logits' other axes in C order. All but the first two are contiguous."""

    logits: Tensor
    target: Tensor  # contiguous int64, one a row; or floating, with the logits' shape
    class_weight: Tensor | None = None  # working dtype
    row_weight: Tensor | None = None  # working dtype
    temperature: Tensor | None = None  # working dtype, one a row, above 0


class LossOutputs(NamedTuple):
    loss: Tensor  # working dtype; 0-D, or the rows' shape for reduction "none"
    # (3, rows), defined for rows that are not ignored (for all of them, if stats were asked for):
    #   top        max(z). Without stats or a floor it may be up to 0.5 lower, if the next is >= 1
    #   sumexp_m1  sum(exp(z - top)) - 1. Without the 1, confident rows stay accurate
    #   soft_mass  sum(q) without an index target's own term; defined if it can differ from 0
    saved: Tensor
    divisor: Tensor | None = None  # 0-D, for a mean
    entropy: Tensor | None = None
    argmax: Tensor | None = None
    log_prob: Tensor | None = None  # L, in the logits' dtype


class ExtraGradient(NamedTuple):
    """Adds p * (extra_intercept + extra_slope * (z - max(z))) to dz.

    The gradients of logsumexp and of the entropy have that form. It is for an index target with no
    smoothing. Each field holds a number a row, contiguous and in the working dtype.
    """

    extra_intercept: Tensor
    extra_slope: Tensor | None = None
