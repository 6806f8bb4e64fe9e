"""The `Sums` of a piece of an update. They are in float64, where no float32 square overflows.

A new weight ends a long chain, through a square root and a division. Instructions that wait for it
fill the processor's queues, and hold up the loads of later vectors. So such a value first rests in
a ring, and is squared a few vectors later, when nothing has to wait.
"""

from typing import NamedTuple

import torch

from ...contract import Sums
from ..jobs import SUM_LANES
from ..simd.access import Span, stack_buffer
from ..simd.vector import F64, Vec, fma, full, halves

SLOTS = 8
_COLUMNS = len(Sums._fields)


class Squares(NamedTuple):
    dtype: torch.dtype  # the working one
    lanes: int
    ring: Vec  # the address of (SLOTS, `Sums`, lanes)
    sums: Vec  # the address of every piece's
    piece: Vec

    @staticmethod
    def new_ring(dtype: torch.dtype, lanes: int) -> Vec:
        ring = stack_buffer(SLOTS * _COLUMNS * lanes * dtype.itemsize)
        Span(dtype, ring, SLOTS * _COLUMNS * lanes).store(full(0, F64))
        return ring

    def add_later(self, column: int, x: Vec, vector: Vec) -> None:
        """`x` takes the place of an earlier vector's value, whose square is added now."""
        place = (vector & (SLOTS - 1)) * _COLUMNS + column
        slot = Span(self.dtype, self.ring + place * (self.lanes * self.dtype.itemsize), self.lanes)
        self.add(column, slot.load())
        slot.store(x)

    def add(self, column: int, x: Vec) -> None:
        parts = [x.to(F64)]
        while parts[0].lanes > SUM_LANES:
            parts = [half for part in parts for half in halves(part)]
        offset = (self.piece * _COLUMNS + column) * (SUM_LANES * 8)
        sums = Span(torch.float64, self.sums + offset, SUM_LANES)
        total = sums.load()
        for part in parts:
            total = fma(part, part, total)
        sums.store(total)

    def empty_slot(self, slot: Vec) -> None:
        """Call it for each at the end of a piece."""
        for column in range(_COLUMNS):
            self.add_later(column, full(0, F64), slot)
