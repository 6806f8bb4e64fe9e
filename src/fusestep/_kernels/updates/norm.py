"""The sum of squares behind a gradient norm."""

from collections.abc import Sequence

from torch import Tensor

from .. import backend_for, reference
from ..tensors.memory import is_dense, is_wrapper
from .columns import attribute_of_each, rows_alike, take


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """Over checked tensors of any layout, dtypes and devices. It is on the first one's device."""
    dense = [tensor if is_dense(tensor) else tensor.contiguous() for tensor in tensors]
    kinds = attribute_of_each(dense, "device"), attribute_of_each(dense, "dtype")
    sums = []
    for rows in rows_alike(*kinds, list(map(type, dense))):
        members = take(dense, rows)
        backend = reference if is_wrapper(members[0]) else backend_for(members[0].device)
        sums.append(backend.sum_of_squares(members))
    return sum((other.to(sums[0]) for other in sums[1:]), sums[0])
