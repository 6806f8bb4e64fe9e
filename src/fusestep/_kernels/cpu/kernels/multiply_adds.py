"""Nothing but float32 multiply-adds in registers, to measure the processor's peak."""

import operator
from collections.abc import Callable

import torch

from ..jobs import PeakJob
from ..simd.access import element
from ..simd.binding import inlined
from ..simd.vector import F32, Vec, fma, fold, iota
from .common import claim_block, job_reader

CHAINS = 12  # enough to hide the instruction's latency, and few enough to fit 16 registers


def build(lanes: int) -> Callable[[int], None]:
    read_job = job_reader(PeakJob)

    @inlined
    def start() -> tuple[Vec, ...]:
        return tuple(iota(lanes).to(F32) + chain for chain in range(CHAINS))

    @inlined
    def advance(chains: tuple[Vec, ...]) -> tuple[Vec, ...]:
        return tuple(fma(chain, 0.5, 1.0) for chain in chains)

    @inlined
    def report(results: Vec, chains: tuple[Vec, ...]) -> None:
        """LLVM would drop arithmetic whose result is unused."""
        element(torch.float64, results).store(fold(sum(chains[1:], chains[0]), operator.add))

    def kernel(memory: int) -> None:
        job, results = read_job(memory)
        chains = start()
        while claim_block(memory) < job.blocks:
            for _ in range(job.products // (job.blocks * CHAINS * lanes)):
                chains = advance(chains)
        report(results, chains)

    return kernel
