"""A sharded head beside an ordinary input, as FSDP2 leaves it outside the model's forward."""

from collections.abc import Sequence
from typing import Any

from ..._dtensor import any_dtensor, is_dtensor
from ..._torch import not_compiled


def gathered_for(input: Any, *arguments: Any) -> Sequence[Any]:
    """The other arguments of a linear loss. Unless `input` is a DTensor, none of them stays one.

    An ordinary input may be this rank's own batch, or the same on every rank. A whole head whose
    gradient is averaged over the ranks is right in both cases.
    """
    if is_dtensor(input) or not any_dtensor(*_leaves(arguments)):
        return arguments
    return _gathered(arguments)


def _leaves(value: Any) -> list[Any]:
    """A `Head` is a tuple, and so may its weight be."""
    if not isinstance(value, (tuple, list)):
        return [value]
    return [leaf for item in value for leaf in _leaves(item)]


@not_compiled
def _gathered(value: Any) -> Any:
    from torch.distributed.tensor import Partial

    if isinstance(value, (tuple, list)):
        items = map(_gathered, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if not is_dtensor(value):
        return value
    return value.full_tensor(grad_placements=[Partial("avg")] * value.device_mesh.ndim)
