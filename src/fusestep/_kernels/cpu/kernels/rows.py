"""How the loss kernels see their rows.

They take a group of rows at a time and step along its classes. A vector holds `width` classes of
each row in the group, in one of three ways:

- along: many classes of one row. For long rows.
- bundled: a few classes of a few rows. Short rows then share the work done once a row.
- across: one class of many rows. For a class axis that is not last.

Numbers that belong to a row are vectors with a lane for each row of the group, so the same code
serves all three.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from llvmlite import ir

from ...contract import working_dtype
from ...tensors.layout import Strides
from ..jobs import LossJob, LossVariant
from ..simd.access import Pieces, Span, element, finish_streaming, gather
from ..simd.conversion import HALF_UP, elements_by_lane, lane_order, working_type
from ..simd.maths import tanh_and_slope
from ..simd.vector import (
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
    halves,
    iota,
    maximum,
    minimum,
    where,
)

TOP, SUMEXP_M1, SOFT_MASS = range(3)  # the rows of `saved`
IGNORED, BAD = -1, -2  # in place of a label
# Vectors summed in the working precision before the sum moves to float64. This bounds the
# rounding error, however long the row.
RUN = 32
LEAST_PREFETCH = 512  # elements ahead


class Group(NamedTuple):
    first_row: Vec
    rows_left: Vec  # in the line; the group's lanes past this are padding
    logits: Vec  # the addresses of the first row's first class
    target: Vec
    out: Vec
    live: Vec  # a real row, and not ignored
    label: Vec  # among these logits' classes, or -1
    any_live: Vec
    all_live: Vec
    any_bad_label: Vec
    sharpness: Vec  # 1 / temperature


def _loaded_or(address: Vec, load: Callable[[], Vec], default: Vec) -> Vec:
    """In float64. An absent tensor has the address 0."""
    return branch(address == 0, lambda: default, lambda: load().to(F64))


class RowAccess:
    """Emits one variant's accesses and its logit transform."""

    def __init__(self, variant: LossVariant) -> None:
        self.variant = variant
        self.lanes = variant.lanes
        self.group_rows = variant.group_rows
        self.width = variant.width
        self.across = variant.width == 1
        self.along = variant.group_rows == 1
        self.bundled = not (self.across or self.along)
        self.dtype = working_dtype(variant.logits)
        self.real = working_type(variant.logits)
        self.paired = (
            variant.logits is torch.bfloat16
            and variant.target in (torch.int64, torch.bfloat16)
            and not (self.across or variant.strided or variant.class_weight)
        )
        self._elements = elements_by_lane(self.lanes, self.paired)

    def locate(self, job: LossJob, number: Vec) -> Group:
        settings = job.settings
        variant = self.variant
        line = number // settings.groups_per_line
        inner = (number - line * settings.groups_per_line) * self.group_rows
        outer = branch(line < settings.middle, lambda: line * 0, lambda: line // settings.middle)
        middle = line - outer * settings.middle

        def start(base: Vec, strides: Strides, dtype: torch.dtype) -> Vec:
            offset = outer * strides.outer + middle * strides.middle + inner * strides.inner
            return base + offset * dtype.itemsize

        first_row = line * settings.inner + inner
        rows_left = settings.inner - inner
        labels = Span(torch.int64, job.at.target + first_row * 8, self.group_rows, rows_left)
        given = full(0, I64) if variant.dense else labels.load()
        if not variant.dense:
            known = where((given >= 0) & (given < settings.total_classes), given, BAD)
            given = where(
                (given == settings.ignore_index) & (settings.ignores != 0), IGNORED, known
            )
        # With several rows a group there are under 2^31 classes, and narrow lanes are cheaper.
        given = given if self.along else labels.pad(given.to(I32), IGNORED)
        live = given >= 0
        local = given - settings.first_class
        label = where((local >= 0) & (local < settings.classes), local, -1)
        sharpness = full(1, self.real, self.group_rows)
        if variant.temperature:
            address = job.at.temperature + first_row * self.dtype.itemsize
            sharpness = 1.0 / Span(self.dtype, address, self.group_rows, rows_left).load()
        return Group(
            first_row,
            rows_left,
            start(job.at.logits, settings.logits, variant.logits),
            start(job.at.target, settings.target, variant.target),
            start(job.at.out, settings.out, variant.logits),
            live,
            label,
            any_lane(live),
            ~any_lane(~live),
            any_lane(given == BAD),
            sharpness,
        )

    # One number a row.

    def per_row(self, group: Group, base: Vec, dtype: torch.dtype | None = None) -> Span:
        dtype = dtype or self.dtype
        address = base + group.first_row * dtype.itemsize
        return Span(dtype, address, self.group_rows, group.rows_left)

    def saved(self, job: LossJob, group: Group, which: int) -> Span:
        return self.per_row(group, job.at.saved + job.settings.rows * (which * self.dtype.itemsize))

    def per_row_factor(self, group: Group, base: Vec) -> Vec:
        """In float64; 1 if the tensor is absent."""
        return self._one_unless(base, lambda: self.per_row(group, base).load())

    def live_only(self, group: Group, x: Vec) -> Vec:
        """0 for the other rows, whatever `x` holds. It has a lane a row, or all the lanes."""
        live = group.live if x.lanes == self.group_rows else self.to_lanes(group.live)
        return branch(group.all_live, lambda: x, lambda: where(live, x, 0.0))

    def scalar_or(self, address: Vec, default: Vec) -> Vec:
        """A 0-D tensor's value in float64, if it is present."""
        return _loaded_or(address, element(self.dtype, address).load, default)

    def label_weight(self, job: LossJob, group: Group) -> Vec:
        """c[label] in float64; 0 if the label is not among these classes."""
        base = job.at.class_weight
        index = maximum(group.label, 0).to(I64) + job.settings.first_class
        weight = self._one_unless(base, lambda: gather(self.dtype, base, index))
        return where(group.label >= 0, weight, 0.0)

    def _one_unless(self, base: Vec, load: Callable[[], Vec]) -> Vec:
        return _loaded_or(base, load, full(1, F64, self.group_rows))

    def label_offsets(self, group: Group, strides: Strides) -> Vec:
        """In elements from the group's first; 0 where the label is not among these classes."""
        spaced = self.across or self.variant.strided
        offsets = iota(self.group_rows, I64) * strides.inner
        offsets += group.label.to(I64) * (strides.classes if spaced else 1)
        return where(group.label >= 0, offsets, 0)

    def label_logit(self, job: LossJob, group: Group) -> Vec:
        return gather(
            self.variant.logits, group.logits, self.label_offsets(group, job.settings.logits)
        )

    def over_classes(self, x: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        """From a vector's lanes to one number a row."""
        if self.along:
            return fold(x, combine)
        if self.paired:
            x = combine(*halves(x))
        while x.lanes > self.group_rows:
            x = combine(*(x.shuffle(list(range(k, x.lanes, 2))) for k in (0, 1)))
        return x

    def to_lanes(self, x: Vec) -> Vec:
        """From one number a row to a vector's lanes."""
        return x.shuffle([index // self.width for index in self._elements])

    # One vector, at step `j`: a multiple of `width`.

    def first_class(self, job: LossJob, j: Vec) -> Vec:
        """A bundle's second step overlaps its first as far as it must, so none needs a mask."""
        return maximum(j - (-job.settings.classes & (self.width - 1)), 0) if self.bundled else j

    def lane_classes(self, element: ir.Type = I32) -> Vec:
        """Counted from the step's first."""
        return lane_order(self.lanes, self.paired, element) & (self.width - 1)

    def logits(self, job: LossJob, group: Group, j: Vec) -> Span | Pieces:
        return self._place(job, group, j, self.variant.logits, group.logits, job.settings.logits)

    def target(self, job: LossJob, group: Group, j: Vec) -> Span | Pieces:
        return self._place(job, group, j, self.variant.target, group.target, job.settings.target)

    def out(self, job: LossJob, group: Group, j: Vec) -> Span | Pieces:
        place = self._place(job, group, j, self.variant.logits, group.out, job.settings.out)
        streaming = self.variant.streaming
        return place._replace(streaming=streaming) if isinstance(place, Span) else place

    def _place(
        self, job: LossJob, group: Group, j: Vec, dtype: torch.dtype, base: Vec, strides: Strides
    ) -> Span | Pieces:
        if self.bundled:  # spare rows repeat the last real one
            pitch = strides.inner * dtype.itemsize
            last = minimum(group.rows_left - 1, self.group_rows) * pitch
            starts = [base + minimum(pitch * row, last) for row in range(self.group_rows)]
            return Pieces(dtype, starts, self.first_class(job, j), self.width, self.paired)
        across = self.across
        strided = self.variant.strided
        address = base + (j * strides.classes if across or strided else j) * dtype.itemsize
        count = group.rows_left if across else job.settings.classes - j
        stride = None
        if strided:
            stride = strides.inner if across else strides.classes
        return Span(dtype, address, self.lanes, count, stride, self.paired)

    def prefetch(
        self, job: LossJob, group: Group, j: Vec, *, backward: bool = False, reread: int = 1
    ) -> None:
        """Fetch a vector's worth of what is to come. Forward passes over `reread` inputs twice."""
        variant = self.variant
        settings = job.settings
        streams = [(group.logits, variant.logits, settings.logits)]
        if variant.dense:
            streams.append((group.target, variant.target, settings.target))
        if backward and not variant.streaming:
            streams.append((group.out, variant.logits, settings.out))
        for index, (base, dtype, strides) in enumerate([] if variant.strided else streams):
            if self.across:
                ahead = j * strides.classes + 2 * self.lanes
            elif self.along and (backward or index >= reread):
                ahead = j + LEAST_PREFETCH  # it is read once, so further on in this row
            else:  # the next group, whose rows usually lie end to end
                ahead = maximum(strides.inner * self.group_rows, LEAST_PREFETCH)
                ahead += j * self.group_rows
            Span(dtype, base, self.lanes).prefetch(ahead * dtype.itemsize)

    def pad(self, job: LossJob, group: Group, j: Vec, x: Vec, filler: Operand) -> Vec:
        """`filler` in the lanes that are not this step's classes. Spare rows need no such care."""
        if self.across:
            return x
        own = job.settings.classes - j
        if self.bundled:
            own = self.first_class(job, j + self.width)
        x = x.broadcast(self.lanes)
        return branch(
            own >= self.width, lambda: x, lambda: where(self.lane_classes() < own, x, filler)
        )

    def store(self, job: LossJob, group: Group, j: Vec, x: Vec, logits: Vec) -> None:
        """In place, the logits that the next step overlaps must stay as they were."""
        x = self.pad(job, group, j, x, logits) if self.bundled else x
        self.out(job, group, j).store(x, HALF_UP)

    def soft_part(self, job: LossJob, group: Group, j: Vec) -> Vec:
        """q, but for an index target's own term."""
        settings = job.settings
        q = full(1, self.real) * settings.target_shift
        if self.variant.dense:
            q = fma(self.target(job, group, j).load().to(self.real), settings.target_scale, q)
        if self.variant.class_weight:
            first = self.first_class(job, j)
            weights = element(self.dtype, job.at.class_weight, settings.first_class + first)
            present = settings.classes - j if self.along else None
            loaded = weights._replace(lanes=self.width, present=present).load()
            q *= loaded.shuffle([index % self.width for index in self._elements])
        return q

    # From a logit x to z - top.

    def scale(self, job: LossJob, x: Vec) -> Vec:
        """The part of the transform that can change which logit is largest."""
        return x * (job.settings.logit_scale / job.settings.softcap) if self.variant.scaled else x

    def cap(self, job: LossJob, scaled: Vec) -> tuple[Vec, Operand]:
        """z, and the softcap's slope there."""
        if not self.variant.softcap:
            return scaled, 1.0
        tanh, slope = tanh_and_slope(scaled)
        return tanh * job.settings.softcap, slope

    def over_temperature(self, group: Group, x: Vec) -> Vec:
        """It has a lane a row, or all the lanes."""
        if not self.variant.temperature:
            return x
        is_per_row = x.lanes == self.group_rows
        sharpness = group.sharpness if is_per_row else self.to_lanes(group.sharpness)
        return x * sharpness

    def below_top(self, job: LossJob, group: Group, x: Vec, top: Vec) -> tuple[Vec, Operand]:
        """z - top, and the softcap's slope."""
        z, slope = self.cap(job, self.scale(job, x))
        z = self.over_temperature(group, z)
        return maximum(z - top, job.settings.floor) if self.variant.floor else z - top, slope

    def finish(self) -> None:
        if self.variant.streaming:
            finish_streaming()

    def lowest(self) -> Vec:
        return full(-math.inf, self.real, self.lanes)
