"""Finds a program's rows, and reads and writes a `Tile` of them.

Numbers that belong to a row have shape (rows, 1). Triton specialises on strides of 1.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..tensors.layout import Strides
from .maths import INF, narrow
from .vectors import as_vectors, load_across


class Shape(NamedTuple):
    """A `Layout` for a kernel: its sizes, and the strides of the logits, target and output."""

    rows: int
    middle: int
    inner: int
    classes: int
    strides: tuple[Strides, ...]


class Rows(NamedTuple):
    outer: tensor
    middle: tensor
    inner: tensor
    first: tensor  # the least of `inner`
    number: tensor
    exists: tensor


class View(NamedTuple):
    """One program's part of the tensors that have a class axis."""

    operands: tuple[Any, ...]
    first_class: tensor  # where the logits' classes begin among the weights
    shape: Shape
    rows: Rows
    wanted: tensor  # the rows to read


LOGITS, TARGET, OUT, CLASS_WEIGHT = map(constexpr, range(4))


@triton.jit
def locate(group: tensor, shape: Shape, TILE: constexpr) -> Rows:
    groups_a_line = tl.cdiv(shape.inner, TILE.rows)
    line = group // groups_a_line
    first = (group % groups_a_line).to(tl.int64) * TILE.rows
    inner = first + tl.arange(0, TILE.rows)[:, None]
    exists = inner < shape.inner // TILE.vector_rows * TILE.vector_rows
    outer = (line // shape.middle).to(tl.int64)
    middle = (line % shape.middle).to(tl.int64)
    return Rows(outer, middle, inner, first, line.to(tl.int64) * shape.inner + inner, exists)


@triton.jit
def locate_part(shape: Shape, TILE: constexpr, PART: constexpr) -> tuple[Rows, tensor, tensor]:
    """A program's rows, and where its PART classes start and stop. Few rows then fill the GPU."""
    parts = 1 if TILE.packed else tl.cdiv(shape.classes, PART)
    first = (tl.program_id(0) % parts).to(tl.int64 if TILE.long_offsets else tl.int32) * PART
    stop = tl.minimum(first + PART, shape.classes)
    return locate(tl.program_id(0) // parts, shape, TILE), first, stop


@triton.jit
def row_starts(view: View, OPERAND: constexpr) -> tensor:
    rows = view.rows
    step = view.shape.strides[OPERAND]
    line = rows.outer * step.outer + rows.middle * step.middle
    return view.operands[OPERAND] + line + rows.inner * step.inner


@triton.jit
def _pointers(
    view: View, OPERAND: constexpr, index: tensor, TILE: constexpr, EDGES: constexpr
) -> tensor:
    start = row_starts(view, OPERAND)
    offset = index * view.shape.strides[OPERAND].classes
    if not EDGES and TILE.aligned[OPERAND]:
        at = as_vectors(start, offset, TILE.vector_rows, TILE.vector_classes)
    else:
        at = start + offset
    return at


@triton.jit
def _run(view: View, OPERAND: constexpr, TILE: constexpr) -> tuple[tensor, tensor, tensor]:
    """Packed rows as they lie in memory: each element's place, its pointer, and their number."""
    place = tl.arange(0, TILE.rows * TILE.classes)
    count = tl.minimum(view.shape.inner - view.rows.first, TILE.rows).to(tl.int32) * TILE.packed
    return place, view.operands[OPERAND] + view.rows.first * TILE.packed + place, count


@triton.jit
def _read_packed(view: View, OPERAND: constexpr, TILE: constexpr) -> tensor:
    place, at, count = _run(view, OPERAND, TILE)
    if count == TILE.rows * TILE.packed:
        run = tl.load(at, place < TILE.rows * TILE.packed)
    else:
        run = tl.load(at, place < tl.minimum(count, TILE.rows * TILE.packed))
    # Through shared memory. Class by class is the order that gives each thread a whole row.
    by_class = tl.gather(run, place % TILE.rows * TILE.packed + place // TILE.rows, 0)
    return tl.trans(tl.reshape(by_class, (TILE.classes, TILE.rows)))


@triton.jit
def _read_operand(
    view: View,
    OPERAND: constexpr,
    head: tensor,
    place: tensor,
    in_row: tensor,
    OUTSIDE: constexpr,
    TILE: constexpr,
    EDGES: constexpr,
) -> tensor:
    mask = view.wanted & in_row
    if TILE.packed:
        values = _read_packed(view, OPERAND, TILE)
        values = tl.where(in_row, values, narrow(tl.full((), OUTSIDE, tl.float32), values.dtype))
    elif not EDGES and TILE.across[OPERAND]:
        values = load_across(
            row_starts(view, OPERAND) + head, place, mask, OUTSIDE, TILE.vector_classes
        )
    else:
        values = tl.load(_pointers(view, OPERAND, head + place, TILE, EDGES), mask, OUTSIDE)
    return values


@triton.jit
def read(
    view: View, head: tensor, place: tensor, in_row: tensor, TILE: constexpr, EDGES: constexpr
) -> tuple[tensor, tensor, tensor]:
    """The logits, dense target and class weights of the columns `head + place`."""
    logits = _read_operand(view, LOGITS, head, place, in_row, -INF, TILE, EDGES)
    target = 0.0
    weight = 1.0
    if view.operands[TARGET].dtype.element_ty.is_floating():
        target = _read_operand(view, TARGET, head, place, in_row, 0.0, TILE, EDGES)
    if view.operands[CLASS_WEIGHT] is not None:
        weights = view.operands[CLASS_WEIGHT] + view.first_class + head
        if TILE.peel_for is None or EDGES:
            weight = tl.load(weights + place, in_row, 0.0)
        else:
            weight = load_across(weights, place, in_row, 0.0, TILE.vector_classes)
    return logits, target, weight


@triton.jit
def _write_packed(view: View, values: tensor, TILE: constexpr) -> None:
    place, at, count = _run(view, OUT, TILE)
    by_class = tl.reshape(tl.trans(values), (TILE.classes * TILE.rows,))
    source = place % TILE.packed * TILE.rows + place // TILE.packed
    run = tl.gather(by_class, tl.where(place < TILE.rows * TILE.packed, source, 0), 0)
    if count == TILE.rows * TILE.packed:
        tl.store(at, run, place < TILE.rows * TILE.packed)
    else:
        tl.store(at, run, place < tl.minimum(count, TILE.rows * TILE.packed))


@triton.jit
def write(
    view: View, index: tensor, in_row: tensor, values: tensor, TILE: constexpr, EDGES: constexpr
) -> None:
    values = narrow(values, view.operands[OUT].dtype.element_ty)
    if TILE.packed:
        _write_packed(view, values, TILE)
    else:
        tl.store(_pointers(view, OUT, index, TILE, EDGES), values, view.rows.exists & in_row)
