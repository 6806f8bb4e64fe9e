"""The terms of the loss that forward and backward share: z, q and the labels."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..contract import LossInputs
from .maths import divide, tanh_and_slope, widen
from .tile_access import Rows
from .walk import Columns


class Formula(NamedTuple):
    """Which terms there are. Fixed at compile time."""

    dense: bool
    soft_target: bool  # q has more than an index target's own term
    weighted: bool  # and those have class weights
    scaled: bool
    softcap: bool
    z_loss: bool
    floor: float | None
    unit_mass: bool
    stats: bool
    one_tile: bool  # a row is no wider
    from_log_prob: bool  # backward is given L in place of the logits
    extra_intercept: bool  # and these parts of an `ExtraGradient`
    extra_slope: bool


class Numbering(NamedTuple):
    """How labels number the classes, of which these logits may hold only a part."""

    ignore_index: int | None
    first_class: int
    total_classes: int


class Terms(NamedTuple):
    target_scale: tensor
    target_shift: tensor
    scale: tensor  # logit_scale / softcap
    cap: tensor


class Labels(NamedTuple):
    column: tensor  # among these classes, or -1
    weight: tensor  # c[label], or 0 if it is not among them
    live: tensor
    bad: tensor


@triton.jit
def make_terms(
    target_scale: float,
    target_shift: float,
    scale: float,
    cap: float,
    REAL: constexpr,
) -> Terms:
    return Terms(
        tl.full((), target_scale, REAL),
        tl.full((), target_shift, REAL),
        tl.full((), scale, REAL),
        tl.full((), cap, REAL),
    )


@triton.jit
def tempered(terms: Terms, inputs: LossInputs, rows: Rows, F: constexpr) -> Terms:
    """The rows' temperatures go into the transform's last factor, and so cost its loop nothing."""
    scale = terms.scale
    cap = terms.cap
    if inputs.temperature is not None:
        temperature = tl.load(inputs.temperature + rows.number, mask=rows.exists, other=1.0)
        if F.softcap:
            cap = divide(tl.zeros_like(temperature) + cap, temperature)
        else:
            scale = divide(tl.zeros_like(temperature) + scale, temperature)
    return Terms(terms.target_scale, terms.target_shift, scale, cap)


@triton.jit
def factor_or_one(pointer: tensor | None, index: tensor, mask: tensor, REAL: constexpr) -> tensor:
    """pointer[index], or 1 if there is no such tensor; 0 outside the mask."""
    if pointer is None:
        value = mask.to(REAL)
    else:
        value = tl.load(pointer + index, mask=mask, other=0.0)
    return value


@triton.jit
def read_labels(
    inputs: LossInputs,
    rows: Rows,
    classes: tensor,
    numbering: Numbering,
    REAL: constexpr,
    F: constexpr,
) -> Labels:
    if F.dense:
        column = tl.full(rows.exists.shape, -1, tl.int64)
        live = rows.exists
        bad = rows.exists & False
    else:
        given = tl.load(inputs.target + rows.number, mask=rows.exists, other=0)
        kept = rows.exists
        if numbering.ignore_index is not None:
            kept &= given != numbering.ignore_index
        live = kept & (given >= 0) & (given < numbering.total_classes)
        column = given - numbering.first_class
        bad = kept & ~live
        column = tl.where(live & (column >= 0) & (column < classes), column, -1)
    weight = factor_or_one(inputs.class_weight, column + numbering.first_class, column >= 0, REAL)
    return Labels(column, weight, live, bad)


@triton.jit
def transform(x: tensor, terms: Terms, F: constexpr) -> tuple[tensor, tensor, tensor]:
    return scale_and_cap(x, terms, F.scaled, F.softcap)


@triton.jit
def scale_and_cap(
    x: tensor, terms: Terms, SCALED: constexpr, SOFTCAP: constexpr
) -> tuple[tensor, tensor, tensor]:
    """z; the same without the softcap, but for a factor; and the softcap's slope."""
    linear = widen(x, terms.scale.dtype)
    if SCALED:
        linear *= terms.scale
    z = linear
    slope = 1.0
    if SOFTCAP:
        z, slope = tanh_and_slope(linear)
        z *= terms.cap
    return z, linear, slope


@triton.jit
def floored(depth: tensor, F: constexpr) -> tensor:
    if F.floor is not None:
        depth = tl.where(depth < F.floor, F.floor, depth)
    return depth


@triton.jit
def soft_part(columns: Columns, terms: Terms, F: constexpr) -> tensor:
    """q, but for an index target's own term. It is 0 outside the row."""
    q = terms.target_shift
    if F.dense:
        q += terms.target_scale * widen(columns.target, q.dtype)
    return tl.where(columns.in_row, q, 0.0) * columns.class_weight
