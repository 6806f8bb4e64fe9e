"""For weights that stay as they are: their averages advance, or their sums are taken."""

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from .maths import widen
from .stored import COLUMNS, read_weight, visit_piece
from .tensor_lists import Elements, find_piece, load
from .tracking import advance_average, measured


@triton.jit
def _hold(
    sums: tl.tuple, context: tl.tuple, elements: Elements, RULE: constexpr, VECTOR: constexpr
) -> tl.tuple:
    at, shares, _ = context[1]
    REAL: constexpr = shares[0].dtype
    w = read_weight(at, elements, REAL, True, VECTOR)
    grad = None if at.grad is None else widen(load(at.grad, elements, VECTOR), REAL)
    average = None if at.average is None else load(at.average, elements, VECTOR)
    advance_average(at.average, average, shares, w, elements, VECTOR)
    return measured(sums, grad, None, w, elements, VECTOR)


@triton.jit(do_not_specialize=["tensors"])
def hold_kernel(
    table: tensor,
    tensors: tensor,
    skip: tensor | None,
    ema_decay: float64,
    partials: tensor | None,
    DTYPES: constexpr,
    BLOCKS: constexpr,
) -> None:
    number, piece = find_piece(table + tensors * COLUMNS, tensors)
    entry = table + number * COLUMNS
    visit_piece(_hold, (), entry, piece, skip, ema_decay, partials, DTYPES, None, BLOCKS)
