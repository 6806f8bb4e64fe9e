"""Autograd for the linear loss.

For a mean or a sum, the gradients are known up to one factor as soon as a chunk's logits are, so
forward computes them: three GEMMs in all. Unreduced losses must wait for their upstream gradients,
and compute the logits a second time.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._kernels.contract import LossInputs, LossSpec, working_dtype
from .._kernels.memory import require_memory
from .dispatch import fused_loss
from .gradient import kernel_ready, needs_autograd
from .linear_chunks import Head, Wanted, run_chunks
from .modes import any_requires_grad, transformed
from .ops import SPEC_SCHEMA
from .row_weights import live_rows, mean_divisor, reduced
from .stats import LossStats, stats_of

_HEAD, _INPUTS, _SPEC = slice(0, 5), slice(5, 9), slice(12, None)


@torch.library.custom_op(
    "fusestep::linear_cross_entropy",
    mutates_args=(),
    schema="(Tensor weight, Tensor? bias, ScalarType dtype, int? max_scratch_bytes, str group, "
    "Tensor hidden, Tensor target, Tensor? class_weight, Tensor? row_weight, "
    f"Tensor? upstream, bool[] wanted, bool stats, {SPEC_SCHEMA}) -> Tensor[]",
)
def chunks_op(*args: Any) -> list[Tensor]:
    """`run_chunks`, with its results in one list."""
    head, inputs = Head(*args[_HEAD]), kernel_ready(LossInputs(*args[_INPUTS]))
    upstream, wanted, stats = args[9:12]
    require_memory("linear_weight", head.weight)
    if head.bias is not None:
        require_memory("linear_bias", head.bias)
    with torch.autocast(head.weight.device.type, enabled=False):
        losses, grads, row_stats = run_chunks(
            head, inputs, LossSpec(*args[_SPEC]), upstream, Wanted(*wanted), stats
        )
    return [losses, *grads, *row_stats]


@chunks_op.register_fake
def _(*args: Any) -> list[Tensor]:
    head, hidden, (wanted, stats) = Head(*args[_HEAD]), args[5], args[10:12]
    losses = hidden.new_empty(hidden.shape[0], dtype=working_dtype(head.dtype))
    shapes = (hidden.shape, head.weight.shape, head.weight.shape[:1])
    grads = [losses.new_empty(shape) for shape, want in zip(shapes, wanted, strict=True) if want]
    dtypes = (losses.dtype, losses.dtype, torch.int64) if stats else ()
    return [losses, *grads, *(torch.empty_like(losses, dtype=dtype) for dtype in dtypes)]


def _unfused(
    head: Head, inputs: LossInputs, spec: LossSpec, normalizer: Tensor | None, stats: bool
) -> tuple[Tensor, LossStats | None]:
    """With real logits, for the derivatives that the chunks do not give."""
    if head.group:
        raise NotImplementedError("sharded classes allow first derivatives by backward only")
    operands = (None if t is None else t.to(head.dtype) for t in (inputs.logits, *head[:2]))
    with torch.autocast(head.weight.device.type, enabled=False):
        logits = F.linear(*operands)  # type: ignore[arg-type]
    inputs = inputs._replace(logits=logits, target=inputs.target.to(logits.device))
    outputs = fused_loss(inputs, spec, normalizer, stats=stats)
    return outputs.loss, stats_of(outputs) if stats else None


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weight: Tensor | None,
        row_weight: Tensor | None,
        divisor: Tensor | None,
        settings: tuple[Any, ...],
    ) -> tuple[Tensor, ...]:
        ctx.head_options, ctx.spec, ctx.wanted, stats = settings
        early = Wanted() if ctx.spec.reduction == "none" else ctx.wanted
        inputs = (hidden, target, class_weight, row_weight)
        losses, *others = chunks_op(
            weight, bias, *ctx.head_options, *inputs, None, list(early), stats, *ctx.spec
        )
        ctx.early_grads, row_stats = others[: sum(early)], others[sum(early) :]
        ctx.save_for_backward(weight, bias, *inputs, divisor)
        ctx.mark_non_differentiable(*row_stats)
        return reduced(losses, ctx.spec, divisor), *row_stats

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        weight, bias, *tensors, divisor = ctx.saved_tensors
        head, inputs = Head(weight, bias, *ctx.head_options), LossInputs(*tensors)
        operands = (inputs.logits, weight, bias)
        tracing = torch.compiler.is_compiling()
        if not tracing and needs_autograd(upstream):
            grads = _backward_by_autograd(head, inputs, ctx.spec, divisor, upstream, ctx.wanted)
        elif ctx.spec.reduction == "none":
            grads = chunks_op(*head, *inputs, upstream, list(ctx.wanted), False, *ctx.spec)[1:]
        else:
            factor = upstream
            if divisor is not None:
                factor = torch.where(_any_live(inputs, ctx.spec), upstream / divisor, 0)
            if tracing:
                grads = [grad * factor for grad in ctx.early_grads]
            else:  # the first backward takes the buffers over, so a second computes its own
                grads, ctx.early_grads = ctx.early_grads, None
                grads = (
                    grads or chunks_op(*head, *inputs, None, list(ctx.wanted), False, *ctx.spec)[1:]
                )
                grads = [grad.mul_(factor) for grad in grads]
        remaining = list(grads)
        rounded = [
            remaining.pop(0).to(operand.dtype) if want else None
            for operand, want in zip(operands, ctx.wanted, strict=True)
        ]
        return *rounded, None, None, None, None, None


def _any_live(inputs: LossInputs, spec: LossSpec) -> Tensor:
    """With every row ignored the mean is NaN, but its gradient is 0."""
    if inputs.target.is_floating_point():
        return inputs.target.new_ones(inputs.target.shape[0], dtype=torch.bool).any()
    return live_rows(inputs.target, spec).any().to(inputs.logits.device, non_blocking=True)


def _backward_by_autograd(
    head: Head,
    inputs: LossInputs,
    spec: LossSpec,
    divisor: Tensor | None,
    upstream: Tensor,
    wanted: Wanted,
) -> list[Tensor]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the operands' hooks from firing, and one operand's history from another's.
        aliases: Any = [None if t is None else t.view_as(t) for t in (inputs.logits, *head[:2])]
        head = head._replace(weight=aliases[1], bias=aliases[2])
        loss = _unfused(head, inputs._replace(logits=aliases[0]), spec, divisor, False)[0]
    leaves = [alias for alias, want in zip(aliases, wanted, strict=True) if want]
    return list(torch.autograd.grad(loss, leaves, upstream, create_graph=create_graph))


def fused_linear_loss(
    head: Head, inputs: LossInputs, spec: LossSpec, normalizer: Tensor | None, stats: bool
) -> tuple[Tensor, LossStats | None]:
    """`inputs.logits` is the hidden state, of any rank, and `spec.dim` its last axis."""
    if transformed() or any_requires_grad(*inputs[1:], normalizer):
        return _unfused(head, inputs, spec, normalizer, stats)
    hidden, target, class_weight, row_weight = inputs
    shape, divisor = hidden.shape[:-1], normalizer
    if spec.reduction == "mean" and divisor is None:
        divisor = mean_divisor(inputs, spec).to(working_dtype(head.dtype))
    rows = math.prod(shape)
    wanted = Wanted(*(any_requires_grad(t) for t in (hidden, head.weight, head.bias)))
    loss, *row_stats = _LinearLoss.apply(
        hidden.reshape(rows, hidden.shape[-1]),
        head.weight,
        head.bias,
        target.reshape((rows, target.shape[-1]) if target.is_floating_point() else rows),
        class_weight,
        None if row_weight is None else row_weight.reshape(rows),
        divisor,
        (tuple(head[2:]), spec._replace(dim=1), wanted, stats),
    )
    loss = loss.view(shape) if spec.reduction == "none" else loss
    return loss, LossStats(*(t.view(shape) for t in row_stats)) if stats else None
