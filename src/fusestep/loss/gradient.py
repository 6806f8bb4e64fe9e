"""What the eager function and the custom ops share."""

import torch
from torch import Tensor

from .._kernels import reference
from .._kernels.contract import LossInputs, LossSpec
from .._kernels.memory import require_memory


def readable(tensor: Tensor) -> Tensor:
    """Contiguous, and with no pending negation. Asking first is quicker than calling."""
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.resolve_neg().contiguous()


def kernel_ready(inputs: LossInputs) -> LossInputs:
    """The same values, in real memory, and contiguous where the contract asks for it."""
    logits, target, class_weight, row_weight = inputs
    require_memory("input", logits)
    require_memory("target", target)
    if class_weight is not None:
        require_memory("weight", class_weight)
        class_weight = readable(class_weight)
    if row_weight is not None:
        require_memory("sample_weight", row_weight)
        row_weight = readable(row_weight)
    logits = logits.resolve_neg() if logits.is_neg() else logits
    target = readable(target) if target.dtype is torch.int64 else target.resolve_neg()
    return LossInputs(logits, target, class_weight, row_weight)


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
