"""The tensors of a linear loss."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..autograd.base import Tensors
from ..rows.base import RowLoss


class Operands(NamedTuple):
    """Of one head. Its weight is these parts, side by side."""

    hidden: Tensor
    bias: Tensor | None
    parts: tuple[Tensor, ...]


class LinearTensors(NamedTuple):
    heads: Sequence[Operands]  # Only the first has gradients.
    others: Tensors  # The row loss's, after its logits.


def listed(head: Operands) -> list[Any]:
    """In the order that autograd has them, which is also that of any flags and gradients."""
    return [head.hidden, head.bias, *head.parts]


def constant(tensor: Any) -> Any:
    """Autograd cannot save a tensor that was made in inference mode, as a teacher's may be."""
    if tensor is None:
        return None
    is_recording = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return tensor.clone() if is_recording and tensor.is_inference() else tensor.detach()


def detached(head: Operands) -> Operands:
    return Operands(constant(head.hidden), constant(head.bias), tuple(map(constant, head.parts)))


def blank_logits(head: Operands, dtype: torch.dtype) -> Tensor:
    """Their shape, dtype and device. They take no memory."""
    shape = (*head.hidden.shape[:-1], head.parts[0].shape[0])
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=head.hidden.device)


def with_blank_logits(loss: RowLoss, tensors: LinearTensors, dtype: torch.dtype) -> Any:
    """The row loss's tensors."""
    return loss.named([*(blank_logits(head, dtype) for head in tensors.heads), *tensors.others])
