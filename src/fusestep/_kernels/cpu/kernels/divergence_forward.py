"""Divergence forward: passes for the rows' largest logits, their two softmaxes, and the terms.

Only the first reads memory. The last is the longest, and fetches the next rows while it computes.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ...contract import DivergenceRow
from ...series import UNDERFLOW
from ..jobs import DivergenceJob, DivergenceVariant
from ..simd.binding import inlined
from ..simd.maths import exp_factors, log1p
from ..simd.vector import F64, Vec, fma, full, maximum, where
from .common import claim_block, job_reader
from .pairs import Both, Origin, Pairs
from .rows import RUN, Group


class SoftmaxSums(NamedTuple):
    """With d = (y - top) / temperature."""

    student_below: Vec  # exp(d) where d != 0
    student_ties: Vec  # 1 where d == 0
    teacher_below: Vec
    teacher_ties: Vec
    mean_depth: Vec  # the student's exp(d) * d


class TermSums(NamedTuple):
    divergence: Vec
    difference: Vec
    grad_term: Vec
    grad_term_below: Vec


Sums = TypeVar("Sums", SoftmaxSums, TermSums)


def build(variant: DivergenceVariant) -> Callable[[int], None]:
    pairs = Pairs(variant)
    rows = pairs.rows
    step = rows.width
    read_job = job_reader(DivergenceJob)
    locate = inlined(pairs.locate)
    origin_of = inlined(pairs.origin)

    def zeros(kind: type[Sums], wide: bool) -> Callable[[], Sums]:
        @inlined
        def no_sums() -> Sums:
            zero = full(0, F64, rows.group_rows) if wide else full(0, rows.real, rows.lanes)
            return kind(*[zero] * len(kind._fields))

        return no_sums

    no_softmax = zeros(SoftmaxSums, wide=True)
    no_softmax_run = zeros(SoftmaxSums, wide=False)
    no_terms = zeros(TermSums, wide=True)
    no_terms_run = zeros(TermSums, wide=False)

    @inlined
    def add_run(sums: Sums, run: Sums) -> Sums:
        folded = (rows.over_classes(lanes, operator.add) for lanes in run)
        return type(sums)(*map(operator.add, sums, folded))

    def transformed(job: DivergenceJob, group: Group, j: Vec) -> Both:
        return pairs.padded(job, group, j, pairs.capped(job, pairs.scaled(job, group, j)[0])[0])

    @inlined
    def lowest() -> Both:
        return Both(rows.lowest(), rows.lowest())

    @inlined
    def raise_peaks(job: DivergenceJob, group: Group, j: Vec, peaks: Both) -> Both:
        return Both(
            *map(maximum, peaks, pairs.padded(job, group, j, pairs.scaled(job, group, j)[0]))
        )

    @inlined
    def tops_of(job: DivergenceJob, peaks: Both) -> Both:
        return pairs.capped(job, Both(*(rows.over_classes(peak, maximum) for peak in peaks)))[0]

    @inlined
    def add_softmax(
        job: DivergenceJob, group: Group, j: Vec, tops: Both, sums: SoftmaxSums
    ) -> SoftmaxSums:
        sides = zip(transformed(job, group, j), map(rows.to_lanes, tops), strict=True)
        own, other = ((y - top) * job.terms.sharpness for y, top in sides)
        power, fraction = exp_factors(own)
        other_power, other_fraction = exp_factors(other)
        return SoftmaxSums(
            fma(where(own == 0, 0.0, power), fraction, sums.student_below),
            where(own == 0, sums.student_ties + 1.0, sums.student_ties),
            fma(where(other == 0, 0.0, other_power), other_fraction, sums.teacher_below),
            where(other == 0, sums.teacher_ties + 1.0, sums.teacher_ties),
            fma(power * fraction, maximum(own, UNDERFLOW), sums.mean_depth),
        )

    @inlined
    def finish_softmax(
        job: DivergenceJob, group: Group, tops: Both, sums: SoftmaxSums
    ) -> DivergenceRow:
        sumexp_m1 = sums.student_below + (sums.student_ties - 1.0)
        teacher_sumexp_m1 = sums.teacher_below + (sums.teacher_ties - 1.0)
        log_sum = log1p(sumexp_m1, rows.real)
        entropy = rows.live_only(group, log_sum - sums.mean_depth / (1.0 + sumexp_m1))
        rows.per_row(group, job.at.entropy).store(entropy)
        shift = log_sum - log1p(teacher_sumexp_m1, rows.real)
        return DivergenceRow(
            *tops,
            sumexp_m1,
            teacher_sumexp_m1,
            shift,
            grad_term=sumexp_m1,
            grad_term_below=sumexp_m1,
        )

    @inlined
    def add_terms(
        job: DivergenceJob, group: Group, j: Vec, origin: Origin, sums: TermSums
    ) -> TermSums:
        rows.prefetch(job, group, j, reread=2)
        terms = pairs.terms(job, transformed(job, group, j), origin)
        below = where(terms.at_top, 0.0, terms.grad_term)
        parts = zip((terms.divergence, terms.difference, terms.grad_term, below), sums, strict=True)
        return TermSums(*(fma(terms.base, part, total) for part, total in parts))

    def store(job: DivergenceJob, group: Group, divergence: Vec, row: DivergenceRow) -> None:
        rows.per_row(group, job.at.loss).store(divergence)
        for which, value in enumerate(row):
            rows.saved(job, group, which).store(value)

    @inlined
    def finish(job: DivergenceJob, group: Group, row: DivergenceRow, sums: TermSums) -> None:
        error = sums.difference * sums.difference * job.terms.curvature * 0.5
        divergence = rows.live_only(group, maximum(sums.divergence - error, 0.0))
        store(
            job,
            group,
            divergence,
            row._replace(grad_term=sums.grad_term, grad_term_below=sums.grad_term_below),
        )

    @inlined
    def skip(job: DivergenceJob, group: Group) -> None:
        zero = full(0, F64)
        rows.per_row(group, job.at.entropy).store(zero)
        store(job, group, zero, DivergenceRow(*[zero] * len(DivergenceRow._fields)))

    def kernel(memory: int) -> None:
        job, _ = read_job(memory)
        settings = job.settings
        classes = settings.classes
        while True:
            block = claim_block(memory)
            if block >= settings.blocks:
                return
            first = block * settings.groups_per_block
            for number in range(first, min(first + settings.groups_per_block, settings.groups)):
                group = locate(job, number)
                if not group.any_live:
                    skip(job, group)
                    continue

                peaks = lowest()
                for j in range(0, classes, step):
                    peaks = raise_peaks(job, group, j, peaks)
                tops = tops_of(job, peaks)

                softmax = no_softmax()
                for start in range(0, classes, RUN * step):
                    softmax_run = no_softmax_run()
                    for j in range(start, min(start + RUN * step, classes), step):
                        softmax_run = add_softmax(job, group, j, tops, softmax_run)
                    softmax = add_run(softmax, softmax_run)
                row = finish_softmax(job, group, tops, softmax)

                origin = origin_of(row)
                terms = no_terms()
                for start in range(0, classes, RUN * step):
                    terms_run = no_terms_run()
                    for j in range(start, min(start + RUN * step, classes), step):
                        terms_run = add_terms(job, group, j, origin, terms_run)
                    terms = add_run(terms, terms_run)
                finish(job, group, row, terms)

    return kernel
