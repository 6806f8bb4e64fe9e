"""The sum of squares, in float64, where no float32 square overflows."""

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from .maths import column_sums, widen
from .tensor_lists import Elements, find_piece, fold_piece, load


@triton.jit
def _add_squares(
    sums: tensor, values: tensor, elements: Elements, _: constexpr, VECTOR: constexpr
) -> tensor:
    x = widen(load(values, elements, VECTOR), float64)
    if VECTOR == 1:
        sums += tl.where(tl.arange(0, sums.shape[1])[None, :] == 0, tl.sum(x * x), 0.0)
    else:
        sums += x * x
    return sums


@triton.jit(do_not_specialize=["tensors"])
def squares_kernel(
    table: tensor,
    tensors: tensor,
    partials: tensor,
    DTYPE: constexpr,
    BLOCKS: constexpr,
) -> None:
    """A row of the table is (numel, address)."""
    number, piece = find_piece(table + tensors * 2, tensors)
    numel = tl.load(table + number * 2)
    values = tl.load(table + number * 2 + 1).to(tl.pointer_type(DTYPE))
    sums = tl.full((1, BLOCKS.block), 0, float64)
    sums = fold_piece(_add_squares, sums, values, values, numel, piece, None, BLOCKS)
    tl.store(partials + tl.program_id(0), tl.sum(sums))


@triton.jit(do_not_specialize=["count"])
def total_kernel(partials: tensor, count: tensor, total: tensor) -> None:
    tl.store(total, tl.sum(column_sums(partials, count, 1)))
