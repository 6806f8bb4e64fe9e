"""What the eager function, the custom ops and the sharded loss share."""

import math

import torch
from torch import Tensor

from .._kernels import backend_for, reference
from .._kernels.contract import FLOAT_DTYPES, LossInputs, LossSpec, row_shape, working_dtype
from .._kernels.memory import require_memory, resolved


def readable(name: str, tensor: Tensor, *, strided: bool = False) -> Tensor:
    """The same values in real memory; contiguous, unless they may be `strided`."""
    if not tensor._is_zerotensor():  # which has no memory, and needs none
        require_memory(name, tensor)
    return resolved(tensor) if strided else resolved(tensor).contiguous()


def kernel_ready(inputs: LossInputs) -> LossInputs:
    logits, target, class_weight, row_weight = inputs
    return LossInputs(
        readable("input", logits, strided=True),
        readable("target", target, strided=target.is_floating_point()),
        None if class_weight is None else readable("weight", class_weight),
        None if row_weight is None else readable("sample_weight", row_weight),
    )


def require_unchanged(inputs: LossInputs, spec: LossSpec, saved: Tensor | None = None) -> None:
    """Raise unless inputs that forward checked still match. Autograd does not see `.data =`."""
    logits, target, class_weight, row_weight = inputs
    if logits.ndim > spec.dim and logits.dtype in FLOAT_DTYPES:
        rows = math.prod(row_shape(logits.shape, spec.dim))
        real, dense = working_dtype(logits.dtype), target.dtype in FLOAT_DTYPES
        expected = [
            (target, logits.numel(), target.dtype) if dense else (target, rows, torch.int64),
            (class_weight, spec.total_classes or logits.shape[spec.dim], real),
            (row_weight, rows, real),
            (saved, 3 * rows, real),
        ]
        if (target.shape == logits.shape or not dense) and all(
            t is None or (t.numel(), t.dtype, t.device) == (elements, dtype, logits.device)
            for t, elements, dtype in expected
        ):
            return
    raise RuntimeError(
        "an input of the loss has changed its shape, dtype or device since the forward pass"
    )


def backward_by_kernel(
    inputs: LossInputs,
    spec: LossSpec,
    saved: Tensor,
    upstream: Tensor,
    divisor: Tensor | None,
    inplace: bool = False,
) -> Tensor:
    require_unchanged(inputs, spec, saved)
    inputs, upstream = kernel_ready(inputs), readable("the upstream gradient", upstream)
    grad = backend_for(saved.device).loss_backward(
        inputs, spec, saved.contiguous(), upstream, divisor, inplace=inplace
    )
    return overwritten(grad) if grad is inputs.logits else grad


def overwritten(logits: Tensor) -> Tensor:
    """The gradient, once a kernel has written it over the logits."""
    torch.autograd.graph.increment_version(logits)
    return logits.detach()


def needs_autograd(upstream: Tensor) -> bool:
    """Whether a backward pass is itself being differentiated (create_graph) or vmapped."""
    return torch.is_grad_enabled() or not torch._C._has_storage(upstream)


def backward_by_autograd(
    inputs: LossInputs, spec: LossSpec, divisor: Tensor | None, upstream: Tensor
) -> Tensor:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        alias = inputs.logits.view_as(inputs.logits)  # or the logits' hooks would fire twice
        loss = reference.differentiable_loss(inputs._replace(logits=alias), spec, divisor)
    return torch.autograd.grad(loss, alias, upstream, create_graph=create_graph)[0]
