"""Which rows of a linear loss are computed, and how its tensors are cut down to those."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels.transfers import to_device
from ..rows.base import RowLoss


def take(tensor: Any, index: slice | Tensor | None) -> Any:
    """None stands for all the rows, and spares an operation."""
    return tensor if tensor is None or index is None else tensor[index]


class Chunk(NamedTuple):
    among_chosen: slice | None
    among_all: slice | Tensor | None


class ChosenRows(NamedTuple):
    shape: torch.Size  # of all the rows
    total: int
    numbers: Tensor | None = None  # unless they are all the rows
    live: Tensor | None = None  # which of them count, unless all do

    def chunks(self, size: int) -> Iterator[Chunk]:
        """There is always one, if only an empty one."""
        if size >= self.total:
            yield Chunk(None, self.numbers)
            return
        for start in range(0, self.total, size):
            run = slice(start, start + size)
            yield Chunk(run, run if self.numbers is None else self.numbers[run])

    def of(self, tensor: Tensor, device: torch.device) -> Tensor:
        """From a tensor that has the axes of all the rows first."""
        if len(self.shape) != 1:
            tensor = tensor.reshape(self.shape.numel(), *tensor.shape[len(self.shape) :])
        return take(to_device(tensor, device), self.numbers)

    def spread(self, values: Tensor) -> Tensor:
        """The reverse. The other rows are 0."""
        if self.numbers is not None:
            zeros = values.new_zeros((self.shape.numel(), *values.shape[1:]))
            values = zeros.index_copy_(0, self.numbers, values)
        if len(self.shape) == 1:
            return values
        # Detached, since autograd would not let the caller change a view in place.
        return values.view((*self.shape, *values.shape[1:])).detach()


def _on_host(loss: RowLoss, tensors: Any, live: Tensor | None) -> Tensor | None:
    """The rows that are not skipped. Finding them on a device would stall it."""
    if live is None or loss.covers_all_rows:
        return None
    return live if live.is_cpu else loss.rows_known_on_host(tensors)


def count_rows(loss: RowLoss, tensors: Any) -> int | None:
    """How many `choose_rows` would give. None for all."""
    wanted = _on_host(loss, tensors, loss.live_rows(tensors))
    return None if wanted is None else int(wanted.count_nonzero())


def choose_rows(loss: RowLoss, tensors: Any) -> ChosenRows:
    shape = tensors.logits.shape[:-1]
    device = tensors.logits.device
    rows = ChosenRows(shape, shape.numel())
    live = loss.live_rows(tensors)
    wanted = _on_host(loss, tensors, live)
    if wanted is not None:
        (numbers,) = (wanted if wanted.ndim == 1 else wanted.reshape(-1)).nonzero(as_tuple=True)
        if len(numbers) < rows.total:
            rows = ChosenRows(shape, len(numbers), to_device(numbers, device))
    if live is None or live is wanted:
        return rows
    return rows._replace(live=rows.of(live, device))
