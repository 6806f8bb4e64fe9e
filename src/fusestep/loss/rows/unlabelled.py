"""Cross-entropy's kernels as a plain softmax, for the row losses that have no labels."""

import torch
from torch import Tensor

from ..._kernels import backend_for
from ..._kernels.contract import ExtraGradient, LogitTransform, LossInputs, LossOutputs, LossSpec
from ..._kernels.tensors.loss_inputs import checked_numbers, kernel_inputs
from .base import Room

# The kernels want labels, and any class will do. A row's flag then serves as its label.
_IGNORED = 1


def _call(
    logits: Tensor, transform: LogitTransform, live: Tensor | None
) -> tuple[LossInputs, LossSpec]:
    scale, softcap = transform
    spec = LossSpec(logits.ndim - 1, "none", _IGNORED, logit_scale=scale, softcap=softcap)
    if live is None:
        labels = logits.new_zeros(logits.shape[:-1], dtype=torch.int64)
    else:
        labels = (~live).long()
    return kernel_inputs(LossInputs(logits, labels), spec), spec


def softmax_by_kernel(
    logits: Tensor, transform: LogitTransform, live: Tensor | None = None, stats: bool = False
) -> LossOutputs:
    inputs, spec = _call(logits, transform, live)
    return backend_for(logits.device).loss_forward(inputs, spec, stats=stats)


def logsumexp_gradient(
    logits: Tensor,
    transform: LogitTransform,
    live: Tensor,
    saved: Tensor,
    upstream: Tensor,
    room: Room,
) -> Tensor:
    """The logits' gradient, from that of each row's logsumexp. `saved` is the softmax's."""
    inputs, spec = _call(logits, transform, live)
    saved = checked_numbers("a saved tensor", saved, 3 * live.numel(), logits)
    upstream = checked_numbers("the upstream gradient", upstream, live.numel(), logits)
    return backend_for(logits.device).loss_backward(
        inputs,
        spec,
        saved,
        upstream.new_zeros(()),
        None,
        inplace=room.inplace,
        narrow=room.narrow,
        extra=ExtraGradient(upstream),
    )
