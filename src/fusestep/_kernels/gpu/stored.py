"""What the updates share: the walk over their tensors, and a vector of each in any format."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..contract import UpdateEntry
from .maths import narrow, widen
from .packing import decode, encode, join_weight, low_half
from .tensor_lists import Elements, fold_piece, load, store, visit_blocks

COLUMNS = constexpr(len(UpdateEntry._fields))
NUMEL, WEIGHT, GRAD, FIRST_MOMENT, SECOND_MOMENT, PEAK_MOMENT, ROUNDED, LOW_BITS, SCALES, *_REST = (
    map(constexpr, range(len(UpdateEntry._fields)))
)
STEP, WIDTH, STREAM, FIRST_ELEMENT = _REST


class Pointers(NamedTuple):
    w: tensor
    g: tensor
    m: tensor | None
    v: tensor | None
    peak: tensor | None
    rounded: tensor | None
    low: tensor | None
    scales: tensor | None


@triton.jit
def _mix(x: tensor) -> tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def noise_key(seed_low: tensor, seed_high: tensor, stream: tensor, step: tensor) -> tensor:
    key = _mix(_mix(seed_low.to(tl.uint32) + 0x9E3779B9) + seed_high.to(tl.uint32))
    return _mix(_mix(key + stream.to(tl.uint32)) + step.to(tl.int32).to(tl.uint32))


@triton.jit
def noise_bits(
    key: tensor, first_element: tensor, elements: Elements, grad: tensor
) -> tuple[tensor, tensor, tensor]:
    """For the weight, the first moment and the others."""
    x = (first_element + elements.base).to(tl.uint32) + elements.index.to(tl.uint32) + key
    gradient = grad.to(tl.float32).to(tl.uint32, bitcast=True)
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) ^ _mix(key) ^ gradient
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x >> 16, (x ^ (x >> 16)) & 0xFFFF, (x * 0x2C1B3C6D) >> 16


@triton.jit
def read_weight(
    at: Pointers, elements: Elements, REAL: constexpr, FOLLOW_ROUNDED: constexpr, VECTOR: constexpr
) -> tensor:
    w = widen(load(at.w, elements, VECTOR), REAL)
    if at.low is not None:
        w = join_weight(w, load(at.low, elements, VECTOR))
    if at.rounded is not None and FOLLOW_ROUNDED:
        seen = widen(load(at.rounded, elements, VECTOR), REAL)
        w = tl.where(widen(narrow(w, at.rounded.dtype.element_ty), REAL) == seen, w, seen)
    return w


@triton.jit
def write_weight(
    at: Pointers, elements: Elements, w: tensor, noise: tensor | None, VECTOR: constexpr
) -> None:
    if at.low is not None:
        store(at.low, elements, low_half(w), VECTOR)
        write(at.w, elements, w, 0x8000, VECTOR)  # rounds to nearest, with ties away from 0
    else:
        write(at.w, elements, w, noise, VECTOR)
    write(at.rounded, elements, w, None, VECTOR)


@triton.jit
def _scale_at(at: Pointers, block: tensor, MOMENT: constexpr) -> tensor:
    MOMENTS: constexpr = 1 if at.v is None else 2 if at.peak is None else 3
    return at.scales + block * MOMENTS + MOMENT


@triton.jit
def read_moment(
    moment: tensor,
    MOMENT: constexpr,
    at: Pointers,
    blocks: tl.tuple,
    elements: Elements,
    VECTOR: constexpr,
) -> tensor:
    x = load(moment, elements, VECTOR)
    if at.scales is not None:
        scales = tl.load(_scale_at(at, blocks[0], MOMENT), blocks[1], 0)
        x = decode(x, scales, MOMENT)
    return x


@triton.jit
def write_moment(
    moment: tensor,
    MOMENT: constexpr,
    at: Pointers,
    blocks: tl.tuple,
    elements: Elements,
    x: tensor,
    noise: tensor | None,
    VECTOR: constexpr,
) -> None:
    if at.scales is None:
        write(moment, elements, x, noise, VECTOR)
    else:
        if VECTOR == 1:  # only then can a block be short
            x = tl.where(elements.exist, x, 0.0)
        codes, scales = encode(x, noise, MOMENT)
        store(moment, elements, codes, VECTOR)
        tl.store(_scale_at(at, blocks[0], MOMENT), scales, blocks[1])


@triton.jit
def write(
    to: tensor | None, elements: Elements, values: tensor, noise: tensor | None, VECTOR: constexpr
) -> None:
    if to is not None:
        store(to, elements, narrow(values, to.dtype.element_ty, noise), VECTOR)


@triton.jit
def _pointer(address: tensor, DTYPE: constexpr) -> tensor:
    return tl.load(address).to(tl.pointer_type(DTYPE))


@triton.jit
def visit_piece(
    update: constexpr,
    constants: tl.tuple,
    entry: tensor,
    piece: tensor,
    skip: tensor | None,
    DTYPES: constexpr,
    RULE: constexpr,
    BLOCKS: constexpr,
) -> None:
    """`update(blocks, (pointers, constants), elements, RULE, VECTOR)` over a piece of one tensor.

    `blocks` is empty, unless the moments are in bytes.
    """
    numel = tl.load(entry + NUMEL)
    if skip is not None:
        numel = tl.where(tl.load(skip) == 0, numel, 0)
    at = Pointers(
        _pointer(entry + WEIGHT, DTYPES.weight),
        _pointer(entry + GRAD, DTYPES.grad),
        None
        if DTYPES.first_moment is None
        else _pointer(entry + FIRST_MOMENT, DTYPES.first_moment),
        None
        if DTYPES.second_moment is None
        else _pointer(entry + SECOND_MOMENT, DTYPES.second_moment),
        None if DTYPES.peak_moment is None else _pointer(entry + PEAK_MOMENT, DTYPES.peak_moment),
        None if DTYPES.rounded is None else _pointer(entry + ROUNDED, DTYPES.rounded),
        None if DTYPES.low_bits is None else _pointer(entry + LOW_BITS, DTYPES.low_bits),
        None if DTYPES.scales is None else _pointer(entry + SCALES, DTYPES.scales),
    )
    if DTYPES.scales is None:
        # The moments lead, since they and any master are allocated alike.
        lead = at.w if at.m is None else at.m
        fold_piece(update, (), (at, constants), lead, numel, piece, RULE, BLOCKS)
    else:
        addresses = tl.load(entry + WEIGHT)
        for column in tl.static_range(GRAD, SCALES):
            addresses |= tl.load(entry + column)
        aligned, width = addresses % 16 == 0, tl.load(entry + WIDTH)
        visit_blocks(update, (at, constants), aligned, numel, width, piece, RULE, BLOCKS)
