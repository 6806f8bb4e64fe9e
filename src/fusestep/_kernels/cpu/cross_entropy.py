"""Allocates the cross-entropy kernels' outputs, and launches them.

A tiny loss feels every line here, so whatever can be known ahead is in `loss_plan`.
"""

import struct
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..contract import LossInputs, LossOutputs, LossSpec, Plans, row_shape
from ..labels import label_error
from ..pages import prefer_huge_pages
from .jobs import BAD_LABEL, LossAddresses
from .loss_plan import Launch, Request, launch_for
from .threads import launch, record_format

# `torch.empty_strided` without the dispatcher, as torch.compile's own code calls it.
_allocate = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_pack_addresses = struct.Struct(record_format(LossAddresses)).pack


def _run(how: Launch, inputs: LossInputs, others: tuple[Tensor | None, ...]) -> Any:
    """Gives `out`. `others` are the tensors that follow it in `LossAddresses`."""
    logits, target, class_weight, row_weight = inputs
    if how.copies:
        logits, target = logits.contiguous(), target.contiguous()
    out: Any = logits if how.overwrites else how.out and _allocate(*how.out)
    if how.huge_pages:
        prefer_huge_pages(out)
    tensors = (logits, target, class_weight, row_weight, out, *others)
    job = _pack_addresses(*[0 if t is None else t.data_ptr() for t in tensors]) + how.plan
    if launch(how.kernel, job, how.blocks, how.results)[BAD_LABEL - how.results]:
        spec, shape = how.request.spec, logits.shape
        labels = target.view(row_shape(shape, spec.dim))
        error = label_error(labels, spec.total_classes or shape[spec.dim], spec.ignore_index)
        raise error or RuntimeError("target was changed by another thread while it was being read")
    return out


def loss_forward(
    inputs: LossInputs,
    spec: LossSpec,
    normalizer: Tensor | None = None,
    *,
    stats: bool = False,
    log_prob: bool = False,
    plans: Plans | None = None,
) -> LossOutputs:
    if not (how := plans and plans.get("cpu forward")):
        if inputs.logits.numel() == 0:
            return reference.loss_forward(inputs, spec, normalizer, stats=stats, log_prob=log_prob)
        request = Request.of(inputs, spec, per_row=spec.reduction == "none", log_prob=log_prob)
        how = launch_for(request._replace(stats=True) if stats else request)
        if plans is not None:
            plans["cpu forward"] = how
    saved, loss = _allocate(*how.saved), _allocate(*how.loss)
    divisor = _allocate(*how.loss) if spec.reduction == "mean" else None
    entropy = argmax = None
    if stats:
        entropy, argmax = _allocate(*how.entropy), _allocate(*how.entropy[:2], torch.int64)
    out = _run(how, inputs, (saved, loss, divisor, entropy, argmax, normalizer))
    return LossOutputs(loss, saved, divisor, entropy, argmax, out)


def loss_backward(
    inputs: LossInputs,
    spec: LossSpec,
    saved: Tensor | None,
    upstream: Tensor,
    divisor: Tensor | None,
    *,
    inplace: bool = False,
    plans: Plans | None = None,
) -> Tensor:
    if not (how := plans and plans.get("cpu backward")):
        if inputs.logits.numel() == 0:
            return reference.loss_backward(inputs, spec, saved, upstream, divisor)
        request = Request.of(inputs, spec, per_row=upstream.numel() > 1, log_prob=saved is None)
        how = launch_for(request._replace(backward=True, inplace=inplace))
        if plans is not None:
            plans["cpu backward"] = how
    return _run(how, inputs, (saved, upstream, divisor, None, None, None))
