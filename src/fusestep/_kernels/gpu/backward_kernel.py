"""Cross-entropy backward, with p recomputed from the saved numbers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from ..contract import LossInputs
from .loss_terms import (
    Numbering,
    factor_or_one,
    floored,
    make_terms,
    read_labels,
    soft_part,
    tempered,
    transform,
)
from .maths import UNDERFLOW, divide, exp, expm1, fma, log1p
from .tile_access import Shape, View, locate_part
from .walk import Columns, fill


class Upstream(NamedTuple):
    saved: Any
    gradient: Any
    step: int  # from one row's gradient to the next
    divisor: Any
    extra_intercept: Any  # of an `ExtraGradient`
    extra_slope: Any


class _Row(NamedTuple):
    live: tensor
    label: tensor
    top: tensor
    confident: tensor  # whether the largest p is over 2/3
    own: tensor  # an index target's own term of q
    others: tensor  # m - own
    per_exp: tensor  # (m + the z-loss's slope) / sum(exp(z - top))
    excess: tensor  # per_exp - m
    factor: tensor
    extra_intercept: tensor  # per exp(z - top)
    extra_slope: tensor


@triton.jit
def _gradient(context: tl.tuple, columns: Columns, F: constexpr) -> tensor:
    terms, row = context
    z, _, slope = transform(columns.logits, terms, F)
    depth = floored(z - row.top, F)
    own = tl.where(columns.index == row.label.to(columns.index.dtype), row.own, 0.0)
    e = exp(depth)
    grad = row.per_exp * e - own
    shortfall = (row.own - own) + row.others  # m - q
    if F.soft_target:
        q = soft_part(columns, terms, F)
        grad = grad - q
        shortfall = (row.own - own) + (row.others - q)
    # Where p is close to 1 that cancels, so there the gradient is built from p - 1.
    if F.from_log_prob:
        grad = tl.where(depth > -0.5, row.per_exp * expm1(depth) + shortfall, grad)
    else:
        grad = tl.where((depth == 0) & row.confident, row.excess + shortfall, grad)
    grad *= row.factor
    if F.extra_slope:
        grad = fma(e, fma(row.extra_slope, tl.maximum(depth, UNDERFLOW), row.extra_intercept), grad)
    elif F.extra_intercept:
        grad = fma(e, row.extra_intercept, grad)
    return tl.where(row.live, grad * slope, 0.0)


@triton.jit
def backward_kernel(
    inputs: LossInputs,
    out: tensor,
    upstream: Upstream,
    shape: Shape,
    numbering: Numbering,
    target_scale: float64,
    target_shift: float64,
    scale: float64,
    cap: float64,
    z_loss: float64,
    F: constexpr,
    TILE: constexpr,
    PART: constexpr,
) -> None:
    """One read and one write."""
    REAL: constexpr = upstream.gradient.dtype.element_ty
    rows, first, stop = locate_part(shape, TILE, PART)
    terms = tempered(make_terms(target_scale, target_shift, scale, cap, REAL), inputs, rows, F)
    labels = read_labels(inputs, rows, shape.classes, numbering, REAL, F)
    live = labels.live
    zero = tl.full((TILE.rows, 1), 0, REAL)

    top, sumexp_m1, others = zero, zero, zero
    if not F.from_log_prob:
        saved = upstream.saved + rows.number
        count = shape.rows
        top = tl.load(saved, rows.exists, 0.0)
        sumexp_m1 = tl.load(saved + count, rows.exists, 0.0)
        others = tl.load(saved + count + count, rows.exists, 0.0)
    own = terms.target_scale * labels.weight
    if F.unit_mass:
        others = 1.0 - own
    z_loss_slope = zero
    if F.z_loss:
        z_loss_slope = tl.full((), 2 * z_loss, REAL) * (top + log1p(sumexp_m1))
    per_exp = divide(others + own + z_loss_slope, 1.0 + sumexp_m1)
    excess = divide(z_loss_slope - (others + own) * sumexp_m1, 1.0 + sumexp_m1)
    factor = tl.load(upstream.gradient + rows.number * upstream.step, rows.exists, 0.0)
    factor *= factor_or_one(inputs.row_weight, rows.number, rows.exists, REAL)
    steepness = zero + tl.full((), scale * cap, REAL)  # of z at 0
    if inputs.temperature is not None:
        steepness = terms.scale * terms.cap
    factor *= steepness
    if upstream.divisor is not None:
        factor = divide(factor, zero + tl.load(upstream.divisor))
    label = labels.column if TILE.long_offsets else labels.column.to(tl.int32)
    extra_intercept, extra_slope = zero, zero
    share = divide(steepness, 1.0 + sumexp_m1)
    if F.extra_intercept:
        extra_intercept = tl.load(upstream.extra_intercept + rows.number, rows.exists, 0.0) * share
    if F.extra_slope:
        extra_slope = tl.load(upstream.extra_slope + rows.number, rows.exists, 0.0) * share
    row = _Row(
        live,
        label,
        top,
        sumexp_m1 < 0.5,
        own,
        others,
        per_exp,
        excess,
        factor,
        extra_intercept,
        extra_slope,
    )

    # A mask that differs along a vector would break it up.
    wanted = live if TILE.vector_rows == 1 else rows.exists
    view = View(
        (inputs.logits, inputs.target, out, inputs.class_weight),
        numbering.first_class,
        shape,
        rows,
        wanted,
    )
    fill(_gradient, (terms, row), view, first, stop, F, TILE)
