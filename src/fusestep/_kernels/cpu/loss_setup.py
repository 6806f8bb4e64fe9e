"""Chooses a cross-entropy kernel and its blocks: a pure function of shapes and options."""

import functools
import os
from typing import NamedTuple

import torch

from ..contract import LossSpec
from ..tensors.layout import Layout
from ..tensors.pages import CACHE_LINE, HUGE_PAGE
from .build import Kernel, instruction_set, kernel
from .jobs import LossSettings, LossVariant
from .threads import pack

BLOCK_ELEMENTS = 1 << 15  # enough to pay for waking a thread
FEWEST_BLOCKS, MOST_BLOCKS = 4 * (os.cpu_count() or 1), 256
HUGE_PAGES_A_BLOCK = 4  # or two threads would fault in, and clear, the same page of a fresh output

# Row lengths, and the bundle width that is quickest for them. Narrower bundles hold more rows.
FORWARD_BUNDLES = ((range(2, 24), 2), (range(24, 128), 4), (range(128, 1025), 8))
BACKWARD_BUNDLES = ((range(2, 4), 2), (range(4, 128), 4), (range(128, 1025), 8))
LONGEST_GATHERED_ROW = 128
SHORTEST_DOUBLED_ROW = 128  # wider registers need more lanes to hide the latency of exp
LEAST_STREAMED = 32 << 20  # bytes of output. Less may still be in cache when it is next read


class Request(NamedTuple):
    spec: LossSpec
    layout: Layout
    logits_dtype: torch.dtype
    target_dtype: torch.dtype
    class_weight: bool
    per_row: bool  # the loss; for backward, the upstream gradient
    log_prob: bool
    may_stream: bool  # the output starts on a cache line, and is not the logits, which are in cache
    stats: bool = False
    backward: bool = False
    level: bool = False
    tilt: bool = False

    @property
    def writes(self) -> bool:
        """Something of the logits' shape."""
        return self.backward or self.log_prob


class Setup(NamedTuple):
    kernel: Kernel
    settings: bytes
    blocks: int


def _vector_shape(request: Request, dense: bool) -> tuple[int, int, bool]:
    """The variant's (lanes, width, strided)."""
    layout = request.layout
    operands = [layout.logits] + [layout.target] * dense + [layout.out] * request.writes
    lanes = 16 if request.logits_dtype is torch.float64 else 32
    classes_adjacent = all(strides.classes == 1 for strides in operands)
    if layout.inner >= 8 and (request.spec.total_classes or layout.classes) < 2**31:
        if all(strides.inner == 1 for strides in operands):
            return lanes, 1, False
        if classes_adjacent:
            for lengths, width in BACKWARD_BUNDLES if request.backward else FORWARD_BUNDLES:
                if layout.classes in lengths:
                    return lanes, width, False
        if layout.classes <= LONGEST_GATHERED_ROW:
            return lanes // 4, 1, True
    return (lanes, lanes, False) if classes_adjacent else (lanes // 4, lanes // 4, True)


def _streams(request: Request, lanes: int, width: int, strided: bool) -> bool:
    layout, size = request.layout, request.logits_dtype.itemsize
    if not request.may_stream or strided or width not in (1, lanes):
        return False
    out = layout.out
    steps = (out.outer, out.middle, out.classes if width == 1 else out.inner)
    aligned = all(step * size % CACHE_LINE == 0 for step in steps)
    return aligned and layout.rows * layout.classes * size >= LEAST_STREAMED


def variant_for(request: Request) -> LossVariant:
    spec, dense = request.spec, request.target_dtype is not torch.int64
    spread = dense or spec.smoothing != 0
    lanes, width, strided = _vector_shape(request, dense)
    long_rows = width > 1 and not strided and request.layout.classes >= SHORTEST_DOUBLED_ROW
    if long_rows and instruction_set().startswith("AVX-512"):
        lanes, width = 2 * lanes, 2 * width
    return LossVariant(
        request.logits_dtype,
        request.target_dtype,
        lanes,
        width,
        strided,
        spread=spread,
        class_weight=spread and request.class_weight,
        scaled=spec.logit_scale != 1 or spec.softcap is not None,
        softcap=spec.softcap is not None,
        floor=spec.floor is not None,
        stats=request.stats,
        log_prob=request.log_prob,
        streaming=_streams(request, lanes, width, strided),
        level=request.level,
        tilt=request.tilt,
    )


def settings_for(request: Request, variant: LossVariant) -> LossSettings:
    spec, layout = request.spec, request.layout
    groups_per_line = -(-layout.inner // variant.group_rows)
    groups = layout.outer * layout.middle * groups_per_line
    group_elements = layout.classes * variant.group_rows
    groups_per_block = max(-(-BLOCK_ELEMENTS // group_elements), groups // MOST_BLOCKS)
    if request.writes:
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
        loss_per_row=request.per_row,
        ignores=spec.ignore_index is not None,
        ignore_index=spec.ignore_index or 0,
        first_class=spec.first_class,
        total_classes=spec.total_classes or layout.classes,
        unit_mass=spec.unit_mass,
        target_scale=spec.target_scale,
        target_shift=spec.target_shift(layout.classes),
        logit_scale=spec.logit_scale,
        softcap=spec.softcap or 1.0,
        z_loss=spec.z_loss,
        floor=spec.floor or 0.0,
    )


def may_stream(out: torch.Tensor | None, logits: torch.Tensor) -> bool:
    return out is not None and out is not logits and out.data_ptr() % CACHE_LINE == 0


@functools.lru_cache(maxsize=1024)
def setup_for(request: Request) -> Setup:
    variant = variant_for(request)
    settings = settings_for(request, variant)
    name = "loss_backward" if request.backward else "loss_forward"
    return Setup(kernel(name, variant), pack(settings), settings.blocks)
