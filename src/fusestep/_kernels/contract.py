"""What every back end computes. Nothing here knows a framework's name.

With t the target (an index is a one-hot row), c the class weight and r the row weight:

    z = softcap * tanh(logit_scale * x / softcap)
    L = log_softmax(max(z - max(z), floor))          p = exp(L)
    q = c * (target_scale * t + smoothing / classes) m = 1 if unit_mass else sum(q)
    row loss = r * (-sum(q * L) + z_loss * logsumexp(z)^2)
    dz = upstream / divisor * r * ((m + 2 * z_loss * logsumexp(z)) * p - q)

An ignored row has loss 0 and gradient 0, whatever its logits hold. A mean divides by the sum of
r * c[label] over the other rows (of r, for a dense target).

Callers check shapes, dtypes and devices. Back ends check label values.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)


def working_dtype(stored: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic on values stored as `stored`."""
    return torch.float64 if stored is torch.float64 else torch.float32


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


class ExtraGradient(NamedTuple):
    """Adds p * (level + tilt * (z - max(z))) to dz, for an index target with no smoothing.

    The gradients of logsumexp and of the entropy have that form. Both hold a number a row,
    contiguous and in the working dtype.
    """

    level: Tensor
    tilt: Tensor | None = None


class LogitTransform(NamedTuple):
    """y = softcap * tanh(logit_scale * x / softcap)"""

    logit_scale: float = 1.0
    softcap: float | None = None


class DivergenceSpec(NamedTuple):
    """With S and T the student's and the teacher's softmax(y / temperature), a row's divergence is

        KL(T, S) if beta is 0            KL(S, T) if beta is 1
        beta * KL(T, M) + (1 - beta) * KL(S, M) otherwise, where M = beta * T + (1 - beta) * S

    Its `LossInputs` have the classes last. The target is the teacher's logits, and a row whose
    weight is 0 is ignored; other weights are 1.

    So that nothing cancels when S is close to T, it is summed from terms that are never negative.
    Each is max(S, T) times a function of log(S / T), and that comes from the logits' difference.
    The log ratios of a row share a rounding error, which sum(S - T) measures and removes.

    The student's y has the gradient gradient_scale * (pull - S * sum(pull)), where pull is S - T if
    beta is 0, S * log(S / T) if beta is 1, and otherwise S * log(S / M).
    """

    beta: float
    temperature: float = 1.0
    student: LogitTransform = LogitTransform()
    teacher: LogitTransform = LogitTransform()

    @property
    def kind(self) -> str:
        return "forward" if self.beta == 0 else "reverse" if self.beta == 1 else "mixed"

    @property
    def curvature(self) -> float:
        """Close to agreement, a row's divergence is this times var(log(S / T)) / 2."""
        return self.beta * (1 - self.beta) or 1.0

    @property
    def gradient_scale(self) -> float:
        return (1 - self.beta or 1.0) / self.temperature


class DivergenceRow(NamedTuple):
    """What forward saves, as the rows of one tensor. `top` and `rest` are as in `LossOutputs`."""

    student_top: Any  # of y
    teacher_top: Any
    student_rest: Any
    teacher_rest: Any
    shift: Any  # log(1 + student_rest) - log(1 + teacher_rest)
    pull: Any  # its sum
    pull_below: Any  # the same without the student's top classes, which a confident row needs


class DivergenceOutputs(NamedTuple):
    """In the working dtype. The first two have the rows' shape, and are 0 in ignored rows."""

    divergence: Tensor
    entropy: Tensor  # of S
    saved: Tensor


class AdamSpec(NamedTuple):
    """One update, with t the step's number (the first is 1):

    g = grad * grad_factor * (-1 if maximize else 1) + l2 * w
    m = beta1 * m + (1 - beta1) * g          v = beta2 * v + (1 - beta2) * g^2
    A = 1 - beta1^t                          B = 1 - beta2^t
    u = lr * sqrt(B) / A * m / (sqrt(v) + eps * (1 if raw_eps else sqrt(B)))
    delta = -u - lr * weight_decay * (w - u if decay_after else w)

    An infinite weight does not decay, so it stays infinite.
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
    step: int | None = None  # t for every tensor; None advances each one's own count
    seed: int | None = None  # if given, what is stored in bfloat16 or bytes is rounded at random
    follow_rounded: bool = False  # w restarts from its rounded copy wherever that has changed
    write_weight: bool = True  # and its rounded copy
    write_delta: bool = False  # over the gradient


# Moments in bytes. A code is a small float with 3 bits of mantissa. Its exponent plus its block's
# scale is a float32 exponent, and the scale is the least that holds the block's largest code.
#
#   first moment   a sign and 4 bits of exponent, of which 0 is for subnormals, as in IEEE formats
#   second moment  5 bits of exponent, and no subnormals: what is too small becomes the block's
#                  least value and not 0, after which that element's step would have no bound
#
# Codes are rounded at random, since a second moment moves by far less than a code at each step.
BLOCK = 32
FIRST_TOP, SECOND_TOP = 15, 31  # the highest exponents
LEAST_FIRST_SCALE = 4  # the least code is then a normal float32: subnormal ones are slow
QUIET_NAN = 0x7FC00000
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class AdamTensors(NamedTuple):
    """Of one update. All but the last two have one shape, are dense, and order elements alike.

    With `low_bits`, the bfloat16 weight stands for the float32 whose bits are (its own << 16) +
    low_bits, or for itself if that is a NaN. So it is that float32 rounded, with ties away from 0.

    With `scales`, the moments are codes, as above, and all the tensors are contiguous. The
    weight is rows of `width` elements, and each row is blocks, of which the last may be short.
    """

    weight: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor | None = None  # AMSGrad
    rounded: Tensor | None = None  # the weight, rounded to 16 bits
    low_bits: Tensor | None = None  # int16
    scales: Tensor | None = None  # uint8: (the axes that number the rows, blocks, moments)
    step: Tensor | None = None  # 0-D float32: the steps taken so far


class AdamDtypes(NamedTuple):
    weight: torch.dtype
    grad: torch.dtype
    exp_avg: torch.dtype
    exp_avg_sq: torch.dtype
    max_exp_avg_sq: torch.dtype | None = None
    rounded: torch.dtype | None = None
    low_bits: torch.dtype | None = None
    scales: torch.dtype | None = None


class AdamEntry(NamedTuple):
    """`AdamTensors` as a row of int64: their addresses, or 0 for those that are absent."""

    numel: int
    weight: int = 0
    grad: int = 0
    exp_avg: int = 0
    exp_avg_sq: int = 0
    max_exp_avg_sq: int = 0
    rounded: int = 0
    low_bits: int = 0
    scales: int = 0
    step: int = 0
    width: int = 0  # without scales, there is one row
    # With the seed and t these key the rounding noise.
    stream: int = 0
    first_element: int = 0


class AdamBatch(NamedTuple):
    """Updates with one device and one set of dtypes."""

    device: torch.device
    dtypes: AdamDtypes
    table: np.ndarray  # an `AdamEntry` for each
    tensors: Iterable[AdamTensors]  # made on demand, since kernels need only the table


class Backend(Protocol):
    """A package with these functions. Wide is float64, on a device that has it."""

    def loss_forward(
        self,
        inputs: LossInputs,
        spec: LossSpec,
        normalizer: Tensor | None = None,
        *,
        stats: bool = False,
        log_prob: bool = False,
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
        extra: ExtraGradient | None = None,
    ) -> Tensor:
        """The gradient of the logits. Without `saved`, `inputs.logits` holds L itself.

        `upstream` is contiguous, in the working dtype, and has one element or one a row.
        `inplace` allows the result to overwrite the logits, if they do not overlap themselves.
        """

    def divergence_forward(self, inputs: LossInputs, spec: DivergenceSpec) -> DivergenceOutputs:
        """The student's dtype sets the working one."""

    def divergence_backward(
        self,
        inputs: LossInputs,
        spec: DivergenceSpec,
        saved: Tensor,
        upstream: Tensor,
        *,
        inplace: bool = False,
    ) -> Tensor:
        """The gradient of the student's logits. `upstream` has one element a row."""

    def adam(
        self, batch: AdamBatch, spec: AdamSpec, grad_factor: Tensor | None, skip: Tensor | None
    ) -> None:
        """Update a batch, unless `skip` (0-D bool) is set. `grad_factor` is 0-D, and wide."""

    def sum_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """0-D and wide, over dense tensors of one dtype; not finite if any element is not."""
