"""Describes a loss to the cross-entropy kernels, and launches them."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..contract import ExtraGradient, LossInputs, LossOutputs, LossSpec, working_dtype
from ..labels import assert_on_device, bad_labels
from ..tensors.layout import Layout, arrange
from .backward_kernel import Upstream, backward_kernel
from .forward_kernel import PARTIALS, Results, forward_kernel, reduce_kernel
from .launch import LossSetup, launch, loss_options
from .loss_terms import Formula, Numbering
from .tiles import Tuning, current_tuning, places, tiling_for


@functools.lru_cache(maxsize=1024)
def _setup(
    layout: Layout,
    spec: LossSpec,
    at: tuple[Any, ...],
    tuning: Tuning,
    has_weights: bool,
    stats: bool = False,
    from_log_prob: bool = False,
    level: bool = False,
    tilt: bool = False,
) -> LossSetup:
    dense, cap = at[1] is not None, spec.softcap or 1.0
    spread = dense or spec.smoothing != 0
    tiling = tiling_for(layout, at, tuning, weighted=spread and has_weights)
    formula = Formula(
        dense=dense,
        spread=spread,
        weighted=spread and has_weights,
        scaled=spec.logit_scale != cap,
        softcap=spec.softcap is not None,
        z_loss=spec.z_loss != 0,
        floor=spec.floor,
        unit_mass=spec.unit_mass,
        stats=stats,
        one_tile=tiling.tile.packed != 0,
        from_log_prob=from_log_prob,
        level=level,
        tilt=tilt,
    )
    arguments = (
        tiling.shape,
        Numbering(spec.ignore_index, spec.first_class, spec.total_classes or layout.classes),
        spec.target_scale,
        spec.target_shift(layout.classes),
        spec.logit_scale / cap,
        cap,
        spec.z_loss,
        formula,
        tiling.tile,
    )
    return LossSetup(arguments, tiling, loss_options(tuning, formula.scaled or formula.softcap))


def loss_forward(
    inputs: LossInputs,
    spec: LossSpec,
    normalizer: Tensor | None = None,
    *,
    stats: bool = False,
    log_prob: bool = False,
) -> LossOutputs:
    if inputs.logits.numel() == 0:
        return reference.loss_forward(inputs, spec, normalizer, stats=stats, log_prob=log_prob)
    layout, logits, target, out = arrange(inputs.logits, inputs.target, spec.dim, out=log_prob)
    setup = _setup(
        layout,
        spec,
        places(logits, target, out),
        current_tuning(),
        inputs.class_weight is not None,
        stats=stats,
    )
    saved = logits.new_empty((3, layout.rows), dtype=working_dtype(logits.dtype))
    per_row, device = spec.reduction == "none", logits.device
    loss = saved.new_empty(layout.row_shape if per_row else ())
    divisor = saved.new_empty(()) if spec.reduction == "mean" else None
    entropy = saved.new_empty(layout.row_shape) if stats else None
    argmax = saved.new_empty(layout.row_shape, dtype=torch.int64) if stats else None
    groups = setup.tiling.groups
    partials = saved.new_empty(groups * PARTIALS.value, dtype=torch.float64)
    labels_are_good = saved.new_empty((), dtype=torch.int32)

    inputs = LossInputs(logits, target, inputs.class_weight, inputs.row_weight)
    results = Results(saved, loss if per_row else None, entropy, argmax, partials)
    launch(forward_kernel, device, groups, inputs, out, results, *setup.arguments, **setup.options)
    totals = (None if per_row else loss, divisor, labels_are_good)
    launch(reduce_kernel, device, 1, partials, groups, normalizer, *totals, num_warps=16)
    if target.dtype is torch.int64:
        assert_on_device(labels_are_good)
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
    if inputs.logits.numel() == 0:
        return reference.loss_backward(inputs, spec, saved, upstream, divisor)
    layout, logits, target, out = arrange(*inputs[:2], spec.dim, out=True, inplace=inplace)
    assert out is not None
    level, tilt = extra or (None, None)
    setup = _setup(
        layout,
        spec,
        places(logits, target, out),
        current_tuning(),
        inputs.class_weight is not None,
        from_log_prob=saved is None,
        level=level is not None,
        tilt=tilt is not None,
    )
    if saved is None and target.dtype is torch.int64:  # no forward has seen these labels
        bad = bad_labels(target, spec.total_classes or layout.classes, spec.ignore_index)
        assert_on_device(~bad.any())
    launch(
        backward_kernel,
        logits.device,
        setup.tiling.parts,
        LossInputs(logits, target, inputs.class_weight, inputs.row_weight),
        out,
        Upstream(saved, upstream, int(upstream.numel() > 1), divisor, level, tilt),
        *setup.arguments,
        setup.tiling.part,
        **setup.options,
    )
    return out
