"""Between the dtypes that tensors store and the 32 or 64 bits that kernels work in."""

import torch
from llvmlite import ir

from .target import converts_float16
from .vector import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Operand,
    Vec,
    call,
    concatenate,
    halves,
    iota,
    minimum,
    where,
)

# As noise, this rounds bfloat16 to nearest with ties away from 0, in half the instructions.
HALF_UP = 0x8000
PAIRABLE = {torch.bfloat16, torch.int16, torch.uint8}
STORED = {
    torch.float32: F32,
    torch.float64: F64,
    torch.bfloat16: I16,
    torch.float16: I16,
    torch.int64: I64,
    torch.int16: I16,
    torch.uint8: I8,
}


def working_type(dtype: torch.dtype) -> ir.Type:
    return F64 if dtype is torch.float64 else F32


def widen(stored: Vec, dtype: torch.dtype) -> Vec:
    if dtype is torch.bfloat16:
        return (stored.zero_extend(I32) << 16).view(F32)
    if dtype in (torch.uint8, torch.int16):
        return stored.to(I32) if dtype.is_signed else stored.zero_extend(I32)
    if dtype is not torch.float16:
        return stored
    if converts_float16():
        return stored.view(F16).to(F32)
    bits = stored.zero_extend(I32)
    magnitude = (bits & 0x7FFF) << 13
    finite = (magnitude.view(F32) * 2.0**112).view(I32)  # re-biases, subnormals included
    special = magnitude | 0x7F800000
    return (where(magnitude >= 0x7C00 << 13, special, finite) | (bits & 0x8000) << 16).view(F32)


def _round_to_high_half(x: Vec, noise: "Operand | None") -> Vec:
    """The bits of a float32, whose high half is then the rounded bfloat16."""
    # The clamps keep the carry out of a NaN's sign. Arithmetic's NaNs are quiet, and survive.
    bits = call("umin", call("smin", x.to(F32).view(I32), 0x7FFF0000), 0xFFFF0000)
    return bits + (((bits >> 16) & 1) + 0x7FFF if noise is None else noise)


def _widen_pairs(stored: Vec, dtype: torch.dtype) -> Vec:
    if dtype is torch.uint8:
        pairs = stored.view(I16, stored.lanes // 2).zero_extend(I32)
        return concatenate([pairs & 0xFF, pairs >> 8])
    pairs = stored.view(I32, stored.lanes // 2)
    high = concatenate([pairs << 16, pairs & 0xFFFF0000])
    return high.view(F32) if dtype is torch.bfloat16 else (high >> 16).to(I16).to(I32)


def _narrow_pairs(x: Vec, dtype: torch.dtype, noise: "Operand | None") -> Vec:
    if dtype is torch.uint8:
        even, odd = halves(x)
        return (even | odd << 8).to(I16).view(I8, x.lanes)
    even, odd = halves(_round_to_high_half(x, noise) if dtype is torch.bfloat16 else x << 16)
    return ((even >> 16) | (odd & 0xFFFF0000)).view(I16, x.lanes)


def elements_by_lane(lanes: int, paired: bool) -> list[int]:
    return [*range(0, lanes, 2), *range(1, lanes, 2)] if paired else list(range(lanes))


def lane_order(lanes: int, paired: bool, element: ir.Type = I32) -> Vec:
    """Which element each lane holds."""
    return iota(lanes, element).shuffle(elements_by_lane(lanes, paired))


def narrow(x: Vec, dtype: torch.dtype, noise: "Operand | None" = None) -> Vec:
    """Round to nearest even; or, for bfloat16 with 16 bits of `noise`, at random."""
    if dtype not in (torch.bfloat16, torch.float16):
        return x.to(STORED[dtype])
    x = x.to(F32)
    bits = x.view(I32)
    if dtype is torch.bfloat16:
        return (_round_to_high_half(x, noise) >> 16).to(I16)
    if converts_float16():
        return x.to(F16).view(I16)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    subnormal = (magnitude.view(F32) + 0.5).view(I32) - 0x3F000000  # the adder does the rounding
    finite = where(magnitude < 113 << 23, subnormal, minimum(normal, 0x7C00))
    return (where(x != x, 0x7E00, finite) | ((bits >> 16) & 0x8000)).to(I16)


def from_stored(stored: Vec, dtype: torch.dtype, paired: bool) -> Vec:
    return _widen_pairs(stored, dtype) if paired else widen(stored, dtype)


def to_stored(x: Vec, dtype: torch.dtype, paired: bool, noise: "Operand | None" = None) -> Vec:
    return _narrow_pairs(x, dtype, noise) if paired else narrow(x, dtype, noise)
