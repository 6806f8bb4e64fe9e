"""Chooses a loss kernel's variant and its blocks, from a call's shapes and options."""

import os

import torch
from torch import Tensor

from ..plan import Call
from ..tensors.pages import CACHE_LINE, HUGE_PAGE
from .build import instruction_set
from .jobs import LossSettings, LossVariant

BLOCK_ELEMENTS = 1 << 15  # enough to pay for waking a thread
FEWEST_BLOCKS = 4 * (os.cpu_count() or 1)
MOST_BLOCKS = 256
HUGE_PAGES_A_BLOCK = 4  # or two threads would fault in, and clear, the same page of a fresh output

# Row lengths, and the bundle width that is quickest for them. Narrower bundles hold more rows.
FORWARD_BUNDLES = ((range(2, 24), 2), (range(24, 128), 4), (range(128, 1025), 8))
BACKWARD_BUNDLES = ((range(2, 4), 2), (range(4, 128), 4), (range(128, 1025), 8))
LONGEST_GATHERED_ROW = 128
SHORTEST_DOUBLED_ROW = 128  # wider registers need more lanes to hide the latency of exp
LEAST_STREAMED = 32 << 20  # bytes of output. Less may still be in cache when it is next read


def may_stream(logits: Tensor, target: Tensor, out: Tensor | None) -> bool:
    """A `Call`'s placement: the output starts on a cache line, and is not the logits, in cache."""
    return out is not None and out is not logits and out.data_ptr() % CACHE_LINE == 0


def _vector_shape(call: Call) -> tuple[int, int, bool]:
    """The variant's (lanes, width, strided)."""
    layout = call.layout
    operands = [layout.logits]
    if call.dense:
        operands.append(layout.target)
    if call.task.writes:
        operands.append(layout.out)
    lanes = 16 if call.logits_dtype is torch.float64 else 32
    classes_adjacent = all(strides.classes == 1 for strides in operands)
    if layout.inner >= 8 and (call.spec.total_classes or layout.classes) < 2**31:
        if all(strides.inner == 1 for strides in operands):
            return lanes, 1, False
        if classes_adjacent:
            for lengths, width in BACKWARD_BUNDLES if call.task.backward else FORWARD_BUNDLES:
                if layout.classes in lengths:
                    return lanes, width, False
        if layout.classes <= LONGEST_GATHERED_ROW:
            return lanes // 4, 1, True
    return (lanes, lanes, False) if classes_adjacent else (lanes // 4, lanes // 4, True)


def _streams(call: Call, lanes: int, width: int, strided: bool) -> bool:
    layout = call.layout
    size = call.logits_dtype.itemsize
    if not call.placement or strided or width not in (1, lanes):
        return False
    out = layout.out
    steps = (out.outer, out.middle, out.classes if width == 1 else out.inner)
    aligned = all(step * size % CACHE_LINE == 0 for step in steps)
    return aligned and layout.rows * layout.classes * size >= LEAST_STREAMED


def variant_for(call: Call) -> LossVariant:
    spec = call.spec
    soft_target = call.dense or spec.smoothing != 0
    lanes, width, strided = _vector_shape(call)
    long_rows = width > 1 and not strided and call.layout.classes >= SHORTEST_DOUBLED_ROW
    if long_rows and instruction_set().startswith("AVX-512"):
        lanes *= 2
        width *= 2
    return LossVariant(
        call.logits_dtype,
        call.target_dtype,
        lanes,
        width,
        strided,
        soft_target=soft_target,
        class_weight=soft_target and call.task.class_weight,
        scaled=spec.logit_scale != 1 or spec.softcap is not None,
        softcap=spec.softcap is not None,
        floor=spec.floor is not None,
        stats=call.task.stats,
        log_prob=call.task.log_prob,
        streaming=_streams(call, lanes, width, strided),
        extra_intercept=call.task.extra_intercept,
        extra_slope=call.task.extra_slope,
        temperature=call.task.temperature,
    )


def settings_for(call: Call, variant: LossVariant) -> LossSettings:
    spec = call.spec
    layout = call.layout
    groups_per_line = -(-layout.inner // variant.group_rows)
    groups = layout.outer * layout.middle * groups_per_line
    group_elements = layout.classes * variant.group_rows
    groups_per_block = max(-(-BLOCK_ELEMENTS // group_elements), groups // MOST_BLOCKS)
    if call.task.writes:
        whole_pages = HUGE_PAGES_A_BLOCK * HUGE_PAGE // (group_elements * variant.logits.itemsize)
        groups_per_block = max(groups_per_block, min(whole_pages, groups // FEWEST_BLOCKS))
    return LossSettings(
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
        loss_per_row=call.task.per_row,
        ignores=spec.ignore_index is not None,
        ignore_index=spec.ignore_index or 0,
        first_class=spec.first_class,
        total_classes=spec.total_classes or layout.classes,
        unit_mass=spec.unit_mass,
        target_scale=spec.target_scale,
        target_shift=spec.target_shift(layout.classes),
        logit_scale=spec.logit_scale,
        softcap=1.0 if spec.softcap is None else spec.softcap,
        z_loss=spec.z_loss,
        floor=spec.floor or 0.0,
    )
