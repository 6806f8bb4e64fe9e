"""Reduces logits of any rank and strides to a class axis and three row axes, without copying."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..contract import row_shape
from .memory import may_overlap
from .pages import buffer_like

ROW_AXES = 3


class Strides(NamedTuple):
    """In elements."""

    outer: int = 0
    middle: int = 0
    inner: int = 0
    classes: int = 0


class Layout(NamedTuple):
    outer: int
    middle: int
    inner: int
    classes: int
    row_shape: tuple[int, ...]
    logits: Strides
    target: Strides  # zeros for an index target
    out: Strides  # zeros if nothing of the logits' shape is written

    @property
    def rows(self) -> int:
        return self.outer * self.middle * self.inner


@functools.lru_cache(maxsize=1024)
def _merge_axes(shape: torch.Size, dim: int, *operands: tuple[int, ...] | None) -> Layout | None:
    strides = [s or (0,) * len(shape) for s in operands]
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        if axis == dim or size == 1:
            continue
        steps = [s[axis] for s in strides]
        if axes and axes[-1][1] == [step * size for step in steps]:
            size *= axes.pop()[0]
        axes.append((size, steps))
    if len(axes) > ROW_AXES:
        return None
    axes = [(1, [0] * len(strides))] * (ROW_AXES - len(axes)) + axes
    (outer, a), (middle, b), (inner, c) = axes
    logits, target, out = (Strides(a[k], b[k], c[k], s[dim]) for k, s in enumerate(strides))
    return Layout(outer, middle, inner, shape[dim], row_shape(shape, dim), logits, target, out)


def arrange(
    logits: Tensor, target: Tensor, dim: int, *, out: bool, inplace: bool = False
) -> tuple[Layout, Tensor, Tensor, Tensor | None]:
    """The layout, and the logits, target and output (if `out`) that it describes.

    Only strides that leave more than three row axes cost a copy.
    """
    dense = target.dtype is not torch.int64
    result = None
    if out:
        result = logits if inplace and not may_overlap(logits) else buffer_like(logits)
    layout = _merge_axes(
        logits.shape,
        dim,
        logits.stride(),
        target.stride() if dense else None,
        None if result is None else result.stride(),
    )
    if layout is None:
        copied = not logits.is_contiguous()
        return arrange(logits.contiguous(), target.contiguous(), dim, out=out, inplace=copied)
    return layout, logits, target, result
