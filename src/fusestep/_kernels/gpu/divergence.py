"""Describes a divergence to its kernels, and launches them."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..contract import (
    DivergenceOutputs,
    DivergenceRow,
    DivergenceSpec,
    LogitTransform,
    LossInputs,
    working_dtype,
)
from ..tensors.layout import Layout, arrange
from .divergence_kernels import divergence_backward_kernel, divergence_forward_kernel
from .divergence_terms import Pair
from .launch import LossSetup, launch, loss_options
from .tiles import Tuning, current_tuning, places, tiling_for


@functools.lru_cache(maxsize=1024)
def _setup(layout: Layout, spec: DivergenceSpec, at: tuple[Any, ...], tuning: Tuning) -> LossSetup:
    tiling, student, teacher = tiling_for(layout, at, tuning, False), spec.student, spec.teacher
    cap, teacher_cap = student.softcap or 1.0, teacher.softcap or 1.0
    numbers = student.logit_scale / cap, cap, teacher.logit_scale / teacher_cap, teacher_cap
    pair = Pair(
        scaled=student.logit_scale != cap,
        softcap=student.softcap is not None,
        teacher_scaled=teacher.logit_scale != teacher_cap,
        teacher_softcap=teacher.softcap is not None,
        forward=spec.kind == "forward",
        reverse=spec.kind == "reverse",
        compensates=max(at[0][0], at[1][0]) > 2,
        one_tile=tiling.tile.packed != 0,
    )
    arguments = (tiling.shape, *numbers, spec.beta, 1 / spec.temperature, pair, tiling.tile)
    return LossSetup(
        arguments, tiling, loss_options(tuning, not student == teacher == LogitTransform())
    )


def divergence_forward(inputs: LossInputs, spec: DivergenceSpec) -> DivergenceOutputs:
    if inputs.logits.numel() == 0:
        return reference.divergence_forward(inputs, spec)
    layout, logits, teacher, _ = arrange(*inputs[:2], inputs.logits.ndim - 1, out=False)
    setup = _setup(layout, spec, places(logits, teacher, None), current_tuning())
    shape = (len(DivergenceRow._fields), layout.rows)
    saved = logits.new_empty(shape, dtype=working_dtype(logits.dtype))
    divergence = saved.new_empty(layout.row_shape)
    outputs = DivergenceOutputs(divergence, torch.empty_like(divergence), saved)
    launch(
        divergence_forward_kernel,
        logits.device,
        setup.tiling.groups,
        inputs._replace(logits=logits, target=teacher),
        outputs,
        spec.curvature,
        *setup.arguments,
        **setup.options,
    )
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
    setup = _setup(layout, spec, places(logits, teacher, out), current_tuning())
    launch(
        divergence_backward_kernel,
        logits.device,
        setup.tiling.parts,
        inputs._replace(logits=logits, target=teacher),
        out,
        saved,
        upstream,
        spec.gradient_scale * spec.student.logit_scale,
        *setup.arguments,
        setup.tiling.part,
        **setup.options,
    )
    return out
