"""What the divergence kernels share: both sides' logits, and each class's terms."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..contract import DivergenceRow
from .maths import UNDERFLOW, divide, exp, exp_terms, fma, log_of_small, log_terms


class Pair(NamedTuple):
    """The options of the student and of the teacher. Fixed at compile time."""

    scaled: bool  # the student
    softcap: bool
    teacher_scaled: bool
    teacher_softcap: bool
    forward: bool  # KL(T, S)
    reverse: bool  # KL(S, T). With neither, it is mixed
    compensates: bool  # for the rounding of the logits' difference, which 16 bits do not need
    one_tile: bool


class Shares(NamedTuple):
    """Each side's share of the mixture, and 1 / temperature."""

    student: tensor
    teacher: tensor
    sharpness: tensor


class Origin(NamedTuple):
    """What a row's classes are measured from."""

    student_top: tensor
    teacher_top: tensor
    top_gap: tensor
    top_lost: tensor
    student_peak: tensor  # the largest probability
    teacher_peak: tensor
    shift: tensor


class ClassTerms(NamedTuple):
    larger: tensor  # max(S, T), which is the unit of the next four
    divergence: tensor
    grad_term: tensor
    difference: tensor  # S - T
    student: tensor  # S
    at_top: tensor  # of the student


@triton.jit
def _exact_difference(a: tensor, b: tensor) -> tuple[tensor, tensor]:
    """a - b, and what its rounding lost (Knuth)."""
    rounded = a - b
    part = rounded - a
    lost = (a - (rounded - part)) - (b + part)
    return rounded, tl.where(lost == lost, lost, 0.0)


@triton.jit
def origin_of(row: DivergenceRow) -> Origin:
    gap, lost = _exact_difference(row.student_top, row.teacher_top)
    one = tl.full(gap.shape, 1, gap.dtype)
    student = divide(one, one + row.student_sumexp_m1)
    teacher = divide(one, one + row.teacher_sumexp_m1)
    return Origin(row.student_top, row.teacher_top, gap, lost, student, teacher, row.shift)


@triton.jit
def _mixed(shares: Shares, leads: tensor, u: tensor, e: tensor, less_one: tensor) -> tl.tuple:
    """A term is major * (M - 1 - log(M)) + minor * (M - e + e log(e / M)): two gaps, each >= 0."""
    major = tl.where(leads, shares.student, shares.teacher)
    minor = tl.where(leads, shares.teacher, shares.student)
    mixture, drop, short = fma(minor, e, major), minor * less_one, major * less_one

    near = mixture > 0.5
    s, tail = log_terms(drop, mixture + 1.0)
    log_mixture = tl.where(near, fma(s, 2.0, tail), log_of_small(mixture))
    major_gap = tl.where(near, fma(drop, s, tail * -1.0), drop - log_mixture)

    s, tail = log_terms(short, e + mixture)
    near = s > -1 / 3
    log_smaller = tl.where(near, fma(s, 2.0, tail), u - log_mixture)
    minor_gap = tl.where(near, fma(short, s, e * tail), fma(e, log_smaller, short * -1.0))
    grad_term = tl.where(leads, log_mixture * -1.0, e * log_smaller)
    return fma(major, major_gap, minor * minor_gap), grad_term


@triton.jit
def class_terms(
    own: tensor, other: tensor, origin: Origin, shares: Shares, F: constexpr
) -> ClassTerms:
    """From the student's y and the teacher's. Multiplying by -1 is free, where a minus is not."""
    gap, lost = _exact_difference(own, other)
    gap -= origin.top_gap
    if F.compensates:
        gap += lost - origin.top_lost
    ratio = fma(gap, shares.sharpness, origin.shift * -1.0)  # log(S / T)
    leads, depth = ratio > 0, own - origin.student_top
    larger = exp(tl.where(leads, depth, other - origin.teacher_top) * shares.sharpness)
    larger *= tl.where(leads, origin.student_peak, origin.teacher_peak)
    unbounded = tl.where(larger == 0, 0.0, tl.abs(ratio) * -1.0)
    # The log of the smaller probability over the larger.
    u = tl.maximum(unbounded, UNDERFLOW, propagate_nan=tl.PropagateNan.ALL)
    e, less_one, below = exp_terms(u)

    difference = tl.where(leads, less_one * -1.0, less_one)
    above = fma(unbounded, less_one, below * -1.0)
    if F.forward:
        term, grad_term = tl.where(leads, below, above), difference
    elif F.reverse:
        term, grad_term = tl.where(leads, above, below), tl.where(leads, unbounded * -1.0, e * u)
    else:
        term, grad_term = _mixed(shares, leads, u, e, less_one)
    return ClassTerms(larger, term, grad_term, difference, tl.where(leads, 1.0, e), depth == 0)
