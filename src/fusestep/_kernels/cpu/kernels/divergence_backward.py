"""Divergence backward: one read of each input, and one write."""

from collections.abc import Callable
from typing import NamedTuple

from ...contract import DivergenceRow
from ..jobs import DivergenceJob, DivergenceVariant
from ..simd.binding import inlined
from ..simd.vector import Vec, fma, full, where
from .common import claim_block, job_reader
from .pairs import Origin, Pairs
from .rows import Group


class Weights(NamedTuple):
    """A class's gradient is per_term * grad_term - per_student * S."""

    per_term: Vec
    per_student: Vec
    # At the top of a confident row that would cancel, so the top has weights of its own.
    top_per_term: Vec
    top_per_student: Vec


def build(variant: DivergenceVariant) -> Callable[[int], None]:
    pairs = Pairs(variant)
    rows = pairs.rows
    step = rows.width
    read_job = job_reader(DivergenceJob)
    locate = inlined(pairs.locate)
    leave = inlined(rows.finish)

    @inlined
    def prepare(job: DivergenceJob, group: Group) -> tuple[Origin, Weights]:
        count = len(DivergenceRow._fields)
        row = DivergenceRow(*(rows.saved(job, group, which).load() for which in range(count)))
        factor = rows.per_row(group, job.at.loss).load() * job.terms.gradient_scale
        sumexp_m1 = row.student_sumexp_m1
        miss = where(sumexp_m1 < 0.5, sumexp_m1 / (1.0 + sumexp_m1), 1.0)
        others = where(sumexp_m1 < 0.5, row.grad_term_below, row.grad_term)
        return pairs.origin(row), Weights(
            factor, factor * row.grad_term, factor * miss, factor * others
        )

    @inlined
    def store_gradient(
        job: DivergenceJob, group: Group, j: Vec, origin: Origin, weights: Weights
    ) -> None:
        scaled, x = pairs.scaled(job, group, j)
        y, slope = pairs.capped(job, scaled)
        terms = pairs.terms(job, y, origin)
        weights = Weights(*map(rows.to_lanes, weights))
        per_term = where(terms.at_top, weights.top_per_term, weights.per_term)
        per_student = where(terms.at_top, weights.top_per_student, weights.per_student)
        grad = fma(per_term, terms.grad_term, -per_student * terms.student) * (terms.base * slope)
        rows.prefetch(job, group, j, backward=True)
        rows.store(job, group, j, grad if rows.along else rows.live_only(group, grad), x)

    @inlined
    def store_zero(job: DivergenceJob, group: Group, j: Vec) -> None:
        rows.out(job, group, j).store(full(0, rows.real))

    def kernel(memory: int) -> None:
        job, _ = read_job(memory)
        settings = job.settings
        while True:
            block = claim_block(memory)
            if block >= settings.blocks:
                return leave()
            first = block * settings.groups_per_block
            for number in range(first, min(first + settings.groups_per_block, settings.groups)):
                group = locate(job, number)
                if group.any_live:
                    origin, weights = prepare(job, group)
                    for j in range(0, settings.classes, step):
                        store_gradient(job, group, j, origin, weights)
                else:
                    for j in range(0, settings.classes, step):
                        store_zero(job, group, j)

    return kernel
