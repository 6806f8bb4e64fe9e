"""Allocates the cross-entropy kernels' outputs, and launches them."""

import struct

import torch
from torch import Tensor

from .. import reference
from ..contract import ExtraGradient, LossInputs, LossOutputs, LossSpec, working_dtype
from ..labels import label_error
from ..tensors.layout import arrange
from ..tensors.pages import new_buffer
from .jobs import BAD_LABEL, BLOCK_TOTALS, LossAddresses
from .loss_setup import Request, may_stream, setup_for
from .threads import launch, record_format

_pack_addresses = struct.Struct(record_format(LossAddresses)).pack


def _run(request: Request, *tensors: Tensor | None) -> None:
    """`tensors` are in the order of `LossAddresses`."""
    kernel, settings, blocks = setup_for(request)
    job = _pack_addresses(*[0 if t is None else t.data_ptr() for t in tensors]) + settings
    results = BLOCK_TOTALS + 2 * blocks
    if launch(kernel, job, blocks, results)[BAD_LABEL - results]:
        spec, layout, target = request.spec, request.layout, tensors[1]
        assert target is not None
        classes = spec.total_classes or layout.classes
        error = label_error(target.view(layout.row_shape), classes, spec.ignore_index)
        raise error or RuntimeError("target was changed by another thread while it was being read")


def loss_forward(
    inputs: LossInputs,
    spec: LossSpec,
    normalizer: Tensor | None = None,
    *,
    stats: bool = False,
    log_prob: bool = False,
) -> LossOutputs:
    logits, target, class_weight, row_weight = inputs
    if logits.numel() == 0:
        return reference.loss_forward(inputs, spec, normalizer, stats=stats, log_prob=log_prob)
    layout, logits, target, out = arrange(logits, target, spec.dim, out=log_prob)
    per_row = spec.reduction == "none"
    saved = new_buffer(logits, (3, layout.rows), working_dtype(logits.dtype))
    loss = saved.new_empty(layout.row_shape if per_row else ())
    divisor = torch.empty_like(loss) if spec.reduction == "mean" else None
    entropy = saved.new_empty(layout.row_shape) if stats else None
    argmax = saved.new_empty(layout.row_shape, dtype=torch.int64) if stats else None
    flags = class_weight is not None, per_row, log_prob, may_stream(out, logits)
    request = Request(spec, layout, logits.dtype, target.dtype, *flags, stats=stats)
    outputs = (out, saved, loss, divisor, entropy, argmax)
    _run(request, logits, target, class_weight, row_weight, *outputs, normalizer, None, None)
    return LossOutputs(loss, saved, divisor, entropy, argmax, out)


def loss_backward(
    inputs: LossInputs,
    spec: LossSpec,
    saved: Tensor | None,
    upstream: Tensor,
    divisor: Tensor | None,
    *,
    inplace: bool = False,
    extra: ExtraGradient | None = None,
) -> Tensor:
    logits, target, class_weight, row_weight = inputs
    if logits.numel() == 0:
        return reference.loss_backward(inputs, spec, saved, upstream, divisor)
    layout, logits, target, out = arrange(logits, target, spec.dim, out=True, inplace=inplace)
    flags = class_weight is not None, upstream.numel() > 1, saved is None, may_stream(out, logits)
    level, tilt = extra or (None, None)
    parts = {"level": level is not None, "tilt": tilt is not None}
    request = Request(spec, layout, logits.dtype, target.dtype, *flags, backward=True, **parts)
    others = (out, saved, upstream, divisor, None, None, None, level, tilt)
    _run(request, logits, target, class_weight, row_weight, *others)
    assert out is not None
    return out
