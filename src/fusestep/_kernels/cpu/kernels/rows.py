"""How the cross-entropy kernels see their rows.

They take a group of rows at a time and step along its classes. A vector holds either many
classes of one row, or one class of many rows; the second suits narrow rows and a class axis that
is not last. Numbers that belong to a row are vectors with a lane for each row of the group, so
the same arithmetic serves both.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ...contract import working_dtype
from ...layout import Strides
from ..jobs import LossJob, LossVariant
from ..simd.access import Span, element, gather, working_type
from ..simd.maths import tanh_and_slope
from ..simd.vector import (
    BOOL,
    F64,
    I32,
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
    where,
)

TOP, REST, SPREAD = range(3)  # the rows of `saved`


class Group(NamedTuple):
    first_row: Vec
    rows_left: Vec  # in the line; the group's lanes past this are padding
    logits: Vec  # the addresses of the first row's first class
    target: Vec
    out: Vec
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
        return self._span(job, group, j, self.variant.logits, group.logits, job.plan.logits)

    def target(self, job: LossJob, group: Group, j: Vec) -> Span:
        return self._span(job, group, j, self.variant.target, group.target, job.plan.target)

    def out(self, job: LossJob, group: Group, j: Vec) -> Span:
        return self._span(job, group, j, self.variant.logits, group.out, job.plan.out)

    def _span(
        self, job: LossJob, group: Group, j: Vec, dtype: torch.dtype, base: Vec, strides: Strides
    ) -> Span:
        across, strided = self.variant.across_rows, self.variant.strided
        address = base + (j * strides.classes if across or strided else j) * dtype.itemsize
        count = group.rows_left if across else job.plan.classes - j
        stride = (strides.inner if across else strides.classes) if strided else None
        return Span(dtype, address, self.lanes, count, stride)

    def pad(self, job: LossJob, group: Group, j: Vec, x: Vec, filler: float) -> Vec:
        """Keep the lanes past the last class out of a row's sums. Spare rows need no such care."""
        return x if self.variant.across_rows else self.logits(job, group, j).pad(x, filler)

    def is_label(self, group: Group, j: Vec) -> Vec:
        if self.variant.across_rows:
            return group.label.to(I32) == j
        return iota(self.lanes) == minimum(maximum(group.label - j, -1), self.lanes).to(I32)

    def spread_target(self, job: LossJob, group: Group, j: Vec) -> Vec:
        """q, but for an index target's own term."""
        plan = job.plan
        q = full(1, self.real) * plan.target_shift
        if self.variant.dense:
            q = fma(self.target(job, group, j).load().to(self.real), plan.target_scale, q)
        if self.variant.class_weight:
            weights = element(self.dtype, job.at.class_weight, plan.first_class + j)
            q *= weights._replace(lanes=self.step, count=plan.classes - j).load()
        return q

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
