"""What `return_stats=True` returns."""

from typing import NamedTuple

from torch import Tensor

from .._kernels.contract import LossOutputs


class LossStats(NamedTuple):
    """One detached number a row, ignored rows included, of the logits after scale and softcap."""

    logsumexp: Tensor
    entropy: Tensor
    argmax: Tensor


def stats_of(outputs: LossOutputs) -> LossStats:
    assert outputs.entropy is not None and outputs.argmax is not None
    logsumexp = (outputs.saved[0] + outputs.saved[1].log1p()).view(outputs.entropy.shape)
    return LossStats(logsumexp.detach(), outputs.entropy.detach(), outputs.argmax)
