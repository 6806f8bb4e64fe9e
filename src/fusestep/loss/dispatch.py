"""Takes a checked loss problem by the quickest route that is right for it.

- Plain tensors in eager mode: an `autograd.Function`, which costs half of what a custom op does.
- Tracing, dispatch modes and tensor subclasses: the custom ops.
- Derivatives that the kernels do not give (of targets and weights, of higher order, forward mode,
  `torch.func`): autograd through the reference back end.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._kernels import backend_for, reference
from .._kernels.contract import LossInputs, LossOutputs, LossSpec
from .._kernels.memory import PLAIN_TYPES
from . import ops
from .gradient import backward_by_autograd, kernel_ready, needs_autograd, readable


def transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def intercepted(*tensors: Tensor | None) -> bool:
    """Whether something else wants to see each operation on these tensors."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.is_meta):
            return True
    return torch._C._is_tracing()


def any_requires_grad(*tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def fused_loss(
    inputs: LossInputs,
    spec: LossSpec,
    normalizer: Tensor | None = None,
    *,
    stats: bool = False,
    inplace: bool = False,
) -> LossOutputs:
    """Only `loss` carries a gradient. The other outputs are defined if `stats` is set."""
    if transformed() or any_requires_grad(*inputs[1:], normalizer):
        loss = reference.differentiable_loss(inputs, spec, normalizer)
        if not stats:
            return LossOutputs(loss, loss)
        with torch.no_grad():
            return reference.loss_forward(inputs, spec, normalizer, stats=True)._replace(loss=loss)
    if intercepted(*inputs, normalizer):
        return ops.loss_through_op(inputs, spec, normalizer, stats)

    inputs = kernel_ready(inputs)
    if not any_requires_grad(inputs.logits):
        return backend_for(inputs.logits.device).loss_forward(inputs, spec, normalizer, stats=stats)
    outputs: list[LossOutputs] = []
    _apply_fused_loss(inputs.logits, (inputs, spec, normalizer, stats, inplace, outputs))
    return outputs[0]


class _FusedLoss(torch.autograd.Function):
    """All but the logits and the loss travel in a tuple, since `apply` charges for each tensor."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: tuple[Any, ...]) -> Tensor:
        inputs, ctx.spec, normalizer, stats, ctx.inplace, results = call
        ctx.backend = backend_for(logits.device)
        outputs = ctx.backend.loss_forward(inputs, ctx.spec, normalizer, stats=stats)
        ctx.save_for_backward(*inputs, outputs.saved, outputs.divisor)
        results.append(outputs)
        return outputs.loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        *tensors, saved, divisor = ctx.saved_tensors
        inputs = LossInputs(*tensors)
        if needs_autograd(upstream):
            return backward_by_autograd(inputs, ctx.spec, divisor, upstream), None
        if intercepted(upstream):
            return ops.backward_op(*inputs, saved, upstream, divisor, *ctx.spec), None
        inputs = kernel_ready(inputs)  # their storage may have been freed since the forward
        upstream = readable(upstream)
        grad = ctx.backend.loss_backward(
            inputs, ctx.spec, saved.contiguous(), upstream, divisor, inplace=ctx.inplace
        )
        if grad is inputs.logits:
            torch.autograd.graph.increment_version(grad)
            grad = grad.detach()
        return grad, None


# `Function.apply` is a Python wrapper around this, for the transforms that are ruled out above.
_apply_fused_loss = super(torch.autograd.Function, _FusedLoss).apply
