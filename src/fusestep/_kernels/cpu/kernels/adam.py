"""Adam: each element of each tensor is read once and written once."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from ...contract import BLOCK, MOMENTS, UpdateEntry
from ...noise import noise_bits, noise_key
from ..jobs import PIECE, AdamJob, AdamVariant
from ..simd.access import Span, element
from ..simd.binding import inlined
from ..simd.conversion import HALF_UP, PAIRABLE, lane_order, narrow, widen, working_type
from ..simd.vector import F32, F64, I32, Vec, branch, call, fma, maximum, sqrt, where
from .common import claim_block, first_piece, job_reader, read_entry, tensor_holding
from .packing import decode, encode, join_weight


class Constants(NamedTuple):
    """Of one tensor, since each has its own step count."""

    rate: Vec
    eps: Vec
    decay: Vec
    noise_key: Vec


def build(variant: AdamVariant) -> Callable[[int], None]:
    dtypes = variant.dtypes
    real = working_type(dtypes.weight)
    lanes = 16 if dtypes.scales is None else BLOCK
    paired = set(dtypes) <= {*PAIRABLE, None}
    moments = [name for name in MOMENTS if getattr(dtypes, name)]
    read_job = job_reader(AdamJob)

    @inlined
    def prepare(job: AdamJob, tensor: Vec) -> tuple[UpdateEntry, Constants]:
        entry = read_entry(UpdateEntry, job.partition, tensor)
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

    def update(
        job: AdamJob,
        entry: UpdateEntry,
        constants: Constants,
        vector: Vec,
        i: Vec,
        left: Vec | None,
    ) -> None:
        def span(name: str) -> Span:
            dtype = getattr(dtypes, name)
            address = getattr(entry, name) + i * dtype.itemsize
            return Span(dtype, address, lanes, left, paired=paired)

        def scale(name: str) -> Span:
            return element(torch.uint8, entry.scales, vector * len(moments) + moments.index(name))

        def load(name: str) -> Vec:
            x = span(name).load()
            if dtypes.scales is not None and name in moments:
                x = decode(x, scale(name).load(), name)
            return x.to(real)

        def store_moment(name: str, x: Vec, noise: Vec | None) -> None:
            if dtypes.scales is not None:
                x, new_scale = encode(span(name).pad(x, 0.0), noise, name)
                scale(name).store(new_scale.shuffle([0]))
            span(name).store(x, noise)

        w = load("weight")
        if dtypes.low_bits is not None:
            w = join_weight(w, span("low_bits").load())
        if variant.follow_rounded:
            rounded = load("rounded")
            w = where(widen(narrow(w, dtypes.rounded), dtypes.rounded) == rounded, w, rounded)
        # Decay of 0 is skipped, not multiplied in, so that an infinite weight stays one.
        grad = load("grad")
        plain = grad * job.grad_factor
        g = branch(job.l2 == 0, lambda: plain, lambda: fma(w, job.l2, plain))
        m = fma(load("first_moment"), job.beta1, g * (1.0 - job.beta1))
        v = fma(load("second_moment"), job.beta2, g * (1.0 - job.beta2) * g)
        peak = v if dtypes.peak_moment is None else maximum(v, load("peak_moment"))
        u = constants.rate * m / (sqrt(peak) + constants.eps)
        # An infinite weight does not decay: subtracting a share of it would give NaN.
        decrement = where(abs(w) < math.inf, fma(w, constants.decay, u), u)

        w_noise = m_noise = v_noise = None
        if variant.stochastic:
            index = lane_order(lanes, paired) + (entry.first_element + i)
            w_noise, m_noise, v_noise = noise_bits(
                constants.noise_key, index, grad.to(F32).view(I32)
            )
        store_moment("first_moment", m, m_noise)
        store_moment("second_moment", v, v_noise)
        if dtypes.peak_moment is not None:
            store_moment("peak_moment", peak, v_noise)
        if variant.write_weight:
            w -= decrement
            span("weight").store(w, w_noise if dtypes.low_bits is None else HALF_UP)
            if dtypes.low_bits is not None:
                span("low_bits").store(w.view(I32))
            if dtypes.rounded is not None:
                span("rounded").store(w)
        if variant.write_delta:
            span("grad").store(-decrement)

    @inlined
    def update_whole_or_tail(
        job: AdamJob, entry: UpdateEntry, constants: Constants, vector: Vec, i: Vec, left: Vec
    ) -> None:
        # One branch, not one an access, lets LLVM overlap the moments' long chains.
        run = partial(update, job, entry, constants, vector, i)
        branch(left >= lanes, lambda: run(None), lambda: run(left))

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
                # A piece has the vectors that start in it. No vector crosses the end of a row.
                stop, width = min(start + PIECE, entry.numel), entry.width
                row, done = start // width, (start % width + lanes - 1) // lanes
                vector, row_stop = row * ((width + lanes - 1) // lanes) + done, (row + 1) * width
                i = min(row * width + done * lanes, row_stop)
                while i < stop:
                    row_stop += width if i == row_stop else 0
                    update_whole_or_tail(job, entry, constants, vector, i, row_stop - i)
                    vector, i = vector + 1, min(i + lanes, row_stop)

    return kernel
