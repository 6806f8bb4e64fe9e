"""Lists of tensors as tables of addresses, which let one launch cover a whole list."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .contract import AdamSlot


class AdamEntry(NamedTuple):
    """A row of an Adam table. Tensors are addresses, or 0 if absent."""

    numel: int
    weight: int
    grad: int
    exp_avg: int
    exp_avg_sq: int
    max_exp_avg_sq: int
    mirror: int
    step: int
    stream: int
    first_element: int


class AdamDtypes(NamedTuple):
    weight: torch.dtype
    grad: torch.dtype
    exp_avg: torch.dtype
    exp_avg_sq: torch.dtype
    max_exp_avg_sq: torch.dtype | None
    mirror: torch.dtype | None

    @staticmethod
    def of(slot: AdamSlot, grad: Tensor) -> "AdamDtypes":
        return AdamDtypes(
            slot.weight.dtype,
            grad.dtype,
            slot.exp_avg.dtype,
            slot.exp_avg_sq.dtype,
            None if slot.max_exp_avg_sq is None else slot.max_exp_avg_sq.dtype,
            None if slot.mirror is None else slot.mirror.dtype,
        )


class AdamBatch:
    """Slots with one device and one set of dtypes; each slot's tensors are dense and alike."""

    def __init__(self, slots: Sequence[AdamSlot], dtypes: AdamDtypes) -> None:
        self.slots = slots
        self.dtypes = dtypes
        self.device = slots[0].weight.device

    @cached_property
    def _table(self) -> np.ndarray:
        entries = [
            AdamEntry(
                numel=slot.weight.numel(),
                weight=address(slot.weight),
                grad=0,
                exp_avg=address(slot.exp_avg),
                exp_avg_sq=address(slot.exp_avg_sq),
                max_exp_avg_sq=address(slot.max_exp_avg_sq),
                mirror=address(slot.mirror),
                step=address(slot.step),
                stream=slot.stream,
                first_element=slot.first_element,
            )
            for slot in self.slots
        ]
        return np.array(entries, dtype=np.int64)

    def table(self, grads: Sequence[Tensor]) -> np.ndarray:
        """One `AdamEntry` a slot. Gradients move between steps, so theirs are read anew."""
        self._table[:, AdamEntry._fields.index("grad")] = list(map(Tensor.data_ptr, grads))
        return self._table


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def norm_table(tensors: Sequence[Tensor]) -> np.ndarray:
    """A row of (numel, address) a tensor."""
    columns = [list(map(Tensor.numel, tensors)), list(map(Tensor.data_ptr, tensors))]
    return np.ascontiguousarray(np.array(columns, dtype=np.int64).T)


def piece_starts(table: np.ndarray, piece: int) -> np.ndarray:
    """Cut each tensor into pieces of `piece` elements: its first piece's number, then the total."""
    starts = np.zeros(len(table) + 1, dtype=np.int64)
    np.cumsum((table[:, 0] + (piece - 1)) // piece, out=starts[1:])
    return starts
