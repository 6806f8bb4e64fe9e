"""Takes a checked loss problem by the quickest route that is right for it.

- Plain tensors in eager mode: `EagerLoss`.
- Tracing, dispatch modes and tensor subclasses: the custom ops.
- Derivatives that the kernels do not give (of targets and weights, of higher order, forward mode,
  `torch.func`): autograd through the reference back end.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .._kernels import reference
from .._kernels.contract import LossInputs, LossOutputs, LossSpec
from .._kernels.memory import PLAIN_TYPES
from . import ops
from .eager import EagerLoss
from .gradient import kernel_ready, readable
from .modes import any_requires_grad, intercepted, tracing, transformed


class Memo:
    """The `EagerLoss` that some arguments last led to, which spares checking them again."""

    loss: EagerLoss | None = None


_memos = functools.lru_cache(maxsize=256, typed=True)(lambda *_: Memo())


def memo_for(logits: Any, *options: Any) -> Memo | None:
    """`options` is all that decides the loss, but for the forms of its tensors."""
    if tracing() or transformed() or type(logits) not in PLAIN_TYPES:
        return None
    try:
        return _memos(logits.shape, torch.is_grad_enabled(), *options)
    except (TypeError, RuntimeError):  # an option is unhashable, or the logits are nested
        return None


def fused_loss(
    inputs: LossInputs,
    spec: LossSpec,
    normalizer: Tensor | None = None,
    *,
    stats: bool = False,
    inplace: bool = False,
    memo: Memo | None = None,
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
    memo = memo or Memo()
    eager = memo.loss
    if not (eager and eager.watch.admits(inputs)):
        eager = memo.loss = EagerLoss(inputs, spec, stats, inplace)
    return eager(inputs, None if normalizer is None else readable("normalizer", normalizer))
