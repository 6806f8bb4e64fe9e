"""Describes a loss to the cross-entropy kernels, and launches them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from ..contract import LossInputs, LossOutputs, LossSpec, working_dtype
from ..labels import assert_on_device, bad_labels
from ..tensors.layout import Layout, arrange
from .backward_kernel import Upstream, backward_kernel
from .forward_kernel import PARTIALS, Results, forward_kernel, reduce_kernel
from .launch import launch
from .loss_terms import Formula, Numbering
from .tile_access import Shape
from .tiles import Placement, Tile, Tuning, choose_tile, current_tuning

LARGEST_VECTOR = 64  # bytes: eight float64 targets beside eight 16-bit logits


class _Setup(NamedTuple):
    arguments: tuple[Any, ...]  # that both kernels take after their tensors
    groups: int  # of rows
    tile: Tile
    options: dict[str, Any]


@functools.lru_cache(maxsize=1024)
def _setup(
    layout: Layout,
    spec: LossSpec,
    places: tuple[Any, ...],
    tuning: Tuning,
    has_weights: bool,
    stats: bool = False,
    from_log_prob: bool = False,
) -> _Setup:
    """`places` has the item size and address of the logits, and of any dense target and output."""
    strides = (layout.logits, layout.target, layout.out)
    operands = tuple(
        place and Placement(s, *place) for s, place in zip(strides, places, strict=True)
    )
    dense, cap = places[1] is not None, spec.softcap or 1.0
    spread = dense or spec.smoothing != 0
    tile = choose_tile(layout, operands, tuning, weighted=spread and has_weights)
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
        one_tile=tile.packed != 0,
        from_log_prob=from_log_prob,
    )
    arguments = (
        Shape(layout.rows, layout.middle, layout.inner, layout.classes, strides),
        Numbering(spec.ignore_index, spec.first_class, spec.total_classes or layout.classes),
        spec.target_scale,
        spec.target_shift(layout.classes),
        spec.logit_scale / cap,
        cap,
        spec.z_loss,
        formula,
        tile,
    )
    groups = layout.outer * layout.middle * -(-layout.inner // tile.rows)
    # Fusing scale * x - top would leave the largest logit a rounding error away from 0.
    fuse = not (formula.scaled or formula.softcap)
    return _Setup(arguments, groups, tile, {"num_warps": tuning.warps, "enable_fp_fusion": fuse})


def _place(tensor: Tensor | None) -> tuple[int, int] | None:
    if tensor is None or tensor.dtype is torch.int64:
        return None
    return tensor.itemsize, tensor.data_ptr() % LARGEST_VECTOR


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
        (_place(logits), _place(target), _place(out)),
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
    partials = saved.new_empty(setup.groups * PARTIALS.value, dtype=torch.float64)
    labels_are_good = saved.new_empty((), dtype=torch.int32)

    inputs = LossInputs(logits, target, inputs.class_weight, inputs.row_weight)
    results = Results(saved, loss if per_row else None, entropy, argmax, partials)
    launch(
        forward_kernel,
        device,
        setup.groups,
        inputs,
        out,
        results,
        *setup.arguments,
        **setup.options,
    )
    totals = (None if per_row else loss, divisor, labels_are_good)
    launch(reduce_kernel, device, 1, partials, setup.groups, normalizer, *totals, num_warps=16)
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
) -> Tensor:
    if inputs.logits.numel() == 0:
        return reference.loss_backward(inputs, spec, saved, upstream, divisor)
    layout, logits, target, out = arrange(*inputs[:2], spec.dim, out=True, inplace=inplace)
    assert out is not None
    tuning = current_tuning()
    setup = _setup(
        layout,
        spec,
        (_place(logits), _place(target), _place(out)),
        tuning,
        inputs.class_weight is not None,
        from_log_prob=saved is None,
    )
    if saved is None and target.dtype is torch.int64:  # no forward has seen these labels
        bad = bad_labels(target, spec.total_classes or layout.classes, spec.ignore_index)
        assert_on_device(~bad.any())
    part = setup.tile.classes * setup.tile.unroll * tuning.steps
    launch(
        backward_kernel,
        logits.device,
        setup.groups * -(-layout.classes // part),
        LossInputs(logits, target, inputs.class_weight, inputs.row_weight),
        out,
        Upstream(saved, upstream, int(upstream.numel() > 1), divisor),
        *setup.arguments,
        part,
        **setup.options,
    )
    return out
