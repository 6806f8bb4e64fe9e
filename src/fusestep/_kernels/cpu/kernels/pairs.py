"""What the divergence kernels share: the student's and teacher's rows, and each class's terms."""

import math
from typing import NamedTuple

from ...contract import DivergenceRow
from ...series import UNDERFLOW
from ..jobs import DivergenceJob, DivergenceVariant
from ..simd.maths import exp, exp_terms, fraction_and_log, log_terms
from ..simd.vector import Operand, Vec, any_lane, fma, maximum, where
from .rows import Group, Rows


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
    """Of each class. LLVM drops those that a kernel does not use."""

    divergence: Vec
    pull: Vec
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
        self.kind, self.rows = variant.kind, Rows(variant.rows)
        self._teacher = Rows(
            variant.rows._replace(scaled=variant.teacher_scaled, softcap=variant.teacher_softcap)
        )
        # The difference of two 16-bit numbers loses next to nothing.
        self._compensates = max(variant.rows.logits.itemsize, variant.rows.target.itemsize) > 2

    def locate(self, job: DivergenceJob, number: Vec) -> Group:
        group = self.rows.locate(job, number)
        live = group.live & (self.rows.per_row_factor(group, job.at.row_weight) != 0)
        return group._replace(live=live, any_live=any_lane(live), all_live=~any_lane(~live))

    def _teachers_job(self, job: DivergenceJob) -> DivergenceJob:
        scale, softcap = job.terms.teacher_scale, job.terms.teacher_softcap
        return job._replace(settings=job.settings._replace(logit_scale=scale, softcap=softcap))

    def scaled(self, job: DivergenceJob, group: Group, j: Vec) -> tuple[Both, Vec]:
        """Before the softcaps; and the student's logits as they are."""
        rows = self.rows
        x, other = rows.logits(job, group, j).load(), rows.target(job, group, j).load()
        other = self._teacher.scale(self._teachers_job(job), other.to(rows.real))
        return Both(rows.scale(job, x), other), x

    def capped(self, job: DivergenceJob, scaled: Both) -> tuple[Both, Operand]:
        """y, and the slope of the student's softcap."""
        student, slope = self.rows.cap(job, scaled.student)
        return Both(student, self._teacher.cap(self._teachers_job(job), scaled.teacher)[0]), slope

    def padded(self, job: DivergenceJob, group: Group, j: Vec, both: Both) -> Both:
        return Both(*(self.rows.pad(job, group, j, side, -math.inf) for side in both))

    def origin(self, row: DivergenceRow) -> Origin:
        real, tops = self.rows.real, (row.student_top, row.teacher_top)
        peaks = (1.0 / (1.0 + rest) for rest in (row.student_rest, row.teacher_rest))
        return Origin(*(x.to(real) for x in (*tops, *_exact_difference(*tops), *peaks, row.shift)))

    def terms(self, job: DivergenceJob, y: Both, origin: Origin) -> Terms:
        origin, sharpness = Origin(*map(self.rows.to_lanes, origin)), job.terms.sharpness
        gap, lost = _exact_difference(*y)
        gap -= origin.top_gap
        if self._compensates:
            gap += lost - origin.top_lost
        ratio = fma(gap, sharpness, -origin.shift)  # log(S / T)
        leads, depth = ratio > 0, y.student - origin.student_top
        larger = exp(where(leads, depth, y.teacher - origin.teacher_top) * sharpness)
        larger *= where(leads, origin.student_peak, origin.teacher_peak)
        unbounded = where(larger == 0, 0.0, -abs(ratio))
        u = maximum(unbounded, UNDERFLOW)  # the log of the smaller probability over the larger
        e, less_one, below = exp_terms(u)

        # From here on, probabilities are in units of the larger.
        difference, above = where(leads, -less_one, less_one), fma(unbounded, less_one, -below)
        if self.kind == "forward":
            term, pull = where(leads, below, above), difference
        elif self.kind == "reverse":
            term, pull = where(leads, above, below), where(leads, -unbounded, e * u)
        else:
            term, pull = _mixed(job, leads, u, e, less_one)
        student = larger * where(leads, 1.0, e)
        return Terms(larger * term, larger * pull, larger * difference, student, depth == 0)


def _mixed(job: DivergenceJob, leads: Vec, u: Vec, e: Vec, less_one: Vec) -> tuple[Vec, Vec]:
    """A term is major * (M - 1 - log(M)) + minor * (M - e + e log(e / M)): two gaps, each >= 0."""
    shares = [share.to(u.element) for share in (job.terms.student_share, job.terms.teacher_share)]
    major, minor = where(leads, *shares), where(leads, *reversed(shares))
    mixture, drop = fma(minor, e, major), minor * less_one  # M, and M - 1

    near, (fraction, exponent) = mixture > 0.5, fraction_and_log(mixture)
    s, tail = log_terms(where(near, drop, fraction - 1.0), where(near, mixture, fraction) + 1.0)
    log_mixture = fma(s, 2.0, tail) + where(near, 0.0, exponent)
    major_gap = where(near, fma(drop, s, -tail), drop - log_mixture)

    near, short = e + e > mixture, major * less_one  # e - M
    s, tail = log_terms(short, e + mixture)
    log_smaller = where(near, fma(s, 2.0, tail), u - log_mixture)
    minor_gap = where(near, fma(short, s, e * tail), fma(e, log_smaller, -short))
    return fma(major, major_gap, minor * minor_gap), where(leads, -log_mixture, e * log_smaller)
