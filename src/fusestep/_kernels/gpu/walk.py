"""Takes a program along its rows, a tile at a time, so that a kernel states only its arithmetic."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .tile_access import View, read, row_starts, write
from .vectors import edge_index, peel


class Columns(NamedTuple):
    """A tile of the operands. Values in rows that are not wanted are not specified."""

    index: tensor
    in_row: tensor
    logits: tensor  # -inf outside the row
    target: tensor  # if it is dense
    class_weight: tensor  # 1 if there is none


@triton.jit
def fold(
    visit: constexpr,
    state: tl.tuple,
    context: tl.tuple,
    view: View,
    stop: tensor,
    F: constexpr,
    TILE: constexpr,
) -> tl.tuple:
    """`state = visit(state, context, columns, F)` for each tile of the first `stop` classes."""
    return _walk(visit, state, context, view, 0, stop, F, TILE)


@triton.jit
def fill(
    compute: constexpr,
    context: tl.tuple,
    view: View,
    first: tensor,
    stop: tensor,
    F: constexpr,
    TILE: constexpr,
) -> None:
    """Writes `compute(context, columns, F)` to the output, for each tile of a part of the rows."""
    _walk(compute, (), context, view, first, stop, F, TILE)


@triton.jit
def _walk(
    function: constexpr,
    state: tl.tuple,
    context: tl.tuple,
    view: View,
    first: tensor,
    stop: tensor,
    F: constexpr,
    TILE: constexpr,
) -> tl.tuple:
    """`first` and `stop` count within a row's body. Its edges go with the part that starts at 0."""
    UNROLL: constexpr = TILE.unroll
    STEP: constexpr = TILE.classes * UNROLL
    classes = view.shape.classes
    head = 0
    body = classes // TILE.vector_classes * TILE.vector_classes
    if TILE.packed:
        index, in_row = _places(0, TILE.packed, TILE)
        values = read(view, 0, index, in_row, TILE, False)
        state = _visit(
            function, state, context, view, Columns(index, in_row, *values), F, TILE, False
        )
    else:
        if TILE.peel_for is not None:
            head, body = peel(row_starts(view, TILE.peel_for), classes, TILE.vector_classes)
            if first == 0:
                index = edge_index(_places(0, 0, TILE)[0], head, body)
                columns = Columns(
                    index, index < classes, *read(view, 0, index, index < classes, TILE, True)
                )
                state = _visit(function, state, context, view, columns, F, TILE, True)
        end = tl.minimum(body, stop) // TILE.vector_classes * TILE.vector_classes
        # Read a trip ahead. Otherwise the assembler saves registers by loading one tile at a time.
        ahead = _read_trip(view, head, first, end, TILE)
        for start in range(first, stop, STEP):
            tiles = ahead
            ahead = _read_trip(view, head, start + STEP, end, TILE)
            for k in tl.static_range(UNROLL):
                place, in_row = _places(start + k * TILE.classes, end, TILE)
                columns = Columns(head + place, in_row, *tiles[k])
                state = _visit(function, state, context, view, columns, F, TILE, False)
    return state


@triton.jit
def _places(start: tensor, end: tensor, TILE: constexpr) -> tuple[tensor, tensor]:
    """Of a tile's columns, and whether each is before the end."""
    lane = tl.arange(0, TILE.classes)[None, :].to(tl.int64 if TILE.long_offsets else tl.int32)
    place = start // TILE.vector_classes * TILE.vector_classes + lane
    return place, place < end


@triton.jit
def _read_trip(view: View, head: tensor, start: tensor, end: tensor, TILE: constexpr) -> tl.tuple:
    UNROLL: constexpr = TILE.unroll
    tiles: tl.tuple = ()
    for k in tl.static_range(UNROLL):
        place, in_row = _places(start + k * TILE.classes, end, TILE)
        tiles += (read(view, head, place, in_row, TILE, False),)
    return tiles


@triton.jit
def _visit(
    function: constexpr,
    state: tl.tuple,
    context: tl.tuple,
    view: View,
    columns: Columns,
    F: constexpr,
    TILE: constexpr,
    EDGES: constexpr,
) -> tl.tuple:
    if len(state) > 0:
        state = function(state, context, columns, F)
    else:
        write(view, columns.index, columns.in_row, function(context, columns, F), TILE, EDGES)
    return state
