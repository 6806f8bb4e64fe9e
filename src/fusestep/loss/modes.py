"""What else, besides a plain kernel call, torch may want of a loss."""

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._kernels.memory import PLAIN_TYPES


def transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def tracing() -> bool:
    """Whether the compiler, a dispatch mode or the JIT wants to see each operation."""
    return is_dynamo_compiling() or _len_torch_dispatch_stack() > 0 or _is_tracing()


def intercepted(*tensors: Tensor | None) -> bool:
    """Whether something else wants to see each operation on these tensors."""
    if tracing() or torch.compiler.is_compiling():
        return True
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.is_meta):
            return True
    return False


def any_requires_grad(*tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False
