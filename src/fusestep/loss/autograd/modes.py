"""What else, besides a plain kernel call, torch may want of a loss."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling
from torch.jit import is_tracing

from ..._kernels.tensors.memory import PLAIN_TYPES, is_wrapper
from ..._torch import dispatch_modes, hooks_packed_for, in_torch_func, takes_any_op
from .base import Tensors


def any_requires_grad(tensors: Tensors) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def needs_torch_operations(tensors: Tensors) -> bool:
    """For `torch.func`, forward mode, or a wrapper subclass that knows only torch's own ops."""
    for tensor in tensors:
        if tensor is not None and (
            unpack_dual(tensor).tangent is not None
            or (type(tensor) not in PLAIN_TYPES and _is_foreign(tensor))
        ):
            return True
    return in_torch_func()


def _is_foreign(tensor: Tensor) -> bool:
    return not is_compiling() and is_wrapper(tensor) and not takes_any_op(tensor)


def intercepted(tensors: Tensors) -> bool:
    """Whether a tracer, a dispatch mode or a subclass wants to see each operation."""
    if is_compiling() or dispatch_modes() or is_tracing():
        return True
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.is_meta):
            return True
    return False


def backward_needs_torch_operations(upstreams: Tensors) -> bool:
    """Whether this backward pass is itself differentiated (create_graph) or vmapped."""
    try:
        for upstream in upstreams:
            upstream.untyped_storage()
    except RuntimeError:  # a batched gradient has none
        return True
    return torch.is_grad_enabled()


def made_under_hooks(tensor: Tensor) -> bool:
    """Judged by the nearest operation before it that saved anything."""
    node: Any = tensor.grad_fn
    while node is not None:
        if packed := hooks_packed_for(node):
            return any(packed)
        node = next((earlier for earlier, _ in node.next_functions if earlier is not None), None)
    return False
