"""Adam: each element of each tensor is read once and written once."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ...contract import AdamEntry
from ...noise import noise_bits, noise_key
from ..jobs import PIECE, AdamJob, AdamVariant
from ..simd.access import Span, element, lane_order, narrow, widen, working_type
from ..simd.binding import inlined
from ..simd.vector import F64, I32, Vec, branch, call, fma, maximum, sqrt, where
from .common import claim_block, first_piece, job_reader, read_entry, tensor_holding

LANES = 16


class Constants(NamedTuple):
    """Of one tensor, since each has its own step count."""

    rate: Vec
    eps: Vec
    decay: Vec
    noise_key: Vec


def build(variant: AdamVariant) -> Callable[[int], None]:
    dtypes = variant.dtypes
    real = working_type(dtypes.weight)
    paired = set(dtypes) <= {torch.bfloat16, None}
    read_job = job_reader(AdamJob)

    @inlined
    def prepare(job: AdamJob, tensor: Vec) -> tuple[AdamEntry, Constants]:
        entry = read_entry(AdamEntry, job.partition, tensor)
        t = branch(
            entry.step != 0,
            lambda: element(torch.float32, entry.step).load().to(F64) + 1.0,
            lambda: job.step.to(F64),
        )
        corrected = job.bias_correction != 0
        first = where(corrected, 1.0 - call("pow", job.beta1, t), 1.0)
        second = where(corrected, sqrt(1.0 - call("pow", job.beta2, t)), 1.0)
        decay = job.lr * job.weight_decay
        rate = job.lr * second / first * where(job.decay_after != 0, 1.0 - decay, 1.0)
        eps = job.eps * where(job.raw_eps != 0, 1.0, second)
        key = noise_key(*(x.to(I32) for x in (job.seed, job.seed >> 32, entry.stream, t)))
        return entry, Constants(rate.to(real), eps.to(real), decay.to(real), key)

    @inlined
    def update(job: AdamJob, entry: AdamEntry, constants: Constants, i: Vec, stop: Vec) -> None:
        def span(name: str) -> Span:
            dtype = getattr(dtypes, name)
            return Span(
                dtype, getattr(entry, name) + i * dtype.itemsize, LANES, stop - i, paired=paired
            )

        def load(name: str) -> Vec:
            return span(name).load().to(real)

        w = load("weight")
        if variant.follow_rounded:
            rounded = load("rounded")
            w = where(widen(narrow(w, dtypes.rounded), dtypes.rounded) == rounded, w, rounded)
        # Decay of 0 is skipped, not multiplied in, so that an infinite weight stays one.
        plain = load("grad") * job.grad_factor
        g = branch(job.l2 == 0, lambda: plain, lambda: fma(w, job.l2, plain))
        m = fma(load("exp_avg"), job.beta1, g * (1.0 - job.beta1))
        v = fma(load("exp_avg_sq"), job.beta2, g * (1.0 - job.beta2) * g)
        peak = v if dtypes.max_exp_avg_sq is None else maximum(v, load("max_exp_avg_sq"))
        u = constants.rate * m / (sqrt(peak) + constants.eps)
        decrement = branch(job.weight_decay != 0, lambda: fma(w, constants.decay, u), lambda: u)

        w_noise = m_noise = v_noise = None
        if variant.stochastic:
            index = lane_order(LANES, paired) + (entry.first_element + i)
            w_noise, m_noise, v_noise = noise_bits(constants.noise_key, index)
        span("exp_avg").store(m, m_noise)
        span("exp_avg_sq").store(v, v_noise)
        if dtypes.max_exp_avg_sq is not None:
            span("max_exp_avg_sq").store(peak, v_noise)
        if variant.write_weight:
            span("weight").store(w - decrement, w_noise)
            if dtypes.rounded is not None:
                span("rounded").store(w - decrement)
        if variant.write_delta:
            span("grad").store(-decrement)

    def kernel(memory: int) -> None:
        job, _ = read_job(memory)
        partition = job.partition
        while True:
            block = claim_block(memory)
            if block >= partition.blocks:
                break
            first = block * partition.pieces_per_block
            tensor = tensor_holding(partition, first)
            for piece in range(first, min(first + partition.pieces_per_block, partition.pieces)):
                while first_piece(partition, tensor + 1) <= piece:
                    tensor += 1
                entry, constants = prepare(job, tensor)
                start = (piece - first_piece(partition, tensor)) * PIECE
                stop = min(start + PIECE, entry.numel)
                for i in range(start, stop, LANES):
                    update(job, entry, constants, i, stop)

    return kernel
