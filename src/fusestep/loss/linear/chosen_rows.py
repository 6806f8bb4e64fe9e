"""Which rows of a linear loss are computed, and how its tensors are cut down to those."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels.transfers import to_device
from ..base import Flags, Tensors


class ChosenRows(NamedTuple):
    total: int
    numbers: Tensor | None = None  # unless they are all the rows
    live: Tensor | None = None  # which of them count, unless all do

    def chunk(self, start: int, size: int) -> slice | Tensor:
        """An index of that run of them, among all the rows."""
        run = slice(start, start + size)
        return run if self.numbers is None else self.numbers[run]


def choose_rows(live: Tensor | None, rows: int, device: torch.device, may_skip: bool) -> ChosenRows:
    if live is None or (live.is_cpu and live.all()):
        return ChosenRows(rows)
    if may_skip and live.is_cpu:  # elsewhere, finding them would stall the device
        numbers = live.reshape(-1).nonzero().squeeze(1)
        return ChosenRows(len(numbers), numbers=to_device(numbers, device))
    return ChosenRows(rows, live=to_device(live.reshape(-1), device))


def with_flat_rows(
    tensors: Tensors, has_rows: Flags | None, shape: torch.Size, device: torch.device
) -> list[Any]:
    """On the device, with one axis for the rows of this `shape`. Without flags, all have rows."""
    results = []
    for index, tensor in enumerate(tensors):
        if tensor is not None and (has_rows is None or has_rows[index]):
            tensor = tensor.reshape(shape.numel(), *tensor.shape[len(shape) :])
        results.append(None if tensor is None else to_device(tensor, device))
    return results


def take_rows(tensors: Tensors, has_rows: Flags | None, rows: slice | Tensor) -> list[Any]:
    return [
        tensor[rows] if tensor is not None and (has_rows is None or has_rows[index]) else tensor
        for index, tensor in enumerate(tensors)
    ]
