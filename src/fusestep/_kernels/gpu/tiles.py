"""Cuts logits into tiles, so that each thread moves 16 bytes at a time whatever their layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ..plan import Call
from ..tensors.layout import Layout, Strides
from .tile_access import Shape

VECTOR_BYTES = 16
WARP = 32
LARGEST_VECTOR = 64  # bytes: eight float64 targets beside eight 16-bit logits
MOST_PACKED_CLASSES = 32
# A lane should see at least this many classes, since joining the lanes costs about three.
CLASSES_A_LANE = 8


class Tuning(NamedTuple):
    """What `fusestep bench --sweep` varies."""

    warps: int = 4
    vectors: int = 4  # that a thread loads at a time
    steps: int = 4  # such loads for each program, in the kernels that may split their work freely


_tuning = Tuning()


def current_tuning() -> Tuning:
    return _tuning


@contextmanager
def use_tuning(tuning: Tuning) -> Iterator[None]:
    """For the whole process."""
    global _tuning
    previous = _tuning
    _tuning = tuning
    try:
        yield
    finally:
        _tuning = previous


class Placement(NamedTuple):
    """Where one operand lies in memory."""

    strides: Strides
    itemsize: int
    address: int  # modulo any vector's size


class Tile(NamedTuple):
    """`rows` by `classes` logits. Fixed at compile time."""

    rows: int
    classes: int
    unroll: int = 1  # tiles a trip of the loop
    # The shape of one vector, and whether each operand's lie on 16-byte boundaries.
    vector_rows: int = 1
    vector_classes: int = 1
    aligned: tuple[bool, ...] = (False,) * 3
    across: tuple[bool, ...] = (False,) * 3  # contiguous, but with its boundaries elsewhere
    # If not None, rows start anywhere: their vectors follow this operand's boundaries.
    peel_for: int | None = None
    packed: int = 0  # if not 0, the length of rows that are moved as one run of memory
    long_offsets: bool = False  # within a row. Its start always takes 64 bits


class Tiling(NamedTuple):
    shape: Shape
    tile: Tile
    groups: int  # of rows. In forward, each has one program
    part: int  # the classes that a program takes in backward
    parts: int  # over all the groups


def placement(*operands: torch.Tensor | None) -> tuple[tuple[Any, ...], Tuning]:
    """A `Call`'s: the item size and address of each floating operand; and the tuning in force."""
    places = tuple(
        None if t is None or t.dtype is torch.int64 else (t.itemsize, t.data_ptr() % LARGEST_VECTOR)
        for t in operands
    )
    return places, _tuning


def tiling_for(call: Call, weighted: bool) -> Tiling:
    layout = call.layout
    places, tuning = call.placement
    strides = (layout.logits, layout.target, layout.out)
    operands = tuple(
        None if place is None else Placement(its_strides, *place)
        for its_strides, place in zip(strides, places, strict=True)
    )
    tile = choose_tile(layout, operands, tuning, weighted)
    shape = Shape(layout.rows, layout.middle, layout.inner, layout.classes, strides)
    groups = layout.outer * layout.middle * -(-layout.inner // tile.rows)
    part = tile.classes * tile.unroll * tuning.steps
    return Tiling(shape, tile, groups, part, groups * -(-layout.classes // part))


def _power_of_2(size: int) -> int:
    """The least that is no smaller."""
    return 1 << (size - 1).bit_length()


def choose_tile(
    layout: Layout, operands: tuple[Placement | None, ...], tuning: Tuning, weighted: bool
) -> Tile:
    """The last operand that is present leads. `weighted`: tiles include class weights."""
    present = [operand for operand in operands if operand is not None]
    lead = present[-1]
    threads = WARP * tuning.warps
    vector = VECTOR_BYTES // present[0].itemsize
    one_line = layout.outer * layout.middle == 1
    most_rows = threads * vector if one_line else _power_of_2(layout.inner)
    classes = _power_of_2(layout.classes)

    def is_run(operand: Placement) -> bool:
        return operand.strides[2:] == (layout.classes, 1) and operand.address % VECTOR_BYTES == 0

    if one_line and 1 < layout.classes <= MOST_PACKED_CLASSES and all(map(is_run, present)):
        return Tile(threads, classes, packed=layout.classes)

    if lead.strides.inner == 1 and lead.strides.classes != 1:
        rows = min(_power_of_2(layout.inner), threads * vector * CLASSES_A_LANE**2 // classes)
        rows = min(max(rows, 2 * vector), threads * vector)
        tile = Tile(rows, threads * vector // rows)
        if layout.inner % vector == 0:
            aligned = tuple(_in_step(operand, None, "inner", vector) for operand in operands)
            tile = tile._replace(vector_rows=vector, aligned=aligned)
    else:
        width = max(classes // CLASSES_A_LANE, 4 * vector, threads * vector // most_rows)
        width = min(width, threads * vector)
        tile = Tile(threads * vector // width, width)
        if lead.strides.classes == 1:
            aligned = tuple(_in_step(operand, lead, "classes", vector) for operand in operands)
            across = tuple(
                operand is not None and operand.strides.classes == 1 and not in_step
                for operand, in_step in zip(operands, aligned, strict=True)
            )
            even = layout.classes % vector == 0 and _in_step(lead, None, "classes", vector)
            even = even and not any(across)
            tile = tile._replace(
                vector_classes=vector,
                aligned=aligned,
                across=across,
                peel_for=None if even else max(i for i, o in enumerate(operands) if o is lead),
            )

    # A second operand takes more registers, and so does arithmetic in float64.
    vectors = tuning.vectors
    if operands[1] is not None or weighted:
        vectors //= 2
    if lead.itemsize == 8:
        vectors //= 2
    unroll = max(1, min(vectors, classes // tile.classes))
    reach = layout.classes + (tuning.steps + 2) * tile.classes * unroll
    step = max(1, *(operand.strides.classes for operand in present))
    return tile._replace(unroll=unroll, long_offsets=reach * step >= 2**31)


def _in_step(operand: Placement | None, lead: Placement | None, axis: str, vector: int) -> bool:
    """Whether its vectors along `axis` are aligned where the lead's are; with no lead, at 0."""
    if operand is None or getattr(operand.strides, axis) != 1:
        return False

    def starts(of: Placement) -> list[int]:
        offsets = (*of.strides._replace(**{axis: 0}), of.address // of.itemsize)
        return [offset % vector for offset in offsets]

    return starts(operand) == starts(lead) if lead else not any(starts(operand))
