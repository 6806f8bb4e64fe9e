"""What every back end computes. Nothing here knows a framework's name.

With t the target (an index is a one-hot row), c the class weight and r the row weight:

    z = softcap * tanh(logit_scale * x / softcap)
    L = log_softmax(max(z - max(z), floor))          p = exp(L)
    q = c * (target_scale * t + target_shift)        m = 1 if unit_mass else sum(q)
    row loss = r * (-sum(q * L) + z_loss * logsumexp(z)^2)
    dz = upstream / divisor * r * ((m + 2 * z_loss * logsumexp(z)) * p - q)

An ignored row has loss 0 and gradient 0, whatever its logits hold. A mean divides by the sum of
r * c[label] over the other rows (of r, for a dense target).

Callers check shapes, dtypes and devices. Back ends check label values.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .tensor_list import AdamBatch, Located

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)


def working_dtype(stored: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic on values stored as `stored`."""
    return torch.float64 if stored is torch.float64 else torch.float32


def row_shape(shape: Sequence[int], dim: int) -> tuple[int, ...]:
    """The shape of logits without their class axis."""
    return (*shape[:dim], *shape[dim + 1 :])


class LossSpec(NamedTuple):
    dim: int  # the class axis, not negative
    reduction: str = "mean"
    ignore_index: int | None = None
    target_scale: float = 1.0
    target_shift: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    floor: float | None = None
    unit_mass: bool = False
    # The logits may be a shard of the classes. Labels and class weights cover all of them.
    first_class: int = 0
    total_classes: int | None = None


class LossInputs(NamedTuple):
    """Rows are the logits' other axes in C order. All but the first two are contiguous."""

    logits: Tensor
    target: Tensor  # contiguous int64, one a row; or floating, with the logits' shape
    class_weight: Tensor | None = None  # working dtype
    row_weight: Tensor | None = None  # working dtype


class LossOutputs(NamedTuple):
    loss: Tensor  # working dtype; 0-D, or the rows' shape for reduction "none"
    # (3, rows), defined for rows that are not ignored (for all of them, if stats were asked for):
    #   top     max(z)
    #   rest    sum(exp(z - top)) - 1, kept apart from the 1 so that confident rows stay accurate
    #   spread  sum(q) without an index target's own term; defined if it can differ from 0
    saved: Tensor
    divisor: Tensor | None = None  # 0-D, for a mean
    entropy: Tensor | None = None
    argmax: Tensor | None = None
    log_prob: Tensor | None = None  # L, in the logits' dtype


class AdamSpec(NamedTuple):
    """One update, with t the step's number (the first is 1):

    g = grad * grad_factor * (-1 if maximize else 1) + l2 * w
    m = beta1 * m + (1 - beta1) * g          v = beta2 * v + (1 - beta2) * g^2
    A = 1 - beta1^t                          B = 1 - beta2^t
    u = lr * sqrt(B) / A * m / (sqrt(v) + eps * (1 if raw_eps else sqrt(B)))
    delta = -u - lr * weight_decay * (w - u if decay_after else w)
    """

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float = 0.0
    l2: float = 0.0
    maximize: bool = False
    bias_correction: bool = True  # without it A = B = 1
    raw_eps: bool = False
    decay_after: bool = False
    step: int | None = None  # t for every tensor; None advances each slot's own count
    seed: int | None = None  # if given, bfloat16 weights and moments are rounded at random
    mirror_wins: bool = False  # w restarts from the mirror wherever it does not round to it
    write_weight: bool = True  # and the mirror
    write_delta: bool = False  # over the gradient


class AdamSlot(NamedTuple):
    """The state of one tensor, all of it updated in place."""

    weight: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor | None = None  # AMSGrad
    mirror: Tensor | None = None  # the weight, rounded to 16 bits
    step: Tensor | None = None  # 0-D float32: the steps taken so far
    # With the seed and t these key the rounding noise.
    stream: int = 0
    first_element: int = 0


# Kept by a caller whose calls differ in nothing but their tensors' values and addresses. A back end
# may note in it what it worked out for the first.
Plans = dict[str, Any]


class Backend(Protocol):
    """A back end is a package with these four functions."""

    def loss_forward(
        self,
        inputs: LossInputs,
        spec: LossSpec,
        normalizer: Tensor | None = None,
        *,
        stats: bool = False,
        log_prob: bool = False,
        plans: Plans | None = None,
    ) -> LossOutputs:
        """`normalizer` (0-D, working dtype) replaces the mean's divisor."""

    def loss_backward(
        self,
        inputs: LossInputs,
        spec: LossSpec,
        saved: Tensor | None,
        upstream: Tensor,
        divisor: Tensor | None,
        *,
        inplace: bool = False,
        plans: Plans | None = None,
    ) -> Tensor:
        """The gradient of the logits. Without `saved`, `inputs.logits` holds L itself.

        `upstream` is contiguous, in the working dtype, and has one element or one a row.
        `inplace` allows the result to overwrite the logits, if they do not overlap themselves.
        """

    def adam(
        self,
        batch: "AdamBatch",
        grads: "Located",
        spec: AdamSpec,
        grad_factor: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        """Update a batch, unless `skip` (0-D bool) is set. `grad_factor` is 0-D float64."""

    def sum_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """0-D float64, over dense tensors of one dtype; not finite if any element is not."""
