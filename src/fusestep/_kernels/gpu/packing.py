"""Split weights and moments in bytes, as `contract` states them."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .. import contract

BLOCK = constexpr(contract.BLOCK)
QUIET_NAN = constexpr(contract.QUIET_NAN)
FIRST_TOP = constexpr(contract.FIRST_TOP)
SECOND_TOP = constexpr(contract.SECOND_TOP)
LEAST_FIRST_SCALE = constexpr(contract.LEAST_FIRST_SCALE)


@triton.jit
def _bits(x: tensor) -> tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tensor) -> tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def join_weight(high: tensor, low: tensor) -> tensor:
    joined = _float(_bits(high) + low.to(tl.int32))
    return tl.where(joined != joined, high, joined)


@triton.jit
def low_half(weight: tensor) -> tensor:
    return _bits(weight).to(tl.int16)


@triton.jit
def decode(codes: tensor, scales: tensor, MOMENT: constexpr) -> tensor:
    """A row of `codes` is a block, and `scales` is a column. The first moment is number 0."""
    code = codes.to(tl.int32)
    offset = scales.to(tl.int32) << 23
    if MOMENT == 0:
        normal = _float(((code & 0x7F) << 20) + offset)
        size = tl.where(code & 0x78 == 0, 2.0 * (normal - _float(offset)), normal)
        bits = _bits(size) | (code >> 7) << 31
    else:
        bits = (code << 20) + offset
    return _float(bits)


@triton.jit
def encode(x: tensor, noise: tensor, MOMENT: constexpr) -> tuple[tensor, tensor]:
    """The codes and the scales."""
    bits = _bits(x.to(tl.float32))
    size = tl.minimum(bits & 0x7FFFFFFF, QUIET_NAN)
    carry = noise.to(tl.int32) << 4
    if MOMENT == 0:
        top = (tl.max(size, 1, keep_dims=True) + 0xFFFFF) >> 23
        scales = tl.maximum(top - FIRST_TOP, LEAST_FIRST_SCALE)
        lifted = _float(size) * 0.5 + _float(scales << 23)  # subnormals, into the lowest exponent
        size = tl.where(_float(size) < lifted, _bits(lifted), size)
        code = (size - (scales << 23) + carry) >> 20 | (bits >> 24) & 0x80
    else:
        rounded = (size + carry) >> 20
        scales = tl.maximum((tl.max(rounded, 1, keep_dims=True) >> 3) - SECOND_TOP, 0)
        code = tl.maximum(rounded - (scales << 3), 0)
    return code.to(tl.uint8), scales.to(tl.uint8)


@triton.jit
def decode_linear(codes: tensor, scales: tensor) -> tensor:
    code = codes.to(tl.int32)
    size = (code & 0x7F).to(tl.float32) * _float(scales.to(tl.int32) << 23)
    return _float(_bits(size) | (code >> 7) << 31)


@triton.jit
def encode_linear(x: tensor, change: tensor, noise: tensor) -> tuple[tensor, tensor]:
    bits = _bits(x.to(tl.float32))
    size = tl.minimum(bits & 0x7FFFFFFF, QUIET_NAN)
    # 127 is 2^6 times a mantissa of 63/64. Any larger mantissa carries into the exponent.
    scales = tl.maximum(((tl.max(size, 1, keep_dims=True) + 0x1FFFF) >> 23) - 6, 1)
    units = _float(size) * _float((254 - scales) << 23)
    # Added to 128, a count of units is left in the mantissa, with 16 bits after the point.
    fixed_point = _bits(units + 128.0) - 0x43000000
    is_slow = (_bits(change.to(tl.float32)) & 0x7FFFFFFF) < scales << 23
    fixed_point += tl.where(is_slow, noise.to(tl.int32), 0x8000)
    code = tl.minimum(fixed_point >> 16, 127) | (bits >> 24) & 0x80
    return code.to(tl.uint8), scales.to(tl.uint8)
