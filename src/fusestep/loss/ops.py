"""The loss kernels as torch custom ops, which `torch.compile` and `torch.export` can trace."""

from typing import Any

import torch
from torch import Tensor

from .._kernels import backend_for
from .._kernels.contract import LossInputs, LossOutputs, LossSpec, row_shape, working_dtype
from .gradient import (
    backward_by_autograd,
    backward_by_kernel,
    kernel_ready,
    needs_autograd,
    readable,
)

_INPUTS = "Tensor logits, Tensor target, Tensor? class_weight, Tensor? row_weight"
SPEC_SCHEMA = (
    "int dim, str reduction, int? ignore_index, float target_scale, float target_shift, "
    "float logit_scale, float? softcap, float z_loss, float? floor, bool unit_mass, "
    "int first_class, int? total_classes"
)


@torch.library.custom_op(
    "fusestep::cross_entropy",
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor? normalizer, bool stats, {SPEC_SCHEMA}) -> "
    "(Tensor loss, Tensor saved, Tensor divisor, Tensor entropy, Tensor argmax)",
)
def forward_op(*args: Any) -> tuple[Tensor, ...]:
    inputs, (normalizer, stats), spec = LossInputs(*args[:4]), args[4:6], LossSpec(*args[6:])
    backend = backend_for(inputs.logits.device)
    normalizer = None if normalizer is None else readable("normalizer", normalizer)
    out = backend.loss_forward(kernel_ready(inputs), spec, normalizer, stats=stats)
    return (
        out.loss,
        out.saved,
        out.loss.new_ones(()) if out.divisor is None else out.divisor,
        out.loss.new_empty(0) if out.entropy is None else out.entropy,
        out.loss.new_empty(0, dtype=torch.int64) if out.argmax is None else out.argmax,
    )


@forward_op.register_fake
def _(*args: Any) -> tuple[Tensor, ...]:
    logits, stats, spec = args[0], args[5], LossSpec(*args[6:])
    rows = row_shape(logits.shape, spec.dim)
    loss = logits.new_empty(
        rows if spec.reduction == "none" else (), dtype=working_dtype(logits.dtype)
    )
    entropy = loss.new_empty(rows if stats else 0)
    saved = loss.new_empty((3, logits.new_empty(rows).numel()))
    return loss, saved, loss.new_empty(()), entropy, torch.empty_like(entropy, dtype=torch.int64)


@torch.library.custom_op(
    "fusestep::cross_entropy_backward",
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor saved, Tensor upstream, Tensor? divisor, {SPEC_SCHEMA}) -> Tensor",
)
def backward_op(*args: Any) -> Tensor:
    grad = backward_by_kernel(LossInputs(*args[:4]), LossSpec(*args[7:]), *args[4:7])
    promised = torch.empty_like(args[0], device="meta").stride()
    return grad if grad.stride() == promised else torch.empty_like(args[0]).copy_(grad)


@backward_op.register_fake
def _(logits: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(logits)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.spec = LossSpec(*inputs[6:])
    ctx.save_for_backward(*inputs[:4], *output[1:3])
    ctx.mark_non_differentiable(*output[1:])


def _backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, saved, divisor = ctx.saved_tensors
    if needs_autograd(upstream):
        grad = backward_by_autograd(LossInputs(*tensors), ctx.spec, divisor, upstream)
    else:
        grad = backward_op(*tensors, saved, upstream, divisor, *ctx.spec)
    return grad, *[None] * (5 + len(ctx.spec))


forward_op.register_autograd(_backward, setup_context=_setup_context)


def loss_through_op(
    inputs: LossInputs, spec: LossSpec, normalizer: Tensor | None, stats: bool
) -> LossOutputs:
    return LossOutputs(*forward_op(*inputs, normalizer, stats, *spec))
