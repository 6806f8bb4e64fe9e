"""Cross-entropy forward: each program sums its own rows, and a second kernel adds them up."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from ..contract import LossInputs
from . import softmax
from .loss_terms import (
    Numbering,
    Terms,
    factor_or_one,
    floored,
    make_terms,
    read_labels,
    soft_part,
    tempered,
    transform,
)
from .maths import INF, column_sums, log1p
from .tile_access import LOGITS, Shape, View, locate, row_starts
from .walk import Columns, fill, fold

PARTIALS = constexpr(4)  # a program's loss, share of the divisor, whether a label is bad; a spare


class Results(NamedTuple):
    saved: Any
    losses: Any
    entropy: Any
    argmax: Any
    partials: Any


@triton.jit
def _raise_top(state: tl.tuple, terms: Terms, columns: Columns, F: constexpr) -> tl.tuple:
    z, _, _ = transform(columns.logits, terms, F)
    return (tl.maximum(state[0], tl.where(columns.in_row, z, -INF)),)


@triton.jit
def _absorb(state: tl.tuple, context: tl.tuple, columns: Columns, F: constexpr) -> tl.tuple:
    lanes, peak, peak_column = state
    terms, origin = context
    z, linear, _ = transform(columns.logits, terms, F)
    if F.floor is not None:
        z = floored(z - origin, F)
    if F.scaled or F.softcap or F.floor is not None:
        z = tl.where(columns.in_row, z, -INF)
    q = None
    if F.dense:
        q = soft_part(columns, terms, F)
    elif F.soft_target:  # but for a factor, which can wait
        q = (columns.class_weight if F.weighted else columns.in_row).to(z.dtype)
    lanes = softmax.single(z, q) if F.one_tile else softmax.absorb(lanes, z, q, 1.0, F.stats)
    if F.stats:  # without the softcap, which would round distinct logits to a tie
        leads = (linear > peak) | ((linear == peak) & (columns.index < peak_column))
        leads &= columns.in_row
        peak = tl.where(leads, linear, peak)
        peak_column = tl.where(leads, columns.index, peak_column)
    return lanes, peak, peak_column


@triton.jit
def _log_prob(context: tl.tuple, columns: Columns, F: constexpr) -> tensor:
    terms, top, log_sum = context
    z, _, _ = transform(columns.logits, terms, F)
    return floored(z - top, F) - log_sum


@triton.jit
def forward_kernel(
    inputs: LossInputs,
    out: tensor | None,
    results: Results,
    shape: Shape,
    numbering: Numbering,
    target_scale: float64,
    target_shift: float64,
    scale: float64,
    cap: float64,
    z_loss: float64,
    F: constexpr,
    TILE: constexpr,
) -> None:
    """One read. A floor takes another before it, and `out`, which gets L, another after."""
    REAL: constexpr = results.saved.dtype.element_ty
    rows = locate(tl.program_id(0), shape, TILE)
    terms = tempered(make_terms(target_scale, target_shift, scale, cap, REAL), inputs, rows, F)
    labels = read_labels(inputs, rows, shape.classes, numbering, REAL, F)
    # A mask that differs along a vector would break it up.
    skips: constexpr = TILE.vector_rows == 1 and not F.stats and out is None
    view = View(
        (inputs.logits, inputs.target, out, inputs.class_weight),
        numbering.first_class,
        shape,
        rows,
        labels.live if skips else rows.exists,
    )
    stop = shape.classes
    if TILE.rows == 1:
        stop = tl.where(tl.max(view.wanted.to(tl.int32)) > 0, stop, 0)

    nowhere = tl.full((TILE.rows, TILE.classes), -INF, REAL)
    origin = tl.full((TILE.rows, 1), 0, REAL)
    if F.floor is not None:  # it is measured from the final maximum
        origin = softmax.greatest(fold(_raise_top, (nowhere,), terms, view, stop, F, TILE)[0], TILE)
    last = tl.full(nowhere.shape, -1, tl.int64 if TILE.long_offsets else tl.int32) + shape.classes
    state = softmax.empty(TILE, REAL), nowhere, last
    lanes, peak, peak_column = fold(_absorb, state, (terms, origin), view, stop, F, TILE)
    if not F.one_tile and (F.stats or F.floor is not None):  # others can do with any base
        lanes = softmax.based_on_top(lanes, 1.0)
    top, sumexp_m1, mass, target_gap, own_gap, _ = softmax.join(lanes, 1.0, TILE)
    if F.floor is not None:
        top = origin
    if not F.dense:
        mass = mass if F.weighted else shape.classes
        mass = mass * terms.target_shift
        target_gap = target_gap * terms.target_shift

    log_sum = log1p(sumexp_m1)
    loss = mass * log_sum + target_gap if F.soft_target else 0.0
    weight = factor_or_one(inputs.row_weight, rows.number, rows.exists, REAL)
    share = weight
    if not F.dense:
        at = row_starts(view, LOGITS) + labels.column * shape.strides[LOGITS].classes
        z, _, _ = transform(tl.load(at, labels.column >= 0, 0.0), terms, F)
        loss += softmax.times(labels.weight * terms.target_scale, log_sum - floored(z - top, F))
        share *= labels.weight
    if F.z_loss:
        loss += tl.full((), z_loss, REAL) * (top + log_sum) * (top + log_sum)
    loss = tl.where(labels.live, weight * loss, 0.0)

    saved = results.saved + rows.number
    count = shape.rows
    tl.store(saved, tl.where(view.wanted, top, 0.0), rows.exists)
    tl.store(saved + count, tl.where(view.wanted, sumexp_m1, 0.0), rows.exists)
    tl.store(saved + count + count, tl.where(view.wanted, mass, 0.0), rows.exists)
    if results.losses is not None:
        tl.store(results.losses + rows.number, loss, rows.exists)
    if F.stats:
        tl.store(results.entropy + rows.number, log_sum + own_gap / (1.0 + sumexp_m1), rows.exists)
        peak_column = tl.where(peak == softmax.greatest(peak, TILE), peak_column, last)
        tl.store(results.argmax + rows.number, -softmax.greatest(-peak_column, TILE), rows.exists)
    partials = results.partials + tl.program_id(0).to(tl.int64) * PARTIALS
    sums = tl.sum(tl.join(loss, tl.where(labels.live, share, 0.0)).to(float64), 0)
    tl.store(partials + tl.arange(0, 2)[None, :], sums)
    tl.store(partials + 2, tl.max(labels.bad.to(tl.int32)).to(float64))
    if out is not None:
        fill(_log_prob, (terms, top, log_sum), view, 0, shape.classes, F, TILE)


@triton.jit(do_not_specialize=["programs"])
def reduce_kernel(
    partials: tensor,
    programs: tensor,
    normalizer: tensor | None,
    loss: tensor | None,
    divisor: tensor | None,
    labels_are_good: tensor,
) -> None:
    even, odd = tl.split(tl.reshape(column_sums(partials, programs.to(tl.int64), PARTIALS), (2, 2)))
    total, bad = tl.split(even)
    count, _ = tl.split(odd)
    tl.store(labels_are_good, (bad == 0).to(tl.int32))
    if loss is not None:
        if divisor is not None:
            if normalizer is not None:
                count = tl.load(normalizer).to(float64)
            tl.store(divisor, count.to(divisor.dtype.element_ty))
            total /= count
        tl.store(loss, total.to(loss.dtype.element_ty))
