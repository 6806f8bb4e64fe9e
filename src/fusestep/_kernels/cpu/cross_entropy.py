"""Chooses and launches the cross-entropy kernels."""

import functools
import math
import os
import struct

import torch
from torch import Tensor

from .. import reference
from ..contract import LossInputs, LossOutputs, LossSpec, working_dtype
from ..labels import label_error
from ..layout import Layout, arrange
from ..pages import HUGE_PAGE, prefer_huge_pages
from .build import Kernel, kernel
from .jobs import TILE_CLASSES, LossAddresses, LossPlan, LossVariant
from .threads import launch, pack

BLOCK_ELEMENTS = 1 << 15  # enough to pay for waking a thread
FEWEST_BLOCKS, MOST_BLOCKS = 4 * (os.cpu_count() or 1), 256
HUGE_PAGES_A_BLOCK = 4  # or two threads would fault in, and clear, the same page of a fresh output

_CPU = torch.device("cpu")
_pack_addresses = struct.Struct(f"{len(LossAddresses._fields) - 1}qd").pack


def _choose_direction(layout: Layout, dense: bool, out: bool) -> tuple[bool, bool, bool]:
    """(across_rows, strided, tiled) for the variant."""
    operands = [layout.logits] + [layout.target] * dense + [layout.out] * out
    classes_adjacent = all(strides.classes == 1 for strides in operands)
    if layout.inner >= 8 and layout.classes < 2**31:
        if all(strides.inner == 1 for strides in operands):
            return True, False, False
        if classes_adjacent and layout.classes in TILE_CLASSES:
            return True, False, True
        if layout.classes in range(TILE_CLASSES.stop):
            return True, True, False
    return False, not classes_adjacent, False


@functools.lru_cache(maxsize=1024)
def _prepare(
    name: str,
    layout: Layout,
    spec: LossSpec,
    logits: torch.dtype,
    target: torch.dtype,
    class_weight: bool,
    stats: bool,
    log_prob: bool,
) -> tuple[Kernel, bytes, int]:
    dense = target is not torch.int64
    spread = dense or spec.target_shift != 0
    writes = log_prob or name == "loss_backward"
    variant = LossVariant(
        logits,
        target,
        *_choose_direction(layout, dense, writes),
        spread=spread,
        class_weight=spread and class_weight,
        scaled=spec.logit_scale != 1 or spec.softcap is not None,
        softcap=spec.softcap is not None,
        floor=spec.floor is not None,
        stats=stats,
        log_prob=log_prob,
    )
    groups_per_line = -(-layout.inner // variant.group_rows)
    groups = layout.outer * layout.middle * groups_per_line
    group_elements = layout.classes * variant.group_rows
    groups_per_block = max(-(-BLOCK_ELEMENTS // group_elements), groups // MOST_BLOCKS)
    if writes:
        whole_pages = HUGE_PAGES_A_BLOCK * HUGE_PAGE // (group_elements * logits.itemsize)
        groups_per_block = max(groups_per_block, min(whole_pages, groups // FEWEST_BLOCKS))
    plan = LossPlan(
        middle=layout.middle,
        inner=layout.inner,
        classes=layout.classes,
        rows=layout.rows,
        logits=layout.logits,
        target=layout.target,
        out=layout.out,
        groups=groups,
        groups_per_line=groups_per_line,
        groups_per_block=groups_per_block,
        blocks=-(-groups // groups_per_block),
        ignores=spec.ignore_index is not None,
        ignore_index=spec.ignore_index or 0,
        first_class=spec.first_class,
        total_classes=spec.total_classes or layout.classes,
        unit_mass=spec.unit_mass,
        target_scale=spec.target_scale,
        target_shift=spec.target_shift,
        logit_scale=spec.logit_scale,
        softcap=spec.softcap or 1.0,
        z_loss=spec.z_loss,
        floor=spec.floor or 0.0,
    )
    return kernel(name, variant), pack(plan), plan.blocks


def _addresses(tensors: tuple[Tensor | None, ...]) -> list[int]:
    """`tensor_list.address` without a call for each tensor, which a tiny loss would feel."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _divide(a: float, b: float) -> float:
    """As IEEE 754 does; Python raises on 0."""
    return a / b if b else a * math.copysign(math.inf, b)


def _bad_label(inputs: LossInputs, spec: LossSpec, layout: Layout) -> Exception:
    labels = inputs.target.view(layout.row_shape)
    error = label_error(labels, spec.total_classes or layout.classes, spec.ignore_index)
    return error or RuntimeError("target was changed by another thread while it was being read")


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
    weighted = inputs.class_weight is not None
    forward, plan, blocks = _prepare(
        "loss_forward", layout, spec, logits.dtype, target.dtype, weighted, stats, log_prob
    )
    dtype = working_dtype(logits.dtype)
    saved = torch.empty(3, layout.rows, dtype=dtype, device=_CPU)
    loss = saved.new_empty(layout.row_shape) if spec.reduction == "none" else None
    entropy = saved.new_empty(layout.row_shape) if stats else None
    argmax = saved.new_empty(layout.row_shape, dtype=torch.int64) if stats else None
    if out is not None:
        prefer_huge_pages(out)

    tensors = (logits, target, *inputs[2:], saved, out, loss, entropy, argmax)
    sums = launch(forward, _pack_addresses(*_addresses(tensors), 0.0) + plan, blocks, 3 * blocks)
    if any(sums[2::3]):
        raise _bad_label(inputs, spec, layout)

    divisor = None
    if loss is None:
        total = sum(sums[0::3])
        if spec.reduction == "mean":
            count = sum(sums[1::3]) if normalizer is None else normalizer.item()
            total = _divide(total, count)
            divisor = _scalar(count, dtype)
        loss = _scalar(total, dtype)
    return LossOutputs(loss, saved, divisor, entropy, argmax, out)


def _scalar(value: float, dtype: torch.dtype) -> Tensor:
    if abs(value) > 3e38:  # scalar_tensor refuses to overflow to infinity
        return torch.scalar_tensor(value, dtype=torch.float64, device=_CPU).to(dtype)
    return torch.scalar_tensor(value, dtype=dtype, device=_CPU)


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
    layout, logits, target, grad = arrange(
        inputs.logits, inputs.target, spec.dim, out=True, inplace=inplace
    )
    assert grad is not None
    weighted = inputs.class_weight is not None
    backward, plan, blocks = _prepare(
        "loss_backward", layout, spec, logits.dtype, target.dtype, weighted, False, saved is None
    )
    if grad is not logits:
        prefer_huge_pages(grad)
    per_row, factor = (None, upstream.item()) if upstream.numel() == 1 else (upstream, 1.0)
    if divisor is not None:
        factor = _divide(factor, divisor.item())

    tensors = (logits, target, *inputs[2:], saved, grad, per_row)
    job = _pack_addresses(*_addresses(tensors), 0, 0, factor) + plan
    if launch(backward, job, blocks, 1)[0]:
        raise _bad_label(inputs, spec, layout)
    return grad
