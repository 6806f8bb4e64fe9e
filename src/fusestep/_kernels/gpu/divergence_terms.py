"""What the divergence kernels share: both sides' logits, and each class's terms."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..contract import DivergenceRow, Mixture
from .maths import UNDERFLOW, divide, exp, exp_terms, fma, log1p_terms


class Pair(NamedTuple):
    """The options of the student and of the teacher. Fixed at compile time."""

    scaled: bool  # the student
    softcap: bool
    teacher_scaled: bool
    teacher_softcap: bool
    forward: bool  # KL(T, S)
    reverse: bool  # KL(S, T). With neither, it is mixed
    student_is_lesser: bool  # in its share of the mixture
    compensates: bool  # for the rounding of the logits' difference, which 16 bits do not need
    one_tile: bool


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
    base: tensor  # S or T. The next four are in units of it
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
def _mixed(
    mixture: Mixture, is_far: tensor, u: tensor, e: tensor, less_one: tensor, below: tensor
) -> tuple[tensor, tensor]:
    """A class's divergence, and log(M), in units of its base. `Mixture` explains how."""
    z = tl.where(is_far, e * mixture.odds, less_one * mixture.lesser_share)
    s, tail = log1p_terms(z)
    log_mixture = fma(s, 2.0, tail)
    log_mixture = tl.where(is_far, log_mixture + mixture.log_lesser_share, log_mixture)
    near = fma(below, mixture.lesser_share, fma(z, s + tail, tail) * -1.0)
    far = fma(z, u - log_mixture, log_mixture * -1.0) * mixture.lesser_share
    return tl.where(is_far, far, near), log_mixture


@triton.jit
def class_terms(
    own: tensor, other: tensor, origin: Origin, sharpness: tensor, mixture: Mixture, F: constexpr
) -> ClassTerms:
    """From the student's y and the teacher's. Multiplying by -1 is free, where a minus is not."""
    MIXED: constexpr = not F.forward and not F.reverse
    gap, lost = _exact_difference(own, other)
    gap -= origin.top_gap
    if F.compensates:
        gap += lost - origin.top_lost
    ratio = fma(gap, sharpness, origin.shift * -1.0)  # log(S / T)

    # One side of each class is its base. `unbounded` is the log of the other over that.
    if MIXED:
        lesser_lead = ratio if F.student_is_lesser else ratio * -1.0
        is_far = lesser_lead > mixture.crossover
        on_student = is_far if F.student_is_lesser else ~is_far
        unbounded = tl.where(is_far, lesser_lead * -1.0, lesser_lead)
    else:
        on_student = ratio > 0
        unbounded = tl.abs(ratio) * -1.0
    depth = own - origin.student_top
    base = exp(tl.where(on_student, depth, other - origin.teacher_top) * sharpness)
    base *= tl.where(on_student, origin.student_peak, origin.teacher_peak)
    unbounded = tl.where(base == 0, 0.0, unbounded)
    u = tl.maximum(unbounded, UNDERFLOW, propagate_nan=tl.PropagateNan.ALL)
    e, less_one, below = exp_terms(u, MIXED)

    difference = tl.where(on_student, less_one * -1.0, less_one)
    above = fma(unbounded, less_one, below * -1.0)
    if F.forward:
        term = tl.where(on_student, below, above)
        grad_term = difference
    elif F.reverse:
        term = tl.where(on_student, above, below)
        grad_term = tl.where(on_student, unbounded * -1.0, e * u)
    else:
        term, log_mixture = _mixed(mixture, is_far, u, e, less_one, below)
        grad_term = tl.where(on_student, log_mixture * -1.0, e * (u - log_mixture))
    return ClassTerms(base, term, grad_term, difference, tl.where(on_student, 1.0, e), depth == 0)
