"""Allocates the divergence kernels' outputs, and launches them."""

import functools

import torch
from torch import Tensor

from .. import reference
from ..contract import (
    DivergenceOutputs,
    DivergenceRow,
    DivergenceSpec,
    LossInputs,
    LossSpec,
    working_dtype,
)
from ..tensors.layout import Layout, arrange
from ..tensors.pages import new_buffer
from .build import kernel
from .jobs import DivergenceAddresses, DivergenceTerms, DivergenceVariant
from .loss_setup import Request, Setup, may_stream, settings_for, variant_for
from .threads import launch, pack


@functools.lru_cache(maxsize=1024)
def _setup(
    spec: DivergenceSpec,
    layout: Layout,
    dtypes: tuple[torch.dtype, torch.dtype],
    backward: bool,
    streams: bool,
) -> Setup:
    """The rows are those of a cross-entropy whose dense target is the teacher."""
    student, (scale, softcap) = LossSpec(0, **spec.student._asdict()), spec.teacher
    request = Request(student, layout, *dtypes, False, True, False, streams, backward=backward)
    rows = variant_for(request)
    variant = DivergenceVariant(
        rows, scale != 1 or softcap is not None, softcap is not None, spec.kind
    )
    settings = settings_for(request, rows)
    terms = DivergenceTerms(
        scale,
        softcap or 1.0,
        1 / spec.temperature,
        spec.beta,
        1 - spec.beta,
        spec.curvature,
        spec.gradient_scale * spec.student.logit_scale,
    )
    name = "divergence_backward" if backward else "divergence_forward"
    return Setup(kernel(name, variant), pack(settings) + pack(terms), settings.blocks)


def _run(spec: DivergenceSpec, layout: Layout, inputs: LossInputs, **others: Tensor) -> None:
    logits, teacher, _, row_weight = inputs
    out = others.get("out")
    dtypes, streams = (logits.dtype, teacher.dtype), may_stream(out, logits)
    setup = _setup(spec, layout, dtypes, out is not None, streams)
    tensors = {"logits": logits, "target": teacher, "row_weight": row_weight, **others}
    at = {name: 0 if tensor is None else tensor.data_ptr() for name, tensor in tensors.items()}
    launch(setup.kernel, pack(DivergenceAddresses(**at)) + setup.settings, setup.blocks)


def divergence_forward(inputs: LossInputs, spec: DivergenceSpec) -> DivergenceOutputs:
    if inputs.logits.numel() == 0:
        return reference.divergence_forward(inputs, spec)
    layout, logits, teacher, _ = arrange(*inputs[:2], inputs.logits.ndim - 1, out=False)
    shape = (len(DivergenceRow._fields), layout.rows)
    saved = new_buffer(logits, shape, working_dtype(logits.dtype))
    divergence = saved.new_empty(layout.row_shape)
    outputs = DivergenceOutputs(divergence, torch.empty_like(divergence), saved)
    _run(spec, layout, inputs._replace(logits=logits, target=teacher), **outputs._asdict())
    return outputs


def divergence_backward(
    inputs: LossInputs,
    spec: DivergenceSpec,
    saved: Tensor,
    upstream: Tensor,
    *,
    inplace: bool = False,
) -> Tensor:
    if inputs.logits.numel() == 0:
        return torch.empty_like(inputs.logits)
    dim = inputs.logits.ndim - 1
    layout, logits, teacher, out = arrange(*inputs[:2], dim, out=True, inplace=inplace)
    assert out is not None
    inputs = inputs._replace(logits=logits, target=teacher)
    _run(spec, layout, inputs, saved=saved, upstream=upstream, out=out)
    return out
