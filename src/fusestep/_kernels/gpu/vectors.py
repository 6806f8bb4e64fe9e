"""16-byte accesses to rows of consecutive elements, wherever those rows start.

A run of memory is cut into a body of whole vectors, which begins at a boundary, and two edges. The
body keeps a vector away from either end, so that an operand whose boundaries fall elsewhere can be
read in whole vectors too.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def position(at: tensor) -> tensor:
    return at.to(tl.int64) // (at.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def as_vectors(start: tensor, offset: tensor, ROWS: constexpr, COLUMNS: constexpr) -> tensor:
    """Promises what Triton cannot prove: each block of this shape is consecutive and aligned."""
    SIZE: constexpr = start.dtype.element_ty.primitive_bitwidth // 8
    at = tl.multiple_of(start + offset, [ROWS * SIZE, COLUMNS * SIZE])
    return tl.max_contiguous(at, [ROWS, COLUMNS])


@triton.jit
def peel(start: tensor, length: tensor, VECTOR: constexpr) -> tuple[tensor, tensor]:
    """The lengths of the first edge and of the body. The edges total under 4 * VECTOR."""
    head = (-position(start) & (VECTOR - 1)).to(tl.int32) + VECTOR
    return head, tl.maximum(length - head - VECTOR, 0) // VECTOR * VECTOR


@triton.jit
def edge_index(lane: tensor, head: tensor, body: tensor) -> tensor:
    return tl.where(lane < head, lane, lane + body)


@triton.jit
def _rotated(x: tensor, shift: tensor, VECTOR: constexpr) -> tensor:
    """Each vector, left by `shift`. Its elements share a thread, so this is only selects."""
    if VECTOR > 1:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        swaps = (shift & 1) == 1
        first = _rotated(tl.where(swaps, odd, even), shift >> 1, VECTOR // 2)
        second = _rotated(tl.where(swaps, even, odd), (shift + 1) >> 1, VECTOR // 2)
        x = tl.reshape(tl.join(first, second), x.shape)
    return x


@triton.jit
def load_across(
    start: tensor, index: tensor, mask: tensor, OTHER: constexpr, VECTOR: constexpr
) -> tensor:
    """`start[index]` in a body, from the two aligned vectors that each of its own straddles."""
    shift = (position(start) & (VECTOR - 1)).to(tl.int32)
    at = as_vectors(start - shift, index, 1, VECTOR)
    lane = tl.arange(0, at.shape[1])[None, :] % VECTOR
    both = tl.where(lane >= shift, tl.load(at, mask, OTHER), tl.load(at + VECTOR, mask, OTHER))
    return _rotated(both, shift, VECTOR)
