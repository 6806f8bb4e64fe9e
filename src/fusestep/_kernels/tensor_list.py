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


class Located(NamedTuple):
    """Tensors with their addresses, for those who already know them."""

    tensors: Sequence[Tensor]
    addresses: np.ndarray

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> "Located":
        return Located(tensors, np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors)))

    def take(self, indices: list[int]) -> "Located":
        """`indices` ascend."""
        if len(indices) == len(self.tensors):
            return self
        return Located([self.tensors[index] for index in indices], self.addresses[indices])


class Table:
    """A row of int64 for each tensor. A row starts with the tensor's number of elements."""

    def __init__(self, entries: np.ndarray) -> None:
        self.entries = entries
        self.elements = int(entries[:, 0].sum())
        self._starts: dict[int, np.ndarray] = {}

    def piece_starts(self, piece: int) -> np.ndarray:
        """With `piece` elements a piece: the number of each tensor's first one, then the total."""
        if piece not in self._starts:
            pieces = (self.entries[:, 0] + (piece - 1)) // piece
            self._starts[piece] = np.concatenate([[0], pieces.cumsum()])
        return self._starts[piece]


class AdamBatch:
    """Slots with one device and one set of dtypes; each slot's tensors are dense and alike."""

    def __init__(self, slots: Sequence[AdamSlot], dtypes: AdamDtypes) -> None:
        self.slots = slots
        self.dtypes = dtypes
        self.device = slots[0].weight.device

    @cached_property
    def _table(self) -> Table:
        entries = [
            AdamEntry(
                numel=slot.weight.numel(),
                weight=_address(slot.weight),
                grad=0,
                exp_avg=_address(slot.exp_avg),
                exp_avg_sq=_address(slot.exp_avg_sq),
                max_exp_avg_sq=_address(slot.max_exp_avg_sq),
                mirror=_address(slot.mirror),
                step=_address(slot.step),
                stream=slot.stream,
                first_element=slot.first_element,
            )
            for slot in self.slots
        ]
        return Table(np.array(entries, dtype=np.int64))

    def table(self, grads: Located) -> Table:
        """One `AdamEntry` a slot. Only the gradients move between steps."""
        self._table.entries[:, AdamEntry._fields.index("grad")] = grads.addresses
        return self._table


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def norm_table(tensors: Sequence[Tensor]) -> Table:
    """A row of (numel, address) a tensor."""
    sizes = np.fromiter(map(Tensor.numel, tensors), np.int64, len(tensors))
    return Table(np.stack([sizes, Located.of(tensors).addresses], axis=1))
