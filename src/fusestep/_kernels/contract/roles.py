"""The role of each tensor in an update, declared once. Every back end's records follow from it.

Tensors with a value for each element have one shape, are dense, and order their elements alike. An
update has only the roles that it needs.

With `low_bits`, the bfloat16 weight stands for the float32 whose bits are (its own << 16) +
low_bits, or for itself if that is a NaN. So it is that float32 rounded, with ties away from 0.

With `scales`, the moments are codes, and all the tensors are contiguous. The weight is rows of
`width` elements, and each row is blocks, of which the last may be short.
"""

from collections import namedtuple
from typing import Any, Literal, NamedTuple

import torch


class Role(NamedTuple):
    per: Literal["element", "block", "update"] = "element"  # what it has one value for
    dtype: torch.dtype | None = None  # None is any float, or uint8 for a moment beside `scales`
    of_weight: bool = False  # the weight is read from it


ROLES = {
    "weight": Role(of_weight=True),
    "grad": Role(),
    "first_moment": Role(),  # of either sign
    "second_moment": Role(),  # never negative
    "peak_moment": Role(),  # never negative
    "rounded": Role(of_weight=True),  # the weight, rounded to 16 bits
    "low_bits": Role(dtype=torch.int16, of_weight=True),
    "average": Role(),  # of the weight, in the working dtype: see `Tracking`
    "scales": Role("block", torch.uint8),  # see `scales_shape`
    "step": Role("update", torch.float32),  # the steps taken so far
}
MOMENTS = ("first_moment", "second_moment", "peak_moment")
WEIGHT_ROLES = tuple(name for name, role in ROLES.items() if role.of_weight)
ELEMENT_ROLES = tuple(name for name, role in ROLES.items() if role.per == "element")
ARRAY_ROLES = tuple(name for name, role in ROLES.items() if role.per != "update")

# What an update is told by its caller, beside its tensors. Each is 0 unless it is given.
LABELS = (
    "stream",  # With the seed, the step and the gradient, these two key the rounding noise.
    "first_element",
    "lr_index",  # which of a spec's rates is its own
    "sums_row",  # see `Tracking`
)


def record_of(name: str, roles: tuple[str, ...]) -> Any:
    """A named tuple with a field for each of these roles, which is None unless it is given."""
    return namedtuple(name, roles, defaults=[None] * len(roles), module=__name__)


def _record_of_ints(name: str, fields: tuple[str, ...]) -> Any:
    build: Any = NamedTuple  # The CPU's kernels read a record by the types of its fields.
    return build(name, [(field, int) for field in fields])


UpdateTensors: Any = record_of("UpdateTensors", tuple(ROLES))
UpdateDtypes: Any = record_of("UpdateDtypes", ARRAY_ROLES)
# An update as a row of int64. A role's field is that tensor's address, or 0 if it has none.
# Without scales, there is one row, so `width` is `numel`.
UpdateEntry: Any = _record_of_ints("UpdateEntry", ("numel", *ROLES, "width", *LABELS))
COLUMN: dict[str, int] = {field: index for index, field in enumerate(UpdateEntry._fields)}
