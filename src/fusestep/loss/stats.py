"""What `return_stats=True` returns."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class LossStats(NamedTuple):
    """Statistics of each row's logits, after the scale and the softcap.

    They are detached, and ignored rows have them too.
    """

    logsumexp: Tensor
    entropy: Tensor
    argmax: Tensor


def with_stats(outputs: Sequence[Tensor]) -> Tensor | tuple[Tensor, LossStats]:
    """What a cross-entropy returns."""
    return (outputs[0], LossStats(*outputs[1:])) if len(outputs) > 1 else outputs[0]
