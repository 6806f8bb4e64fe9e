"""The sum of squares of a list of tensors.

It is taken in float64, where no float32 square overflows, so the result is finite exactly when
every element is: the norm and the overflow check share one read.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..jobs import PIECE, Partition
from ..simd.access import Span, element
from ..simd.binding import inlined
from ..simd.vector import F64, Vec, fma, fold, full
from .common import claim_block, first_piece, job_reader, read_entry, tensor_holding

LANES = 32


class Entry(NamedTuple):
    numel: int
    address: int


def build(dtype: torch.dtype) -> Callable[[int], None]:
    read_job = job_reader(Partition)

    @inlined
    def entry_of(partition: Partition, tensor: Vec) -> Entry:
        return read_entry(Entry, partition, tensor)

    @inlined
    def zeros() -> Vec:
        return full(0, F64, LANES)

    @inlined
    def accumulate(entry: Entry, i: Vec, stop: Vec, sums: Vec) -> Vec:
        span = Span(dtype, entry.address + i * dtype.itemsize, LANES, stop - i)
        x = span.pad(span.load(), 0.0).to(F64)
        return fma(x, x, sums)

    @inlined
    def report(results: Vec, block: Vec, sums: Vec) -> None:
        element(torch.float64, results, block).store(fold(sums, operator.add))

    def kernel(memory: int) -> None:
        partition, results = read_job(memory)
        while True:
            block = claim_block(memory)
            if block >= partition.blocks:
                break
            first = block * partition.pieces_per_block
            tensor = tensor_holding(partition, first)
            sums = zeros()
            for piece in range(first, min(first + partition.pieces_per_block, partition.pieces)):
                while first_piece(partition, tensor + 1) <= piece:
                    tensor += 1
                entry = entry_of(partition, tensor)
                start = (piece - first_piece(partition, tensor)) * PIECE
                stop = min(start + PIECE, entry.numel)
                for i in range(start, stop, LANES):
                    sums = accumulate(entry, i, stop, sums)
            report(results, block, sums)

    return kernel
