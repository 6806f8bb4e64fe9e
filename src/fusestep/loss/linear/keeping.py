"""What a linear loss's forward keeps for its backward: the smaller of two things, or nothing.

For a mean or a sum, the gradients are known up to one factor as soon as a chunk's logits are, so
forward can compute and keep them. But the head's gradient is as large as the logits of as many rows
as the head is wide, or of twice as many if only the logits are in 16 bits. With fewer rows, the
logits are kept instead. That serves an unreduced loss too, which must wait for its upstream
gradients.
"""

import math
from typing import Any, NamedTuple

import torch

from ..._kernels.contract import working_dtype
from ..base import Tensors
from ..modes import any_requires_grad
from ..rows.base import RowLoss
from .projection import gradient_dtype, logits_dtype, scratch_budget


class Keeping(NamedTuple):
    gradients: list[bool]  # of the first head's hidden state, weight and bias
    logits: bool


def what_to_keep(
    row_loss: RowLoss, tensors: Tensors, dtype: torch.dtype, max_scratch_bytes: int | None
) -> Keeping:
    learns = [any_requires_grad([operand]) for operand in tensors[:3]]
    hidden, weight = tensors[:2]
    rows, (classes, width) = math.prod(hidden.shape[:-1]), weight.shape
    logit_bytes = row_loss.heads * logits_dtype(row_loss.wide_logits, dtype, hidden.device).itemsize
    are_few = _is_known(rows * logit_bytes < width * gradient_dtype(weight, dtype).itemsize)
    # One chunk, with its logits both wide and narrowed. The other half is for the head's tiles.
    row_bytes = (classes * row_loss.heads + 2 * width) * (working_dtype(dtype).itemsize + 2)
    fit = _is_known(2 * rows * row_bytes <= scratch_budget(max_scratch_bytes, hidden.device))

    if row_loss.reduction == "none":
        return Keeping([False] * 3, any(learns) and are_few and fit)
    # They replace something larger, so only a bound that the caller has set can stop them.
    if learns[1] and are_few and (fit or max_scratch_bytes is None):
        return Keeping([False] * 3, True)
    return Keeping(learns, False)


def _is_known(condition: Any) -> bool:
    """False if it depends on a size that a compiled graph leaves open: that serves any size."""
    if not torch.compiler.is_compiling() and isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)
