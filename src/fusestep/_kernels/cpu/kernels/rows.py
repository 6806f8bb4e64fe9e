"""How the cross-entropy kernels see their rows.

They take a group of rows at a time and step along its classes. A vector holds either many
classes of one row, or one class of many rows; the second suits narrow rows and a class axis that
is not last. Numbers that belong to a row are vectors with a lane for each row of the group, so
the same arithmetic serves both. Narrow rows that lie one after another in memory are first
transposed into a tile on the stack.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ...contract import working_dtype
from ...layout import Strides
from ..jobs import TILE_CLASSES, LossJob, LossVariant
from ..simd.access import Span, element, gather, stack_buffer, working_type
from ..simd.maths import tanh_and_slope
from ..simd.vector import (
    BOOL,
    F64,
    I64,
    Operand,
    Vec,
    any_lane,
    branch,
    fma,
    fold,
    full,
    iota,
    maximum,
    minimum,
    transpose,
    where,
)

TOP, REST, SPREAD = range(3)  # the rows of `saved`


class Group(NamedTuple):
    first_row: Vec
    rows_left: Vec  # in the line; the group's lanes past this are padding
    logits: Vec  # the addresses of the first row's first class
    target: Vec
    out: Vec
    tiles: Vec  # the logits' (which the output replaces), then a dense target's
    live: Vec  # a real row, and not ignored
    label: Vec  # among these logits' classes, or -1
    any_live: Vec
    any_bad_label: Vec


class Rows:
    """Emits one variant's accesses and its logit transform."""

    def __init__(self, variant: LossVariant) -> None:
        self.variant = variant
        self.lanes = variant.lanes
        self.group_rows = variant.group_rows
        self.step = 1 if variant.across_rows else variant.lanes  # classes a vector
        self.dtype = working_dtype(variant.logits)
        self.real = working_type(variant.logits)
        self.paired = (
            variant.logits is torch.bfloat16
            and variant.target in (torch.int64, torch.bfloat16)
            and not (variant.across_rows or variant.strided or variant.class_weight)
        )
        self.tile_bytes = TILE_CLASSES.stop * self.lanes * self.dtype.itemsize
        self.square = self.lanes // 2  # tiles are transposed in squares of this size

    def locate(self, job: LossJob, number: Vec) -> Group:
        plan, variant = job.plan, self.variant
        line = number // plan.groups_per_line
        inner = (number - line * plan.groups_per_line) * self.group_rows
        outer = branch(line < plan.middle, lambda: line * 0, lambda: line // plan.middle)
        middle = line - outer * plan.middle

        def start(base: Vec, strides: Strides, dtype: torch.dtype) -> Vec:
            offset = outer * strides.outer + middle * strides.middle + inner * strides.inner
            return base + offset * dtype.itemsize

        first_row, rows_left = line * plan.inner + inner, plan.inner - inner
        live = iota(self.group_rows, I64) < rows_left
        label, bad = full(-1, I64, self.group_rows), full(0, BOOL)
        if not variant.dense:
            labels = Span(torch.int64, job.at.target + first_row * 8, self.group_rows, rows_left)
            given = labels.load()
            live &= (given != plan.ignore_index) | (plan.ignores == 0)
            bad = live & ((given < 0) | (given >= plan.total_classes))
            live &= ~bad
            local = given - plan.first_class
            label = where(live & (local >= 0) & (local < plan.classes), local, -1)
        return Group(
            first_row,
            rows_left,
            start(job.at.logits, plan.logits, variant.logits),
            start(job.at.target, plan.target, variant.target),
            start(job.at.out, plan.out, variant.logits),
            stack_buffer(self.tile_bytes * (1 + variant.dense) * variant.tiled),
            live,
            label,
            any_lane(live),
            any_lane(bad),
        )

    # One number a row.

    def per_row(self, group: Group, base: Vec, dtype: torch.dtype | None = None) -> Span:
        dtype = dtype or self.dtype
        address = base + group.first_row * dtype.itemsize
        return Span(dtype, address, self.group_rows, group.rows_left)

    def saved(self, job: LossJob, group: Group, which: int) -> Span:
        return self.per_row(group, job.at.saved + job.plan.rows * (which * self.dtype.itemsize))

    def per_row_factor(self, group: Group, base: Vec) -> Vec:
        """In float64; 1 if the tensor is absent."""
        return self._one_unless(base, lambda: self.per_row(group, base).load())

    def scalar_or(self, address: Vec, default: Vec) -> Vec:
        """A 0-D tensor's value in float64, if it is present."""
        value = element(self.dtype, address)
        return branch(address == 0, lambda: default, lambda: value.load().to(F64))

    def label_weight(self, job: LossJob, group: Group) -> Vec:
        """c[label] in float64; 0 if the label is not among these classes."""
        base, index = job.at.class_weight, maximum(group.label, 0) + job.plan.first_class
        weight = self._one_unless(base, lambda: gather(self.dtype, base, index))
        return where(group.label >= 0, weight, 0.0)

    def _one_unless(self, base: Vec, load: Callable[[], Vec]) -> Vec:
        return branch(base == 0, lambda: full(1, F64, self.group_rows), lambda: load().to(F64))

    def label_logit(self, job: LossJob, group: Group) -> Vec:
        strides = job.plan.logits
        row = minimum(iota(self.group_rows, I64), group.rows_left - 1)
        offset = row * strides.inner + maximum(group.label, 0) * strides.classes
        return gather(self.variant.logits, group.logits, offset)

    def over_classes(self, x: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        return x if self.variant.across_rows else fold(x, combine)

    # One vector at class `j`.

    def logits(self, job: LossJob, group: Group, j: Vec) -> Span:
        if self.variant.tiled:
            return self._tile(group.tiles, j)
        return self._span(job, group, j, self.variant.logits, group.logits, job.plan.logits)

    def target(self, job: LossJob, group: Group, j: Vec) -> Span:
        if self.variant.tiled:
            return self._tile(group.tiles + self.tile_bytes, j)
        return self._span(job, group, j, self.variant.target, group.target, job.plan.target)

    def out(self, job: LossJob, group: Group, j: Vec) -> Span:
        if self.variant.tiled:
            return self._tile(group.tiles, j)
        return self._span(job, group, j, self.variant.logits, group.out, job.plan.out)

    def prefetch(self, span: Span, strides: Strides) -> None:
        """Fetch the same class of rows that are yet to come."""
        if not (self.variant.strided or self.variant.tiled):
            rows_ahead = 2 * self.lanes if self.variant.across_rows else 1
            span.prefetch(strides.inner * (rows_ahead * span.dtype.itemsize))

    def _tile(self, base: Vec, j: Vec, first_row: int = 0, lanes: int | None = None) -> Span:
        address = base + (j * self.lanes + first_row) * self.dtype.itemsize
        return Span(self.dtype, address, lanes or self.lanes)

    def _span(
        self, job: LossJob, group: Group, j: Vec, dtype: torch.dtype, base: Vec, strides: Strides
    ) -> Span:
        across, strided = self.variant.across_rows, self.variant.strided
        address = base + (j * strides.classes if across or strided else j) * dtype.itemsize
        count = group.rows_left if across else job.plan.classes - j
        stride = (strides.inner if across else strides.classes) if strided else None
        return Span(dtype, address, self.lanes, count, stride, self.paired)

    def pad(self, job: LossJob, group: Group, j: Vec, x: Vec, filler: float) -> Vec:
        """Keep the lanes past the last class out of a row's sums. Spare rows need no such care."""
        return x if self.variant.across_rows else self.logits(job, group, j).pad(x, filler)

    def spread_target(self, job: LossJob, group: Group, j: Vec) -> Vec:
        """q, but for an index target's own term."""
        plan = job.plan
        q = full(1, self.real) * plan.target_shift
        if self.variant.dense:
            q = fma(self.target(job, group, j).load().to(self.real), plan.target_scale, q)
        if self.variant.class_weight:
            weights = element(self.dtype, job.at.class_weight, plan.first_class + j)
            q *= weights._replace(lanes=self.step, present=plan.classes - j).load()
        return q

    # Tiles. The last square of a row overlaps the one before it, so that none needs a mask.

    def fill_tiles(self, job: LossJob, group: Group, j: Vec) -> None:
        plan, variant = job.plan, self.variant
        operands = [(variant.logits, group.logits, plan.logits)]
        operands += [(variant.target, group.target, plan.target)] * variant.dense
        for index, operand in enumerate(operands):
            for in_memory, in_tile in self._squares(job, group, j, *operand, index):
                in_memory[0].prefetch(operand[2].inner * (self.lanes * operand[0].itemsize))
                columns = transpose([span.load().to(self.real) for span in in_memory])
                for span, column in zip(in_tile, columns, strict=True):
                    span.store(column)

    def empty_tile(self, job: LossJob, group: Group, j: Vec) -> None:
        squares = self._squares(job, group, j, self.variant.logits, group.out, job.plan.out, 0)
        # Spare rows land on the last real one, which is written after them.
        for in_memory, in_tile in reversed(squares):
            rows = transpose([span.load() for span in in_tile])
            for span, row in reversed(list(zip(in_memory, rows, strict=True))):
                span.store(row)

    def _squares(
        self,
        job: LossJob,
        group: Group,
        j: Vec,
        dtype: torch.dtype,
        base: Vec,
        strides: Strides,
        tile: int,
    ) -> list[tuple[list[Span], list[Span]]]:
        size, tile_base = self.square, group.tiles + tile * self.tile_bytes
        j = minimum(j, job.plan.classes - size)

        def row(index: int) -> Span:
            offset = minimum(group.rows_left - 1, index) * strides.inner + j
            return Span(dtype, base + offset * dtype.itemsize, size)

        return [
            (
                [row(first + k) for k in range(size)],
                [self._tile(tile_base, j + k, first, size) for k in range(size)],
            )
            for first in range(0, self.lanes, size)
        ]

    # From a logit x to z - top.

    def scale(self, job: LossJob, x: Vec) -> Vec:
        """The part of the transform that can change which logit is largest."""
        return x * (job.plan.logit_scale / job.plan.softcap) if self.variant.scaled else x

    def cap(self, job: LossJob, scaled: Vec) -> tuple[Vec, Operand]:
        """z, and the softcap's slope there."""
        if not self.variant.softcap:
            return scaled, 1.0
        tanh, slope = tanh_and_slope(scaled)
        return tanh * job.plan.softcap, slope

    def below_top(self, job: LossJob, x: Vec, top: Vec) -> tuple[Vec, Operand]:
        """z - top, and the softcap's slope."""
        z, slope = self.cap(job, self.scale(job, x))
        return maximum(z - top, job.plan.floor) if self.variant.floor else z - top, slope

    def lowest(self) -> Vec:
        return full(-math.inf, self.real, self.lanes)
