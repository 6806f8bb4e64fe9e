"""Split weights and moments in bytes, as `contract` states them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..contract import BLOCK, FIRST_TOP, LEAST_FIRST_SCALE, QUIET_NAN, SECOND_TOP

HALF_UP = 0x8000  # as noise, this rounds to nearest


def join_weight(high: Tensor, low: Tensor) -> Tensor:
    joined = (high.float().view(torch.int32) + low).view(torch.float32)
    return torch.where(joined.isnan(), high.float(), joined)


def split_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    bits = torch.where(weight.isnan(), QUIET_NAN, weight.view(torch.int32))
    return ((bits + HALF_UP) >> 16).short().view(torch.bfloat16), bits.short()


def _in_blocks(x: Tensor, row_axes: int) -> Tensor:
    rows = x.flatten(row_axes)
    blocks = -(-rows.shape[-1] // BLOCK)
    return F.pad(rows, (0, blocks * BLOCK - rows.shape[-1])).unflatten(-1, (blocks, BLOCK))


def _from_blocks(blocks: Tensor, shape: torch.Size) -> Tensor:
    width = math.prod(shape[blocks.ndim - 2 :])
    return blocks.flatten(-2)[..., :width].reshape(shape)


def decode(codes: Tensor, scales: Tensor, moment: str) -> Tensor:
    """`scales` is of this moment alone. Gives float32."""
    code = _in_blocks(codes.int(), scales.ndim - 1)
    offset = scales.int()[..., None] << 23
    if moment != "first_moment":
        return _from_blocks(((code << 20) + offset).view(torch.float32), codes.shape)
    magnitude = code & 0x7F
    normal = ((magnitude << 20) + offset).view(torch.float32)
    x = torch.where(magnitude < 8, 2 * (normal - offset.view(torch.float32)), normal)
    return _from_blocks(torch.where(code == magnitude, x, -x), codes.shape)


def encode(
    x: Tensor, row_axes: int, moment: str, noise: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The codes and the scales. Without 16 bits of `noise`, it rounds to nearest."""
    blocks = _in_blocks(x.float(), row_axes)
    size = blocks.abs().view(torch.int32).clamp(max=QUIET_NAN)
    carry = (HALF_UP if noise is None else _in_blocks(noise, row_axes)) << 4
    if moment == "first_moment":
        scales = (((size.amax(-1) + 0xFFFFF) >> 23) - FIRST_TOP).clamp(min=LEAST_FIRST_SCALE)
        offset = scales[..., None] << 23
        lifted = size.view(torch.float32) / 2 + offset.view(torch.float32)
        size = torch.where(size.view(torch.float32) < lifted, lifted.view(torch.int32), size)
        code = (size - offset + carry) >> 20 | blocks.signbit() * 0x80
    else:
        rounded = (size + carry) >> 20
        scales = ((rounded.amax(-1) >> 3) - SECOND_TOP).clamp(min=0)
        code = (rounded - (scales[..., None] << 3)).clamp(min=0)
    return _from_blocks(code, x.shape).byte(), scales.byte()


def decode_linear(codes: Tensor, scales: Tensor) -> Tensor:
    code = _in_blocks(codes.int(), scales.ndim - 1)
    size = (code & 0x7F) * (scales.int()[..., None] << 23).view(torch.float32)
    return _from_blocks(torch.where(code < 0x80, size, -size), codes.shape)


def encode_linear(
    x: Tensor, row_axes: int, noise: Tensor | None = None, change: Any = None
) -> tuple[Tensor, Tensor]:
    """As `encode`. What is not finite becomes 127 of the largest unit, which is infinite."""
    blocks = _in_blocks(x.float(), row_axes)
    size = blocks.abs().view(torch.int32).clamp(max=QUIET_NAN)
    # 127 is 2^6 times a mantissa of 63/64. Any larger mantissa carries into the exponent.
    scales = (((size.amax(-1) + 0x1FFFF) >> 23) - 6).clamp(min=1)
    units = size.view(torch.float32) / (scales[..., None] << 23).view(torch.float32)
    fixed_point = (units.nan_to_num(127).clamp(max=127) * 0x10000).round().int()
    carry: Any = HALF_UP
    if noise is not None:
        moved = _in_blocks(change.float(), row_axes).abs().view(torch.int32)
        carry = _in_blocks(noise, row_axes).where(moved < scales[..., None] << 23, HALF_UP)
    code = (fixed_point + carry) >> 16 | blocks.signbit() * 0x80
    return _from_blocks(code, x.shape).byte(), scales.byte()
