"""How the cross-entropy kernels see their rows.

A program works on tiles of ROWS rows by BLOCK classes: one wide row, or many narrow ones. Triton
specialises on strides of 1, so the same code runs along whichever axis is contiguous. Numbers that
belong to a row have shape (ROWS, 1).

Integer arguments are annotated `tensor`: `int` would pin them to 32 bits, unspecialised.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .maths import tanh_and_slope, widen


@triton.jit
def locate(group: tensor, middle: tensor, inner: tensor, ROWS: constexpr) -> tuple[tensor, ...]:
    """The group's place on the three row axes, its rows' numbers, and which of them exist."""
    groups_per_line = tl.cdiv(inner, ROWS)
    line = (group // groups_per_line).to(tl.int64)
    position = (group % groups_per_line).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return line // middle, line % middle, position, line * inner + position, position < inner


@triton.jit
def read_labels(
    target: tensor,
    row: tensor,
    exists: tensor,
    ignore_index: tensor | None,
    first_class: tensor,
    classes: tensor,
    total_classes: tensor,
) -> tuple[tensor, tensor, tensor]:
    """Each row's label among these classes (or -1), whether it is live, and whether it is bad."""
    given = tl.load(target + row, mask=exists, other=0)
    live = exists
    if ignore_index is not None:
        live = live & (given != ignore_index)
    in_range = (given >= 0) & (given < total_classes)
    local = given - first_class
    label = tl.where(live & in_range & (local >= 0) & (local < classes), local, -1)
    return label, live & in_range, live & ~in_range


@triton.jit
def factor_or_one(pointer: tensor | None, index: tensor, mask: tensor, REAL: constexpr) -> tensor:
    """pointer[index], or 1 if there is no such tensor; 0 outside the mask."""
    if pointer is None:
        value = mask.to(REAL)
    else:
        value = tl.load(pointer + index, mask=mask, other=0.0)
    return value


@triton.jit
def transform(x: tensor, scale: tensor, cap: tensor, SOFTCAP: constexpr) -> tuple[tensor, tensor]:
    """z and the softcap's slope. `scale` is logit_scale / softcap."""
    z = x * scale
    slope = 1.0
    if SOFTCAP:
        z, slope = tanh_and_slope(z)
        z *= cap
    return z, slope


@triton.jit
def floored(depth: tensor, FLOOR: constexpr) -> tensor:
    if FLOOR is not None:
        depth = tl.where(depth < FLOOR, FLOOR, depth)
    return depth


@triton.jit
def spread_target(
    dense: tensor | None,
    class_weight: tensor | None,
    index: tensor,
    in_row: tensor,
    mask: tensor,
    scale: tensor,
    shift: tensor,
) -> tensor:
    """q, but for an index target's own term."""
    q = shift
    if dense is not None:
        q += scale * widen(tl.load(dense, mask=mask, other=0.0), shift.dtype)
    return q * factor_or_one(class_weight, index, in_row, shift.dtype)
