"""Muon's first pass: the momentum, and the direction that is then orthogonalised."""

from collections.abc import Callable

from ...contract import UpdateEntry
from ..jobs import MomentumJob, UpdateVariant
from ..simd.vector import Vec, fma, where
from .common import read_entry
from .stored import Stored, key_of, next_step, update_kernel


def build(variant: UpdateVariant) -> Callable[[int], None]:
    def prepare(job: MomentumJob, tensor: Vec) -> tuple[UpdateEntry, Vec]:
        entry = read_entry(UpdateEntry, job.partition, tensor)
        return entry, key_of(job.seed, entry, next_step(entry))

    def update(job: MomentumJob, key: Vec, stored: Stored) -> None:
        grad = stored.gradient()
        gain = grad * job.grad_factor * (1.0 - job.momentum)
        before = stored.load("first_moment", linear=True)
        m = fma(before, job.momentum, gain)
        _, noise, _ = stored.noise(key, grad, variant.stochastic)
        stored.store_moment("first_moment", m, noise, linear_change=m - before)
        stored.span("weight").store(where(job.nesterov != 0, fma(m, job.momentum, gain), m))

    return update_kernel(MomentumJob, variant, prepare, update)
