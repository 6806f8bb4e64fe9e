"""What the eager function and the custom ops share."""

import torch
from torch import Tensor

from .._kernels import reference
from .._kernels.contract import LossInputs, LossSpec
from .._kernels.memory import require_memory

_NAMES = ("input", "target", "weight", "sample_weight")


def kernel_ready(inputs: LossInputs) -> LossInputs:
    """The same values, in real memory, and contiguous where the contract asks for it."""
    for index, tensor in enumerate(inputs):
        if tensor is None:
            continue
        require_memory(_NAMES[index], tensor)
        strides_are_free = index == 0 or (index == 1 and tensor.is_floating_point())
        if tensor.is_neg() or not (strides_are_free or tensor.is_contiguous()):
            inputs = inputs._replace(**{inputs._fields[index]: tensor.resolve_neg().contiguous()})
    return inputs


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
