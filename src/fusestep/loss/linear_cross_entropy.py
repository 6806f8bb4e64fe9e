"""`linear_cross_entropy` and its module."""

import math
from typing import Any, Literal, Unpack, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from .._dtensor import is_dtensor
from .calls.arguments import check_tensor, checked_tensors, loss_spec
from .calls.entry_points import CROSS_ENTROPY
from .cross_entropy import SharedOptions, call_options, cross_entropy
from .head import Head, check_gemm_options, checked_operands, checked_options
from .linear.operands import LinearTensors, blank_logits
from .rows.cross_entropy import CrossEntropy
from .sharded.dtensors import sharded_linear
from .sharded.gathering import gathered_for
from .stats import LossStats, with_stats


class _Options(SharedOptions, total=False):
    linear_bias: Tensor | None
    weight: Tensor | None
    ignore_index: int | None
    max_scratch_bytes: int | None
    gemm_dtype: torch.dtype | None


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor | Head,
    target: Tensor,
    *,
    return_stats: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor | Head,
    target: Tensor,
    *,
    return_stats: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, LossStats]: ...


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor | Head,
    target: Tensor,
    *,
    return_stats: bool,
    **options: Unpack[_Options],
) -> Tensor | tuple[Tensor, LossStats]: ...


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor | Head,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    max_scratch_bytes: int | None = None,
    gemm_dtype: torch.dtype | None = None,
    sample_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, LossStats]:
    """`cross_entropy(F.linear(input, linear_weight, linear_bias), target, dim=-1)`, in chunks.

    The logits exist whole only if they are smaller than the head's gradient, and ignored rows cost
    nothing. Options not listed here are `cross_entropy`'s.

    Args:
        input: (..., features). It may be 16-bit while `linear_weight` is float32.
        linear_weight: (classes, features). torch's (classes, d1, ..., features) is accepted, but
            takes whole logits. A `Head` also gives `linear_bias`, `logit_scale` and `softcap`.
        target: Labels (...), or probabilities (..., classes). With input on a GPU, labels may stay
            on the CPU; only then can ignored rows be skipped there without a synchronisation.
        linear_bias: (classes,).
        ignore_index: None means -100.
        max_scratch_bytes: Bounds the memory used beyond the gradients and their float32
            accumulators. The default is 100 MiB on a CPU and 1 GiB elsewhere.
        gemm_dtype: Of the GEMMs' operands and the logits. None is autocast's dtype, or else the
            wider operand's; but on a CPU, 16-bit ones widen to float32 unless they are bfloat16
            and the processor multiplies that in hardware.

    Examples:
        >>> hidden, head = torch.ones(2, 4), torch.zeros(10, 4)
        >>> linear_cross_entropy(hidden, head, torch.tensor([3, -100]))
        tensor(2.3026)
    """
    head = _one_head(linear_weight, linear_bias, logit_scale, softcap)
    head, target, weight, sample_weight, normalizer = gathered_for(
        input, head, target, weight, sample_weight, normalizer
    )
    logit_scale = head.logit_scale
    softcap = head.softcap
    operands = checked_operands(input, head, ("input", "linear_weight", "linear_bias"))
    options = checked_options([operands], max_scratch_bytes, gemm_dtype)
    ignore_index = -100 if ignore_index is None else ignore_index
    axis = input.ndim - 1
    if operands.parts[0].ndim > 2:
        return cross_entropy(
            _whole_logits(input, operands.parts[0], operands.bias, options.dtype),
            target,
            weight,
            dim=axis,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            sample_weight=sample_weight,
            normalizer=normalizer,
            logit_scale=logit_scale,
            softcap=softcap,
            z_loss=z_loss,
            return_stats=return_stats,
        )

    spec = loss_spec(axis, ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    logits = blank_logits(operands, options.dtype)
    host_labels = isinstance(target, Tensor) and target.is_cpu and not target.is_floating_point()
    others = checked_tensors(logits, spec, target, weight, sample_weight, normalizer, host_labels)
    run = sharded_linear if is_dtensor(input) else CROSS_ENTROPY.on_heads
    loss = CrossEntropy(spec, bool(return_stats))
    return with_stats(run(loss, LinearTensors([operands], others), options))


def _one_head(given: Tensor | Head, bias: Any, logit_scale: Any, softcap: Any) -> Head:
    if not isinstance(given, Head):
        check_tensor("linear_weight", given)
        return Head(given, bias, logit_scale, softcap)
    if bias is not None or softcap is not None or logit_scale != 1:
        raise ValueError(
            "linear_weight is a Head: expected linear_bias, logit_scale and softcap in it, "
            "and not as keywords"
        )
    return given


def _whole_logits(input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    bias = None if bias is None else bias.flatten().to(dtype)
    with torch.autocast(input.device.type, enabled=False):
        logits = F.linear(input.to(dtype), weight.flatten(0, -2).to(dtype), bias)
    return logits.unflatten(-1, weight.shape[:-1])


class LinearCrossEntropyLoss(torch.nn.Module):
    """A linear head, `self.linear`, and its loss: `linear_cross_entropy` as a module.

    `sample_weight` and `normalizer` usually change with each batch, so a call may override them.

    Examples:
        >>> loss = LinearCrossEntropyLoss(in_features=8, num_classes=4)
        >>> loss(torch.zeros(3, 8), torch.tensor([0, 1, 2])).detach()  # log 4
        tensor(1.3863)
    """

    weight: Tensor | None
    sample_weight: Tensor | None
    gemm_dtype: torch.dtype | None = None  # which pickles of 0.1 lack

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        max_scratch_bytes: int | None = None,
        gemm_dtype: torch.dtype | None = None,
        sample_weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        return_stats: bool = False,
    ) -> None:
        super().__init__()
        ignored = -100 if ignore_index is None else ignore_index
        loss_spec(0, ignored, reduction, label_smoothing, logit_scale, softcap, z_loss)
        check_gemm_options(None, gemm_dtype)
        self.num_classes = num_classes
        self.out_features = tuple(out_features)
        outputs = num_classes * math.prod(out_features)
        self.linear = torch.nn.Linear(in_features, outputs, bias, device, dtype)
        self.register_buffer("weight", weight)
        self.register_buffer("sample_weight", sample_weight, persistent=False)
        self.reduction = reduction
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.max_scratch_bytes = max_scratch_bytes
        self.gemm_dtype = gemm_dtype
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
        head: Tensor = self.linear.weight
        bias: Tensor | None = self.linear.bias
        if self.out_features:
            shape = (self.num_classes, *self.out_features)
            head = head.unflatten(0, shape)
            bias = None if bias is None else bias.view(shape)
        return linear_cross_entropy(
            input,
            head,
            target,
            linear_bias=bias,
            weight=self.weight,
            max_scratch_bytes=self.max_scratch_bytes,
            gemm_dtype=self.gemm_dtype,
            **call_options(self, sample_weight, normalizer),
        )
