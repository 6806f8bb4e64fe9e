"""For weights that stay as they are: their averages advance, or their sums are taken."""

from collections.abc import Callable

from ...contract import UpdateEntry
from ..jobs import HoldJob, UpdateVariant
from ..simd.vector import Vec
from .common import read_entry
from .stored import Stored, update_kernel


def build(variant: UpdateVariant) -> Callable[[int], None]:
    def prepare(job: HoldJob, tensor: Vec) -> tuple[UpdateEntry, Vec]:
        return read_entry(UpdateEntry, job.partition, tensor), tensor

    def update(job: HoldJob, _: Vec, stored: Stored) -> None:
        if variant.dtypes.grad is not None:
            stored.gradient()
        stored.track(stored.weight(follow_rounded=True))

    return update_kernel(HoldJob, variant, prepare, update)
