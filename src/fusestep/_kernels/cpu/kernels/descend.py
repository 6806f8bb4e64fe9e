"""Muon's second pass: the weight decays, and moves against the direction."""

import math
from collections.abc import Callable

from ...contract import UpdateEntry
from ..jobs import DescentJob, UpdateVariant
from ..simd.vector import Vec, fma, where
from .common import read_entry
from .stored import Stored, key_of, next_step, update_kernel


def build(variant: UpdateVariant) -> Callable[[int], None]:
    def prepare(job: DescentJob, tensor: Vec) -> tuple[UpdateEntry, Vec]:
        entry = read_entry(UpdateEntry, job.partition, tensor)
        return entry, key_of(job.seed, entry, next_step(entry))

    def update(job: DescentJob, key: Vec, stored: Stored) -> None:
        w = stored.weight(follow_rounded=True)
        direction = stored.load("grad")
        u = direction * job.lr
        decrement = where(abs(w) < math.inf, fma(w, job.decay, u), u)
        opposed = where(w < 0, -direction, direction) < 0
        decrement = where(job.cautious != 0, where(opposed, u, decrement), decrement)
        stored.move_weight(w, w - decrement, stored.noise(key, direction, variant.stochastic)[0])

    return update_kernel(DescentJob, variant, prepare, update)
