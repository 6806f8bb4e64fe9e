"""The kernels' side of `threads.launch`, and the walk over a list of tensors."""

from collections.abc import Callable
from typing import Any

import torch
from numba.extending import register_jitable

from ..jobs import BAD_LABEL, Partition
from ..simd.access import element, fetch_and_increment, read_record
from ..simd.binding import inlined
from ..simd.vector import F64, Vec, full
from ..threads import record_format


def job_reader(job: type) -> Callable[[Any], Any]:
    """A function from the kernel's argument to (the job, the address of the results)."""

    @inlined
    def read_job(memory: Vec) -> tuple[Any, Vec]:
        return read_record(job, memory + 8), memory + 8 * (1 + len(record_format(job)))

    return read_job


@inlined
def claim_block(memory: Vec) -> Vec:
    return fetch_and_increment(memory)


@inlined
def report_bad_label(results: Vec) -> None:
    element(torch.float64, results, BAD_LABEL).store(full(1, F64))


@inlined
def first_piece(partition: Partition, tensor: Vec) -> Vec:
    return element(torch.int64, partition.starts, tensor).load().scalar()


@register_jitable(inline="always")
def tensor_holding(partition: Partition, piece: int) -> int:
    low, high = 0, partition.tensors
    while high - low > 1:
        middle = (low + high) >> 1
        if first_piece(partition, middle) <= piece:
            low = middle
        else:
            high = middle
    return low


def read_entry(record: type, partition: Partition, tensor: Vec) -> Any:
    return read_record(record, partition.table + tensor * (8 * len(record_format(record))))
