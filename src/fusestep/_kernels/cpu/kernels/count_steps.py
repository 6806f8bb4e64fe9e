"""Advances the step counts. Not in an update's kernel, whose threads all read them."""

from collections.abc import Callable

import torch

from ...contract import UpdateEntry
from ..jobs import Partition
from ..simd.access import element
from ..simd.binding import inlined
from ..simd.vector import Vec
from .common import job_reader, read_entry


def build(variant: None) -> Callable[[int], None]:
    read_job = job_reader(Partition)

    @inlined
    def advance(partition: Partition, tensor: Vec) -> None:
        count = element(torch.float32, read_entry(UpdateEntry, partition, tensor).step)
        count.store(count.load() + 1.0)

    def kernel(memory: int) -> None:
        partition, _ = read_job(memory)
        for tensor in range(partition.tensors):
            advance(partition, tensor)

    return kernel
