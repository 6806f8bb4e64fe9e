"""Adam: each element of each tensor is read once and written once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ...contract import UpdateEntry
from ..jobs import AdamJob, UpdateVariant
from ..simd.access import element
from ..simd.conversion import working_type
from ..simd.vector import F64, Vec, branch, call, fma, maximum, sqrt, where
from .common import read_entry
from .stored import Stored, key_of, next_step, update_kernel


class Constants(NamedTuple):
    """The numbers of one tensor's update. Each tensor has its own step count."""

    rate: Vec
    eps: Vec
    decay: Vec
    noise_key: Vec


def build(variant: UpdateVariant) -> Callable[[int], None]:
    dtypes = variant.dtypes
    real = working_type(dtypes.weight)

    def prepare(job: AdamJob, tensor: Vec) -> tuple[UpdateEntry, Constants]:
        entry = read_entry(UpdateEntry, job.partition, tensor)
        t = branch(entry.step != 0, lambda: next_step(entry), lambda: job.step.to(F64))
        corrected = job.bias_correction != 0
        first = where(corrected, 1.0 - call("pow", job.beta1, t), 1.0)
        second = where(corrected, sqrt(1.0 - call("pow", job.beta2, t)), 1.0)
        lr = element(torch.float64, job.rates, entry.lr_index).load().scalar()
        decay = lr * job.weight_decay
        rate = lr * second / first * where(job.decay_after != 0, 1.0 - decay, 1.0)
        eps = job.eps * where(job.raw_eps != 0, 1.0, second)
        key = key_of(job.seed, entry, t)
        return entry, Constants(rate.to(real), eps.to(real), decay.to(real), key)

    def update(job: AdamJob, constants: Constants, stored: Stored) -> None:
        w = stored.weight(variant.follow_rounded)
        grad = stored.gradient()
        plain = grad * job.grad_factor
        # Decay of 0 is skipped, not multiplied in, so that an infinite weight stays one.
        g = branch(job.l2 == 0, lambda: plain, lambda: fma(w, job.l2, plain))
        m = fma(stored.load("first_moment"), job.beta1, g * (1.0 - job.beta1))
        v = fma(stored.load("second_moment"), job.beta2, g * (1.0 - job.beta2) * g)
        peak = v if dtypes.peak_moment is None else maximum(v, stored.load("peak_moment"))
        u = constants.rate * m / (sqrt(peak) + constants.eps)
        # An infinite weight does not decay: subtracting a share of it would give NaN.
        decrement = where(abs(w) < math.inf, fma(w, constants.decay, u), u)

        w_noise, m_noise, v_noise = stored.noise(constants.noise_key, grad, variant.stochastic)
        stored.store_moment("first_moment", m, m_noise)
        stored.store_moment("second_moment", v, v_noise)
        if dtypes.peak_moment is not None:
            stored.store_moment("peak_moment", peak, v_noise)
        if variant.write_weight:
            stored.move_weight(w, w - decrement, w_noise)
        if variant.write_delta:
            stored.span("grad").store(-decrement)

    return update_kernel(AdamJob, variant, prepare, update)
