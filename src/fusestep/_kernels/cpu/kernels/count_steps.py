"""Advances each tensor's step count. Not in Adam's kernel, whose threads all read the counts."""

from collections.abc import Callable

import torch

from ...tensor_list import AdamEntry
from ..jobs import ListPlan
from ..simd.access import element
from ..simd.binding import inlined
from ..simd.vector import Vec
from .common import job_reader, read_entry


def build(variant: None) -> Callable[[int], None]:
    read_job = job_reader(ListPlan)

    @inlined
    def advance(plan: ListPlan, tensor: Vec) -> None:
        count = element(torch.float32, read_entry(AdamEntry, plan, tensor).step)
        count.store(count.load() + 1.0)

    def kernel(memory: int) -> None:
        plan, _ = read_job(memory)
        for tensor in range(plan.tensors):
            advance(plan, tensor)

    return kernel
