"""The divergence: forward reads both inputs twice, and backward once."""

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from ..contract import DivergenceRow, LossInputs, Mixture
from . import softmax
from .divergence_terms import class_terms, origin_of
from .loss_terms import factor_or_one, make_terms, scale_and_cap
from .maths import INF, divide, fma, log1p
from .tile_access import Rows, Shape, View, locate, locate_part
from .walk import Columns, fill, fold

SAVED = constexpr(len(DivergenceRow._fields))


@triton.jit
def _live_and_wanted(inputs: LossInputs, rows: Rows, REAL: constexpr, TILE: constexpr) -> tl.tuple:
    """The rows that count, and those to read: a mask that differs along a vector would split it."""
    live = factor_or_one(inputs.row_weight, rows.number, rows.exists, REAL) != 0
    return live, live if TILE.vector_rows == 1 else rows.exists


@triton.jit
def _mixture(
    share: float, log_share: float, odds: float, crossover: float, REAL: constexpr
) -> Mixture:
    return Mixture(
        tl.full((), share, REAL),
        tl.full((), log_share, REAL),
        tl.full((), odds, REAL),
        tl.full((), crossover, REAL),
    )


@triton.jit
def _both(sides: tl.tuple, columns: Columns, F: constexpr) -> tuple[tensor, tensor]:
    """y, or -inf outside the row."""
    own, _, _ = scale_and_cap(columns.logits, sides[0], F.scaled, F.softcap)
    other, _, _ = scale_and_cap(columns.target, sides[1], F.teacher_scaled, F.teacher_softcap)
    if F.scaled or F.softcap:
        own = tl.where(columns.in_row, own, -INF)
    return own, tl.where(columns.in_row, other, -INF)


@triton.jit
def _absorb(state: tl.tuple, context: tl.tuple, columns: Columns, F: constexpr) -> tl.tuple:
    sides, sharp = context
    own, other = _both(sides, columns, F)
    if F.one_tile:
        state = softmax.single(own, None), softmax.single(other, None)
    else:
        student = softmax.absorb(state[0], own, None, sharp, True)
        state = student, softmax.absorb(state[1], other, None, sharp, False)
    return state


@triton.jit
def _add_terms(state: tl.tuple, context: tl.tuple, columns: Columns, F: constexpr) -> tl.tuple:
    sides, origin, sharp, mixture = context
    divergence, difference, grad_term, grad_term_below = state
    own, other = _both(sides, columns, F)
    terms = class_terms(own, other, origin, sharp, mixture, F)
    return (
        fma(terms.base, terms.divergence, divergence),
        fma(terms.base, terms.difference, difference),
        fma(terms.base, terms.grad_term, grad_term),
        tl.where(terms.at_top, grad_term_below, fma(terms.base, terms.grad_term, grad_term_below)),
    )


@triton.jit
def divergence_forward_kernel(
    inputs: LossInputs,
    results: tl.tuple,  # DivergenceOutputs
    curvature: float64,
    shape: Shape,
    scale: float64,
    cap: float64,
    teacher_scale: float64,
    teacher_cap: float64,
    share: float64,
    log_share: float64,
    odds: float64,
    crossover: float64,
    sharpness: float64,
    F: constexpr,
    TILE: constexpr,
) -> None:
    REAL: constexpr = results.saved.dtype.element_ty
    sides = make_terms(0, 0, scale, cap, REAL), make_terms(0, 0, teacher_scale, teacher_cap, REAL)
    sharp = tl.full((), sharpness, REAL)
    mixture = _mixture(share, log_share, odds, crossover, REAL)
    rows = locate(tl.program_id(0), shape, TILE)
    live, wanted = _live_and_wanted(inputs, rows, REAL, TILE)
    view = View((inputs.logits, inputs.target, None, None), 0, shape, rows, wanted)
    stop = shape.classes
    if TILE.rows == 1:
        stop = tl.where(tl.max(live.to(tl.int32)) > 0, stop, 0)

    empty = softmax.empty(TILE, REAL)
    own, other = fold(_absorb, (empty, empty), (sides, sharp), view, stop, F, TILE)
    if not F.one_tile:
        own = softmax.based_on_top(own, sharp)
        other = softmax.based_on_top(other, sharp)
    student = softmax.join(own, sharp, TILE)
    teacher = softmax.join(other, sharp, TILE)
    log_sum = log1p(student.sumexp_m1)
    entropy = log_sum + student.own_gap * sharp / (1.0 + student.sumexp_m1)
    tl.store(results.entropy + rows.number, tl.where(live, entropy, 0.0), rows.exists)
    shift = log_sum - log1p(teacher.sumexp_m1)
    row = DivergenceRow(
        student.top, teacher.top, student.sumexp_m1, teacher.sumexp_m1, shift, shift, shift
    )

    zero = tl.full((TILE.rows, TILE.classes), 0, REAL)
    context = sides, origin_of(row), sharp, mixture
    sums = fold(_add_terms, (zero, zero, zero, zero), context, view, stop, F, TILE)
    difference = softmax.total(sums[1], TILE)
    value = (
        softmax.total(sums[0], TILE) - tl.full((), curvature / 2, REAL) * difference * difference
    )
    tl.store(
        results.divergence + rows.number, tl.where(~live | (value < 0), 0.0, value), rows.exists
    )
    grad_term = softmax.total(sums[2], TILE)
    grad_term_below = softmax.total(sums[3], TILE)
    row = DivergenceRow(
        student.top,
        teacher.top,
        student.sumexp_m1,
        teacher.sumexp_m1,
        shift,
        grad_term,
        grad_term_below,
    )
    at = results.saved + rows.number
    for which in tl.static_range(SAVED):
        tl.store(at, tl.where(live, row[which], 0.0), rows.exists)
        at += shape.rows


@triton.jit
def _gradient(context: tl.tuple, columns: Columns, F: constexpr) -> tensor:
    sides, origin, sharp, mixture, weights = context
    live, factor, grad_term, miss, grad_term_beside_top = weights
    own, _, slope = scale_and_cap(columns.logits, sides[0], F.scaled, F.softcap)
    other, _, _ = scale_and_cap(columns.target, sides[1], F.teacher_scaled, F.teacher_softcap)
    terms = class_terms(own, other, origin, sharp, mixture, F)
    # At the top of a confident row, grad_term - S * sum(grad_term) would cancel.
    direct = tl.where(terms.at_top, terms.grad_term * miss, terms.grad_term)
    grad = fma(
        terms.student * -1.0, tl.where(terms.at_top, grad_term_beside_top, grad_term), direct
    )
    return tl.where(live, grad * terms.base * slope * factor, 0.0)


@triton.jit
def divergence_backward_kernel(
    inputs: LossInputs,
    out: tensor,
    saved: tensor,
    upstream: tensor,
    gradient_scale: float64,
    shape: Shape,
    scale: float64,
    cap: float64,
    teacher_scale: float64,
    teacher_cap: float64,
    share: float64,
    log_share: float64,
    odds: float64,
    crossover: float64,
    sharpness: float64,
    F: constexpr,
    TILE: constexpr,
    PART: constexpr,
) -> None:
    REAL: constexpr = saved.dtype.element_ty
    sides = make_terms(0, 0, scale, cap, REAL), make_terms(0, 0, teacher_scale, teacher_cap, REAL)
    rows, first, stop = locate_part(shape, TILE, PART)
    live, wanted = _live_and_wanted(inputs, rows, REAL, TILE)
    view = View((inputs.logits, inputs.target, out, None), 0, shape, rows, wanted)
    numbers: tl.tuple = ()
    at = saved + rows.number
    for _ in tl.static_range(SAVED):
        numbers += (tl.load(at, rows.exists, 0.0),)
        at += shape.rows
    row = DivergenceRow(*numbers)

    factor = tl.load(upstream + rows.number, rows.exists, 0.0) * tl.full((), gradient_scale, REAL)
    confident = row.student_sumexp_m1 < 0.5
    miss = tl.where(confident, divide(row.student_sumexp_m1, 1.0 + row.student_sumexp_m1), 1.0)
    weights = (
        live,
        factor,
        row.grad_term,
        miss,
        tl.where(confident, row.grad_term_below, row.grad_term),
    )
    sharp = tl.full((), sharpness, REAL)
    mixture = _mixture(share, log_share, odds, crossover, REAL)
    context = sides, origin_of(row), sharp, mixture, weights
    fill(_gradient, context, view, first, stop, F, TILE)
