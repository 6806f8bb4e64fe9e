"""What the divergence kernels share: the student's and teacher's rows, and each class's terms."""

import math
from typing import NamedTuple

from ...contract import DivergenceRow
from ...series import UNDERFLOW
from ..jobs import DivergenceJob, DivergenceTerms, DivergenceVariant
from ..simd.maths import exp, exp_terms, log1p_terms
from ..simd.vector import Operand, Vec, any_lane, fma, where
from .rows import Group, RowAccess


class Both(NamedTuple):
    student: Vec
    teacher: Vec


class Origin(NamedTuple):
    """What a row's classes are measured from, in the working precision."""

    student_top: Vec
    teacher_top: Vec
    top_gap: Vec
    top_lost: Vec
    student_peak: Vec  # the largest probability
    teacher_peak: Vec
    shift: Vec


class Terms(NamedTuple):
    """What each class adds to its row's sums. LLVM drops those that a kernel does not use."""

    base: Vec  # S or T. The next four are in units of it
    divergence: Vec
    grad_term: Vec
    difference: Vec  # S - T
    student: Vec  # S
    at_top: Vec  # of the student


def _exact_difference(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """a - b, and what its rounding lost (Knuth)."""
    rounded = a - b
    part = rounded - a
    lost = (a - (rounded - part)) - (b + part)
    return rounded, where(lost == lost, lost, 0.0)


class Pairs:
    def __init__(self, variant: DivergenceVariant) -> None:
        self.kind = variant.kind
        self.rows = RowAccess(variant.rows)
        self._teacher = RowAccess(
            variant.rows._replace(scaled=variant.teacher_scaled, softcap=variant.teacher_softcap)
        )
        # The difference of two 16-bit numbers loses next to nothing.
        self._compensates = max(variant.rows.logits.itemsize, variant.rows.target.itemsize) > 2

    def locate(self, job: DivergenceJob, number: Vec) -> Group:
        group = self.rows.locate(job, number)
        live = group.live & (self.rows.per_row_factor(group, job.at.row_weight) != 0)
        return group._replace(live=live, any_live=any_lane(live), all_live=~any_lane(~live))

    def _teachers_job(self, job: DivergenceJob) -> DivergenceJob:
        scale = job.terms.teacher_scale
        softcap = job.terms.teacher_softcap
        return job._replace(settings=job.settings._replace(logit_scale=scale, softcap=softcap))

    def scaled(self, job: DivergenceJob, group: Group, j: Vec) -> tuple[Both, Vec]:
        """Before the softcaps; and the student's logits as they are."""
        rows = self.rows
        x = rows.logits(job, group, j).load()
        other = rows.target(job, group, j).load()
        other = self._teacher.scale(self._teachers_job(job), other.to(rows.real))
        return Both(rows.scale(job, x), other), x

    def capped(self, job: DivergenceJob, scaled: Both) -> tuple[Both, Operand]:
        """y, and the slope of the student's softcap."""
        student, slope = self.rows.cap(job, scaled.student)
        return Both(student, self._teacher.cap(self._teachers_job(job), scaled.teacher)[0]), slope

    def padded(self, job: DivergenceJob, group: Group, j: Vec, both: Both) -> Both:
        return Both(*(self.rows.pad(job, group, j, side, -math.inf) for side in both))

    def origin(self, row: DivergenceRow) -> Origin:
        real = self.rows.real
        tops = (row.student_top, row.teacher_top)
        one = fma(row.shift, 0.0, 1.0)  # a NaN on either side then reaches every class
        peaks = (
            one / (1.0 + sumexp_m1) for sumexp_m1 in (row.student_sumexp_m1, row.teacher_sumexp_m1)
        )
        return Origin(*(x.to(real) for x in (*tops, *_exact_difference(*tops), *peaks, row.shift)))

    def terms(self, job: DivergenceJob, y: Both, origin: Origin) -> Terms:
        origin = Origin(*map(self.rows.to_lanes, origin))
        sharpness = job.terms.sharpness
        gap, lost = _exact_difference(*y)
        gap -= origin.top_gap
        if self._compensates:
            gap += lost - origin.top_lost
        ratio = fma(gap, sharpness, -origin.shift)  # log(S / T)

        # One side of each class is its base, and the other is measured in units of that.
        if self.kind == "mixed":
            is_far = ratio * job.terms.orientation > job.terms.crossover
            on_student = is_far ^ (job.terms.orientation < 0)
        else:
            on_student = ratio > 0
        depth = y.student - origin.student_top
        base = exp(where(on_student, depth, y.teacher - origin.teacher_top) * sharpness)
        base *= where(on_student, origin.student_peak, origin.teacher_peak)
        unbounded = where(on_student, -ratio, ratio)  # the log of the other over the base
        u = where(unbounded > UNDERFLOW, unbounded, UNDERFLOW)  # NaN too: -inf on both sides
        e, less_one, below = exp_terms(u)

        difference = where(on_student, -less_one, less_one)
        if self.kind == "mixed":
            term, log_mixture = _mixed(job.terms, is_far, u, e, less_one, below)
            grad_term = where(on_student, -log_mixture, e * (u - log_mixture))
        else:
            unbounded = where(base == 0, 0.0, unbounded)
            above = fma(unbounded, less_one, -below)
            if self.kind == "forward":
                term = where(on_student, below, above)
                grad_term = difference
            else:
                term = where(on_student, above, below)
                grad_term = where(on_student, -unbounded, e * u)
        return Terms(base, term, grad_term, difference, where(on_student, 1.0, e), depth == 0)


def _mixed(
    terms: DivergenceTerms, is_far: Vec, u: Vec, e: Vec, less_one: Vec, below: Vec
) -> tuple[Vec, Vec]:
    """A class's divergence, and log(M), in units of its base. `Mixture` explains how."""
    z = where(is_far, e * terms.odds, less_one * terms.lesser_share)
    s, tail = log1p_terms(z)
    log_mixture = fma(s, 2.0, tail)
    log_mixture = where(is_far, log_mixture + terms.log_lesser_share, log_mixture)
    near = fma(below, terms.lesser_share, -fma(z, s + tail, tail))
    far = fma(z, u - log_mixture, -log_mixture) * terms.lesser_share
    return where(is_far, far, near), log_mixture
