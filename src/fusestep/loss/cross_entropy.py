"""`cross_entropy` and its module."""

from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from .._dtensor import any_dtensor
from .calls.arguments import check_floating, checked_tensors, class_axis, computed, loss_spec
from .calls.entry_points import CROSS_ENTROPY
from .rows.cross_entropy import CrossEntropy
from .sharded.dtensors import sharded
from .stats import LossStats, with_stats


class SharedOptions(TypedDict, total=False):
    """For type checkers: the keywords that both cross-entropies take."""

    reduction: str
    label_smoothing: float
    sample_weight: Tensor | None
    normalizer: float | Tensor | None
    logit_scale: float
    softcap: float | None
    z_loss: float


class _Options(SharedOptions, total=False):
    ignore_index: int
    dim: int | None
    inplace_backward: bool


@overload
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    return_stats: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    return_stats: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, LossStats]: ...


@overload
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    return_stats: bool,
    **options: Unpack[_Options],
) -> Tensor | tuple[Tensor, LossStats]: ...


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = None,
    inplace_backward: bool = False,
    sample_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, LossStats]:
    """Softmax cross-entropy, as `torch.nn.functional.cross_entropy` computes it, but fused.

    With z = softcap * tanh(logit_scale * input / softcap) and t the smoothed target, a row costs

        sample_weight * (-sum(weight * t * log_softmax(z)) + z_loss * logsumexp(z)^2)

    It differs from torch's in three ways. Options after `weight` are keywords, and torch's
    deprecated `size_average` and `reduce` are not among them. The loss of 16-bit logits is float32.
    And a class whose target is 0 adds 0, even if its logit is -inf.

    Args:
        input: Logits of any rank and strides: float32, float64, bfloat16 or float16.
        target: Integer labels (the input's shape without the class axis), or probabilities (the
            input's shape).
        weight: One weight a class.
        ignore_index: Rows with this label have loss 0 and gradient 0, and do not count in a mean.
        reduction: "mean", "sum" or "none". The mean divides by the sum of
            `sample_weight * weight[label]` (of `sample_weight`, for probabilities).
        label_smoothing: The share of the target that is spread evenly over the classes.
        dim: The class axis. None is torch's: 1, or 0 for a vector.
        inplace_backward: Let the gradient overwrite `input`. Saves its memory, but rules out a
            second backward, and any later use of `input`.
        sample_weight: One weight a row. An axis of size 1 broadcasts.
        normalizer: Replaces the mean's divisor, as for a batch split into micro-batches.
        logit_scale: Multiplies the logits.
        softcap: Squashes the scaled logits into (-softcap, softcap).
        z_loss: The weight of the penalty on logsumexp.
        return_stats: Also return each row's logsumexp, entropy and argmax.

    Returns:
        The loss; or `(loss, LossStats)` with `return_stats`.

    Examples:
        >>> logits = torch.tensor([[1.0, 2.0, 3.0], [1.0, 0.0, -1.0]])
        >>> cross_entropy(logits, torch.tensor([2, -100]))
        tensor(0.4076)
    """
    input = computed(input, "fusestep.cross_entropy")
    check_floating("input", input)
    axis = class_axis(dim, input.ndim)
    spec = loss_spec(axis, ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    tensors = (input, *checked_tensors(input, spec, target, weight, sample_weight, normalizer))
    run = sharded if any_dtensor(*tensors) else CROSS_ENTROPY.on_logits
    return with_stats(run(CrossEntropy(spec, bool(return_stats)), tensors, inplace_backward))


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on `cross_entropy`, with its options.

    `sample_weight` and `normalizer` usually change with each batch, so a call may override them.

    Examples:
        >>> CrossEntropyLoss(dim=-1)(torch.zeros(2, 3, 4), torch.ones(2, 3).long())  # log 4
        tensor(1.3863)
    """

    sample_weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        dim: int | None = None,
        inplace_backward: bool = False,
        sample_weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        return_stats: bool = False,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        loss_spec(0, ignore_index, self.reduction, label_smoothing, logit_scale, softcap, z_loss)
        self.register_buffer("sample_weight", sample_weight, persistent=False)
        self.dim = dim
        self.inplace_backward = inplace_backward
        self.normalizer = normalizer
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.z_loss = z_loss
        self.return_stats = return_stats

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        sample_weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Any:
        return cross_entropy(
            input,
            target,
            self.weight,
            dim=self.dim,
            inplace_backward=self.inplace_backward,
            **call_options(self, sample_weight, normalizer),
        )


def call_options(
    module: Any, sample_weight: Tensor | None, normalizer: float | Tensor | None
) -> dict[str, Any]:
    """The keyword arguments that both loss modules pass to their functions."""
    fixed = ("ignore_index", "reduction", "label_smoothing", "logit_scale", "softcap", "z_loss")
    return {
        **{name: getattr(module, name) for name in fixed},
        "sample_weight": module.sample_weight if sample_weight is None else sample_weight,
        "normalizer": module.normalizer if normalizer is None else normalizer,
        "return_stats": module.return_stats,
    }
