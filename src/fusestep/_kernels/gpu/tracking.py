"""The average of a weight, and the sums of squares of a report, as `contract.Tracking` has them.

A program keeps its sums in tiles, so that its loop has no barrier. A second kernel adds up the
programs of each tensor, in a fixed order.
"""

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from ..contract import COLUMN, Sums
from .maths import fma, widen
from .tensor_lists import Elements, store

SUMS = constexpr(len(Sums._fields))
_COLUMNS = constexpr(len(COLUMN))
_SUMS_ROW = constexpr(COLUMN["sums_row"])


@triton.jit
def difference(a: tensor, b: tensor) -> tensor:
    """It is 0 between equal infinities."""
    return tl.where(a == b, 0.0, a - b)


@triton.jit
def advance_average(
    to: tensor | None,
    old: tensor | None,
    shares: tl.tuple,
    w: tensor,
    elements: Elements,
    VECTOR: constexpr,
) -> None:
    """The caller has loaded the `old` average, since no load can start before an earlier store."""
    if to is not None:
        kept, gained = shares
        from_old = gained < 0.5
        new = fma(difference(w, old), tl.where(from_old, gained, -kept), tl.where(from_old, old, w))
        store(to, elements, new, VECTOR)


@triton.jit
def _add_squares(sums: tensor, x: tensor | None, elements: Elements, VECTOR: constexpr) -> tensor:
    if x is not None:
        wide = widen(tl.where(elements.exist, x, 0.0), float64)
        if VECTOR == 1:  # edges and short blocks come in tiles of another shape
            rows = tl.arange(0, sums.shape[0])[:, None]
            lanes = tl.arange(0, sums.shape[1])[None, :]
            sums += tl.where(rows + lanes == 0, tl.sum(wide * wide), 0.0)
        else:
            sums = tl.fma(wide, wide, sums)
    return sums


@triton.jit
def measured(
    sums: tl.tuple,
    grad: tensor | None,
    change: tensor | None,
    w: tensor | None,
    elements: Elements,
    VECTOR: constexpr,
) -> tl.tuple:
    """`sums` is empty if none are wanted."""
    if len(sums) > 0:
        sums = (
            _add_squares(sums[0], grad, elements, VECTOR),
            _add_squares(sums[1], change, elements, VECTOR),
            _add_squares(sums[2], w, elements, VECTOR),
        )
    return sums


@triton.jit
def store_partials(partials: tensor | None, sums: tl.tuple) -> None:
    if partials is not None:
        for column in tl.static_range(SUMS):
            tl.store(partials + tl.program_id(0) * SUMS + column, tl.sum(sums[column]))


@triton.jit(do_not_specialize=["tensors"])
def sums_kernel(
    table: tensor, tensors: tensor, partials: tensor, sums: tensor, BLOCK: constexpr
) -> None:
    """A program for each tensor."""
    number = tl.program_id(0)
    starts = table + tensors * _COLUMNS
    first = tl.load(starts + number)
    count = (tl.load(starts + number + 1) - first).to(tl.int32)
    column = tl.arange(0, 4)
    totals = tl.zeros((BLOCK, 4), float64)
    for done in range(0, count, BLOCK):
        piece = done + tl.arange(0, BLOCK)[:, None]
        exist = (piece < count) & (column[None, :] < SUMS)
        totals += tl.load(partials + (first + piece) * SUMS + column[None, :], exist, 0.0)
    row = sums + tl.load(table + number * _COLUMNS + _SUMS_ROW) * SUMS + column
    before = tl.load(row, column < SUMS, 0.0)
    tl.debug_barrier()  # Every warp reads the row, so none may write it yet.
    tl.store(row, before + tl.sum(totals, 0), column < SUMS)
