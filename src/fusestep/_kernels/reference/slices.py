"""Cuts the reference's work into slices. On whole tensors, its temporaries would dwarf torch's."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..contract import LossInputs

SLICES = 32
LEAST_SLICE = 1 << 16  # elements: smaller ones would cost more in launches than they save
# The most tensors of a slice's size that a loss holds at once, for each set of logits.
TEMPORARIES = 16

Index = tuple[slice, ...]


def slice_size(elements: int) -> int:
    return max(LEAST_SLICE, elements // SLICES)


def rows_a_slice(rows: int, classes: int) -> int:
    return max(1, min(rows, slice_size(rows * classes) // max(classes, 1)))


def boxes(shape: Sequence[int], most: int) -> Iterator[Index]:
    """Consecutive runs, in C order, of up to `most` elements of an array of this shape."""
    lengths = [max(1, most // math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    cuts = [
        [slice(start, start + length) for start in range(0, size, length)]
        for size, length in zip(shape, lengths, strict=True)
    ]
    return itertools.product(*cuts)


def row_boxes(logits: Tensor) -> Iterator[Index]:
    """The slices of the rows, for logits with their classes last."""
    *shape, classes = logits.shape
    if torch.compiler.is_compiling() or logits.numel() <= LEAST_SLICE:
        return iter([()])
    return boxes(shape, rows_a_slice(math.prod(shape), classes))


class RowSlices:
    """A loss's inputs, some rows at a time, with the classes on the last axis."""

    def __init__(self, inputs: LossInputs, dim: int) -> None:
        self._inputs = inputs
        self._dim = dim
        self.shape = inputs.logits.movedim(dim, -1).shape[:-1]

    def __iter__(self) -> Iterator[Index]:
        return row_boxes(self._inputs.logits.movedim(self._dim, -1))

    def inputs(self, index: Index) -> LossInputs:
        logits, target, class_weight, *per_row = self._inputs
        take = self.of_logits if target.is_floating_point() else self.of_rows
        numbers = [None if tensor is None else self.of_rows(tensor, index) for tensor in per_row]
        return LossInputs(
            self.of_logits(logits, index), take(target, index), class_weight, *numbers
        )

    def of_logits(self, tensor: Tensor, index: Index) -> Tensor:
        """A view of a tensor that has the logits' shape."""
        return tensor.movedim(self._dim, -1)[index]

    def of_rows(self, tensor: Tensor, index: Index) -> Tensor:
        """Of a tensor with a number a row. It gets an axis of length 1 for the classes."""
        return tensor.reshape((*self.shape, 1))[index]

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """In the rows' shape, from each slice's numbers."""
        return torch.cat([part.reshape(-1) for part in parts]).view(self.shape).detach()
