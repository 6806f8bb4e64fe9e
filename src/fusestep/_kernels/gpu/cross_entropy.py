"""Chooses tiles for the cross-entropy kernels, and launches them."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton import language as tl

from .. import reference
from ..contract import LossInputs, LossOutputs, LossSpec, working_dtype
from ..labels import assert_on_device, bad_labels
from ..tensors.layout import Layout, arrange
from .backward_kernel import backward_kernel
from .forward_kernel import forward_kernel, reduce_kernel
from .launch import launch

TILE_BYTES = 8192  # of logits: four 16-byte loads a thread, with four warps
BACKWARD_TILES = 4


def _tile(layout: Layout, dtype: torch.dtype, heavy: bool) -> tuple[int, int]:
    """(rows, classes). Variants that hold more values an element get fewer elements."""
    elements = TILE_BYTES // dtype.itemsize // (2 if heavy else 1)
    rows, classes = next_power_of_2(layout.inner), next_power_of_2(layout.classes)
    if layout.logits.inner == 1 and layout.logits.classes != 1:
        rows = min(rows, 128)
        return rows, min(classes, max(1, elements // 4 // rows))
    if classes >= elements // 2:
        return 1, min(classes, elements)
    return min(rows, 128, max(1, elements // 4 // classes)), classes


def _shared_arguments(
    inputs: LossInputs, spec: LossSpec, *, out: bool, inplace: bool = False, stats: bool = False
) -> tuple[dict[str, Any], Layout, int]:
    """What both kernels take, the layout, and the number of row groups."""
    layout, logits, target, result = arrange(*inputs[:2], spec.dim, out=out, inplace=inplace)
    dense = target.is_floating_point()
    spread = dense or spec.smoothing != 0
    rows, block = _tile(layout, logits.dtype, spread or stats or spec.softcap is not None)
    widest_step = max(layout.logits.classes, layout.target.classes, layout.out.classes, 1)
    reach = (layout.classes + (BACKWARD_TILES + 1) * block + spec.first_class) * widest_step
    arguments = {
        "logits": logits,
        "target": target,
        "out": result,
        **{
            f"{operand}_{axis}": stride
            for operand in ("logits", "target", "out")
            for axis, stride in getattr(layout, operand)._asdict().items()
        },
        "class_weight": inputs.class_weight,
        "row_weight": inputs.row_weight,
        "middle": layout.middle,
        "inner": layout.inner,
        "classes": layout.classes,
        "rows": layout.rows,
        "ignore_index": spec.ignore_index,
        "first_class": spec.first_class,
        "total_classes": spec.total_classes or layout.classes,
        "target_scale": spec.target_scale,
        "target_shift": spec.target_shift(layout.classes),
        "logit_scale": spec.logit_scale,
        "softcap": spec.softcap or 1.0,
        "z_loss": spec.z_loss,
        "DENSE": dense,
        "SPREAD": spread,
        "SOFTCAP": spec.softcap is not None,
        "Z_LOSS": spec.z_loss != 0,
        "FLOOR": spec.floor,
        "UNIT_MASS": spec.unit_mass,
        # A row's start is always a 64-bit offset; those within it only when they must be.
        "INDEX": tl.int32 if reach < 2**31 else tl.int64,
        "ROWS": rows,
        "BLOCK": block,
        # Fusing scale * x - top would leave the largest logit a rounding error away from 0.
        "enable_fp_fusion": spec.logit_scale == 1 and spec.softcap is None,
    }
    return arguments, layout, layout.outer * layout.middle * cdiv(layout.inner, rows)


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
    arguments, layout, groups = _shared_arguments(inputs, spec, out=log_prob, stats=stats)
    saved = inputs.logits.new_empty((3, layout.rows), dtype=working_dtype(inputs.logits.dtype))
    per_row = spec.reduction == "none"
    outputs = LossOutputs(
        loss=saved.new_empty(layout.row_shape if per_row else ()),
        saved=saved,
        divisor=saved.new_empty(()) if spec.reduction == "mean" else None,
        entropy=saved.new_empty(layout.row_shape) if stats else None,
        argmax=saved.new_empty(layout.row_shape, dtype=torch.int64) if stats else None,
        log_prob=arguments["out"],
    )
    partials = saved.new_empty((groups, 3), dtype=torch.float64)
    labels_are_good = saved.new_empty((), dtype=torch.int32)
    launch(
        forward_kernel,
        saved.device,
        groups,
        **arguments,
        saved=saved,
        losses=outputs.loss if per_row else None,
        entropy=outputs.entropy,
        argmax=outputs.argmax,
        partials=partials,
    )
    launch(
        reduce_kernel,
        saved.device,
        1,
        partials=partials,
        programs=groups,
        normalizer=normalizer,
        loss=None if per_row else outputs.loss,
        divisor=outputs.divisor,
        labels_are_good=labels_are_good,
        num_warps=8,
    )
    if not arguments["DENSE"]:
        assert_on_device(labels_are_good)
    return outputs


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
    arguments, layout, groups = _shared_arguments(inputs, spec, out=True, inplace=inplace)
    if saved is None and not arguments["DENSE"]:  # no forward has seen these labels
        bad = bad_labels(inputs.target, arguments["total_classes"], spec.ignore_index)
        assert_on_device(~bad.any())
    launch(
        backward_kernel,
        upstream.device,
        groups * cdiv(layout.classes, BACKWARD_TILES * arguments["BLOCK"]),
        **arguments,
        saved=saved,
        upstream=upstream,
        divisor=divisor,
        TILES=BACKWARD_TILES,
        UPSTREAM_STEP=int(upstream.numel() > 1),
    )
    return arguments["out"]
