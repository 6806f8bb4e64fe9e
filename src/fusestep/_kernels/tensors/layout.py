"""Reduces logits of any rank and strides to a class axis and three row axes, without copying."""

from typing import NamedTuple

import torch

from ..contract import row_shape

ROW_AXES = 3


class Strides(NamedTuple):
    """A tensor's step along each axis of a `Layout`, in elements."""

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


def merged_layout(shape: torch.Size, dim: int, *operands: tuple[int, ...] | None) -> Layout | None:
    """`operands` are the strides of the logits, a dense target and an output, where there are such.

    Neighbouring row axes merge if they are one run in every operand. None if too many are left.
    """
    strides = [operand or (0,) * len(shape) for operand in operands]
    axes: list[tuple[int, list[int]]] = []  # each one's size, and its stride in each operand
    for axis, size in enumerate(shape):
        if axis == dim or size == 1:
            continue
        steps = [operand[axis] for operand in strides]
        if axes and axes[-1][1] == [step * size for step in steps]:
            size *= axes.pop()[0]
        axes.append((size, steps))
    if len(axes) > ROW_AXES:
        return None
    while len(axes) < ROW_AXES:
        axes.insert(0, (1, [0] * len(strides)))
    (outer, outer_steps), (middle, middle_steps), (inner, inner_steps) = axes
    class_steps = [operand[dim] for operand in strides]
    logits, target, out = map(Strides, outer_steps, middle_steps, inner_steps, class_steps)
    return Layout(outer, middle, inner, shape[dim], row_shape(shape, dim), logits, target, out)
