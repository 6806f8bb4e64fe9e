"""Split weights and moments in bytes, as `contract` states them. A vector is one block."""

import functools

from ...contract import FIRST_TOP, LEAST_FIRST_SCALE, QUIET_NAN, SECOND_TOP
from ..simd.conversion import HALF_UP
from ..simd.vector import F32, I32, Vec, call, fma, halves, maximum, minimum, where

_BITS_OF_128 = 0x43000000
_larger, _smaller = (functools.partial(call, name) for name in ("umax", "umin"))


def _largest(x: Vec) -> Vec:
    """In every lane, which saves the trip through a scalar register."""
    lanes = x.lanes
    while x.lanes > 8:
        x = _larger(*halves(x))
    for distance in (4, 2, 1):
        x = _larger(x, x.shuffle([lane ^ distance for lane in range(8)]))
    return x.shuffle([lane % 8 for lane in range(lanes)])


def join_weight(high: Vec, low: Vec) -> Vec:
    joined = (high.view(I32) + low).view(F32)
    return where(joined != joined, high, joined)


def decode(code: Vec, scale: Vec, moment: str) -> Vec:
    offset = scale << 23
    if moment != "first_moment":
        return ((code << 20) + offset).view(F32)
    normal = (((code & 0x7F) << 20) + offset).view(F32)
    # The second is a subnormal's value, and is the smaller for just those.
    size = minimum(normal, fma(normal, 2.0, offset.view(F32) * -2.0))
    return (size.view(I32) | (code >> 7) << 31).view(F32)


def encode(x: Vec, noise: Vec, moment: str) -> tuple[Vec, Vec]:
    """The codes, and the scale in every lane."""
    bits = x.to(F32).view(I32)
    if moment != "first_moment":
        rounded = (_smaller(bits, QUIET_NAN) + (noise << 4)) >> 20
        scale = _larger(_largest(rounded) >> 3, SECOND_TOP) - SECOND_TOP
        return _larger(rounded, scale << 3) - (scale << 3), scale
    size = _smaller(bits & 0x7FFFFFFF, QUIET_NAN)
    scale = _larger((_largest(size) + 0xFFFFF) >> 23, LEAST_FIRST_SCALE + FIRST_TOP) - FIRST_TOP
    offset = scale << 23
    lifted = maximum(size.view(F32), fma(size.view(F32), 0.5, offset.view(F32)))
    return (lifted.view(I32) - offset + (noise << 4)) >> 20 | (bits >> 31) << 7, scale


def decode_linear(code: Vec, scale: Vec) -> Vec:
    size = (code & 0x7F).to(F32) * (scale << 23).view(F32)
    return (size.view(I32) | (code >> 7) << 31).view(F32)


def encode_linear(x: Vec, change: Vec, noise: Vec) -> tuple[Vec, Vec]:
    bits = x.to(F32).view(I32)
    size = _smaller(bits & 0x7FFFFFFF, QUIET_NAN)
    # 127 is 2^6 times a mantissa of 63/64. Any larger mantissa carries into the exponent.
    scale = _larger((_largest(size) + 0x1FFFF) >> 23, 7) - 6
    per_unit = (((scale ^ 0xFF) - 1) << 23).view(F32)  # the exponent 254 - scale
    # Added to 128, a count of units is left in the mantissa, with 16 bits after the point.
    fixed_point = fma(size.view(F32), per_unit, 128.0).view(I32) - _BITS_OF_128
    is_slow = (change.to(F32).view(I32) & 0x7FFFFFFF) < scale << 23
    count = (fixed_point + where(is_slow, noise, HALF_UP)) >> 16
    return _smaller(count, 127) | (bits >> 31) << 7, scale
