"""How a kernel finds its piece of a list of tensors, and moves it.

A table holds a row for each tensor, and after them each tensor's first piece. Triton cannot know
that an address read from a table is aligned, so each access tests that itself.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .packing import BLOCK
from .vectors import as_vectors, edge_index, load_across, peel, position


class Blocks(NamedTuple):
    """How a tensor is cut up, in elements. Fixed at compile time."""

    vector: int
    block: int  # what a program moves at a time
    piece: int  # and in all


class Elements(NamedTuple):
    """Those numbered `base + index`."""

    base: tensor
    index: tensor
    exist: tensor
    aligned: constexpr  # whether every operand's vectors are known to start at a boundary


@triton.jit
def find_piece(starts: tensor, tensors: tensor) -> tuple[tensor, tensor]:
    """The number of this program's tensor, and of its piece in that tensor."""
    piece = tl.program_id(0)
    low = piece * 0
    high = low + tensors
    while high - low > 1:
        middle = (low + high) // 2
        after = tl.load(starts + middle) <= piece
        low = tl.where(after, middle, low)
        high = tl.where(after, high, middle)
    return low, piece - tl.load(starts + low)


@triton.jit
def fold_piece(
    visit: constexpr,
    state: tl.tuple,
    context: tl.tuple,
    lead: tensor,
    numel: tensor,
    piece: tensor,
    RULE: constexpr,
    BLOCKS: constexpr,
) -> tl.tuple:
    """`state = visit(state, context, elements, RULE, VECTOR)` for each block of a piece.

    Pieces cut up the whole vectors that the `lead` pointer's boundaries make. The first piece
    also takes the elements on either side of those, with a VECTOR of 1.
    """
    VECTOR: constexpr = BLOCKS.vector
    head, body = peel(lead, numel, VECTOR)
    first = piece * BLOCKS.piece
    if piece == 0:
        edge = edge_index(tl.arange(0, 4 * VECTOR)[None, :], head, body)
        state = visit(state, context, Elements(first, edge, edge < numel, True), RULE, 1)
    length = tl.minimum(body - first, BLOCKS.piece).to(tl.int32)
    lane = tl.arange(0, BLOCKS.block)[None, :]
    for start in range(0, length, BLOCKS.block):
        exist = lane < (length - start) // VECTOR * VECTOR
        state = visit(
            state, context, Elements(head + first + start, lane, exist, False), RULE, VECTOR
        )
    return state


@triton.jit
def _blocks_before(element: tensor, width: tensor) -> tensor:
    return element // width * tl.cdiv(width, BLOCK) + tl.cdiv(element % width, BLOCK)


@triton.jit
def _block_start(block: tensor, width: tensor) -> tensor:
    per_row = tl.cdiv(width, BLOCK)
    return block // per_row * width + block % per_row * BLOCK


@triton.jit
def fold_blocks(
    visit: constexpr,
    state: tl.tuple,
    context: tl.tuple,
    aligned: tensor,
    numel: tensor,
    width: tensor,
    piece: tensor,
    RULE: constexpr,
    BLOCKS: constexpr,
) -> tl.tuple:
    """As `fold_piece`, for moments in bytes. `visit` gets ((blocks, which exist), context).

    A piece has the blocks that start in it, each a row of its tile. It moves whole vectors if
    none is short, and they start at a boundary.
    """
    COUNT: constexpr = BLOCKS.block // BLOCK
    first = _blocks_before(tl.minimum(piece * BLOCKS.piece, numel), width)
    stop = _blocks_before(tl.minimum((piece + 1) * BLOCKS.piece, numel), width)
    base = _block_start(first, width)
    count = (stop - first).to(tl.int32)
    whole = _block_start(stop, width) - base == count * BLOCK
    lane = tl.arange(0, BLOCK)[None, :]
    if aligned & whole & (base % BLOCKS.vector == 0):
        block = tl.arange(0, COUNT)[:, None]
        for done in range(0, count, COUNT):
            exist = block < count - done
            run = Elements(base + done * BLOCK, block * BLOCK + lane, exist, True)
            blocks = first + done + block, exist
            state = visit(state, (blocks, context), run, RULE, BLOCKS.vector)
    else:
        FEW: constexpr = COUNT // BLOCKS.vector  # an element a thread, which spares registers
        for done in range(0, count, FEW):
            few = done + tl.arange(0, FEW)[:, None]
            number = first + few
            exist = few < count
            index = _block_start(number, width) + lane
            inside = exist & (index < _block_start(number + 1, width))
            ragged = Elements(base, (index - base).to(tl.int32), inside, True)
            state = visit(state, ((number, exist), context), ragged, RULE, 1)
    return state


@triton.jit
def load(pointer: tensor, elements: Elements, VECTOR: constexpr) -> tensor:
    base = pointer + elements.base
    index = elements.index
    exist = elements.exist
    if elements.aligned or position(base) & (VECTOR - 1) == 0:
        values = tl.load(as_vectors(base, index, 1, VECTOR), exist, 0.0)
    else:
        values = load_across(base, index, exist, 0.0, VECTOR)
    return values


@triton.jit
def store(pointer: tensor, elements: Elements, values: tensor, VECTOR: constexpr) -> None:
    base = pointer + elements.base
    index = elements.index
    exist = elements.exist
    if elements.aligned or position(base) & (VECTOR - 1) == 0:
        tl.store(as_vectors(base, index, 1, VECTOR), values, exist)
    else:
        tl.store(base + index, values, exist)
