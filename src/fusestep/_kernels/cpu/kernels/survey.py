"""Fills in a `TensorFacts` for each tensor of a list. It reads no tensor's elements."""

from collections.abc import Callable

import torch

from ..jobs import SurveyJob, TensorFacts
from ..simd.access import element, stack_buffer
from ..simd.binding import inlined
from ..simd.vector import I64, Vec, call_c, full
from .common import job_reader

GOLDEN_RATIO = 0x9E3779B97F4A7C15


def _stir(state: Vec, word: Vec) -> Vec:
    state = (state ^ word) * GOLDEN_RATIO
    return state ^ (state >> 32)


def build(variant: None) -> Callable[[int], None]:
    read_job = job_reader(SurveyJob)

    @inlined
    def ask(query: Vec, job: SurveyJob, tensor: Vec) -> Vec:
        """0 if torch has no answer, as for the address of a sparse tensor."""
        answer = element(torch.int64, stack_buffer(8))
        answer.store(full(0, I64))
        call_c(query, element(torch.int64, job.handles, tensor).load(), answer.address)
        return answer.load().scalar()

    @inlined
    def stir_axis(layout: Vec, numbers: Vec, axis: Vec) -> Vec:
        return _stir(layout, element(torch.int64, numbers, axis).load().scalar())

    @inlined
    def report(job: SurveyJob, tensor: Vec, facts: TensorFacts) -> None:
        for index, fact in enumerate(facts):
            element(torch.int64, job.facts, tensor * len(facts) + index).store(fact)

    def kernel(memory: int) -> None:
        job, _ = read_job(memory)
        get = job.get
        for tensor in range(job.tensors):
            rank = ask(get.dim, job, tensor)
            layout = (ask(get.dtype, job, tensor) << 48) + (rank << 40)
            if rank:
                for numbers in (ask(get.sizes, job, tensor), ask(get.strides, job, tensor)):
                    for axis in range(rank if numbers else 0):
                        layout = stir_axis(layout, numbers, axis)
            facts = TensorFacts(
                ask(get.data_ptr, job, tensor),
                ask(get.storage_size, job, tensor),
                ask(get.storage_offset, job, tensor),
                layout,
            )
            report(job, tensor, facts)

    return kernel
