"""What the updates share: the walk over their tensors, and a vector of each in any format."""

from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..contract import ARRAY_ROLES, BLOCK, COLUMN, ELEMENT_ROLES, record_of
from .maths import INTERPRETED, narrow, widen
from .packing import decode, decode_linear, encode, encode_linear, join_weight, low_half
from .tensor_lists import Elements, fold_blocks, fold_piece, load, store
from .tracking import advance_average, difference, measured, store_partials

COLUMNS = constexpr(len(COLUMN))
NUMEL = constexpr(COLUMN["numel"])
STEP = constexpr(COLUMN["step"])
WIDTH = constexpr(COLUMN["width"])
STREAM = constexpr(COLUMN["stream"])
FIRST_ELEMENT = constexpr(COLUMN["first_element"])
LR_INDEX = constexpr(COLUMN["lr_index"])
# The addresses of the arrays stand together in an entry, with those of the elements first.
_ADDRESSES = constexpr(COLUMN[ARRAY_ROLES[0]])
_ARRAYS = constexpr(tuple(range(len(ARRAY_ROLES))))
_ELEMENT_ARRAYS = constexpr(len(ELEMENT_ROLES))
_BLOCK = constexpr(BLOCK)
_ABSENT = None if INTERPRETED.value else constexpr(None)  # Compiled, a tuple takes no bare None.

Pointers: Any = record_of("Pointers", ARRAY_ROLES)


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
    w = widen(load(at.weight, elements, VECTOR), REAL)
    if at.low_bits is not None:
        w = join_weight(w, load(at.low_bits, elements, VECTOR))
    if at.rounded is not None and FOLLOW_ROUNDED:
        seen = widen(load(at.rounded, elements, VECTOR), REAL)
        w = tl.where(widen(narrow(w, at.rounded.dtype.element_ty), REAL) == seen, w, seen)
    return w


@triton.jit
def move_weight(
    sums: tl.tuple,
    at: Pointers,
    shares: tl.tuple,
    elements: Elements,
    average: tensor | None,
    before: tensor,
    w: tensor,
    noise: tensor | None,
    VECTOR: constexpr,
) -> tl.tuple:
    """Gives the new `sums`."""
    after = w
    if at.low_bits is None:
        after = widen(narrow(w, at.weight.dtype.element_ty, noise), w.dtype)
    advance_average(at.average, average, shares, after, elements, VECTOR)
    if at.low_bits is not None:
        store(at.low_bits, elements, low_half(w), VECTOR)
        write(at.weight, elements, w, 0x8000, VECTOR)  # rounds to nearest, with ties away from 0
    else:
        write(at.weight, elements, w, noise, VECTOR)
    write(at.rounded, elements, w, None, VECTOR)
    return measured(sums, None, difference(after, before), after, elements, VECTOR)


@triton.jit
def _scale_at(at: Pointers, block: tensor, MOMENT: constexpr) -> tensor:
    MOMENTS: constexpr = 1 if at.second_moment is None else 2 if at.peak_moment is None else 3
    return at.scales + block * MOMENTS + MOMENT


@triton.jit
def read_moment(
    moment: tensor,
    MOMENT: constexpr,
    at: Pointers,
    blocks: tl.tuple,
    elements: Elements,
    VECTOR: constexpr,
    LINEAR: constexpr = False,
) -> tensor:
    x = load(moment, elements, VECTOR)
    if at.scales is not None:
        scales = tl.load(_scale_at(at, blocks[0], MOMENT), blocks[1], 0)
        if LINEAR:
            x = decode_linear(x, scales)
        else:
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
    linear_change: tensor | None = None,
) -> None:
    if at.scales is None:
        write(moment, elements, x, noise, VECTOR)
    else:
        if VECTOR == 1:  # only then can a block be short
            x = tl.where(elements.exist, x, 0.0)
        if linear_change is not None:
            codes, scales = encode_linear(x, linear_change, noise)
        else:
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
    ema_decay: tensor,
    partials: tensor | None,
    DTYPES: constexpr,
    RULE: constexpr,
    BLOCKS: constexpr,
) -> None:
    """`sums = update(sums, context, elements, RULE, VECTOR)` over a piece of one tensor.

    The context is (blocks, (pointers, the average's two shares, constants)). `blocks` is empty
    unless the moments are in bytes, and `sums` unless there are `partials` to store them in.
    """
    REAL: constexpr = tl.float64 if tl.float64 == DTYPES.weight else tl.float32
    numel = tl.load(entry + NUMEL)
    if skip is not None:
        numel = tl.where(tl.load(skip) == 0, numel, 0)
    at = Pointers(
        *[
            _ABSENT if DTYPES[ROLE] is None else _pointer(entry + _ADDRESSES + ROLE, DTYPES[ROLE])
            for ROLE in tl.tuple(_ARRAYS)
        ]
    )
    decay = tl.full((), ema_decay, tl.float64)
    shares = decay.to(REAL), (1.0 - decay).to(REAL)

    ROWS: constexpr = 1 if DTYPES.scales is None else BLOCKS.block // _BLOCK
    zeros = tl.zeros((ROWS, BLOCKS.block // ROWS), tl.float64)
    sums = () if partials is None else (zeros, zeros, zeros)
    context = at, shares, constants
    if DTYPES.scales is None:
        # The moments lead, since they and any master are allocated alike.
        lead = at.weight if at.first_moment is None else at.first_moment
        sums = fold_piece(update, sums, ((), context), lead, numel, piece, RULE, BLOCKS)
    else:
        addresses = tl.load(entry + _ADDRESSES)
        for ROLE in tl.static_range(1, _ELEMENT_ARRAYS):
            addresses |= tl.load(entry + _ADDRESSES + ROLE)
        aligned = addresses % 16 == 0
        width = tl.load(entry + WIDTH)
        sums = fold_blocks(update, sums, context, aligned, numel, width, piece, RULE, BLOCKS)
    store_partials(partials, sums)
