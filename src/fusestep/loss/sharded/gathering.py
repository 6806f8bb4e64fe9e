"""A sharded head beside an ordinary input, as FSDP2 leaves it outside the model's forward."""

from collections.abc import Sequence
from typing import Any

from ..._dtensor import any_dtensor, is_dtensor
from ..._torch import not_compiled
from ..head import Head


def gathered_for(input: Any, *arguments: Any) -> Sequence[Any]:
    """The other arguments of a linear loss. Unless `input` is a DTensor, none of them stays one.

    An ordinary input may be this rank's own batch, or the same on every rank. A whole head whose
    gradient is averaged over the ranks is right in both cases.
    """
    parts = [part for item in arguments for part in (item if isinstance(item, Head) else [item])]
    if is_dtensor(input) or not any_dtensor(*parts):
        return arguments
    return [_gathered(argument) for argument in arguments]


@not_compiled
def _gathered(value: Any) -> Any:
    from torch.distributed.tensor import Partial

    if isinstance(value, Head):
        return Head(*map(_gathered, value))
    if not is_dtensor(value):
        return value
    return value.full_tensor(grad_placements=[Partial("avg")] * value.device_mesh.ndim)
