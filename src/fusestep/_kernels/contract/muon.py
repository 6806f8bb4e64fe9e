"""Muon's two passes over memory. Its matrix products come between them.

A batch of either pass has a tensor of scratch, the direction, in a role that the pass can spare.
"""

from typing import NamedTuple

from torch import Tensor


class MomentumSpec(NamedTuple):
    """The first moment m advances. The batch's "weight" is the direction, and is only written.

        g = grad * grad_factor
        m = momentum * m + (1 - momentum) * g
        direction = momentum * m + (1 - momentum) * g if nesterov else m

    In bytes, m has linear codes. The step count keys the noise, and stays as it is.
    """

    momentum: float
    nesterov: bool
    seed: int | None = None  # as in `AdamSpec`


class DescentSpec(NamedTuple):
    """The weight and the step count advance. The batch's "grad" is the direction.

        w = w - lr * direction - lr * weight_decay * w

    w restarts from its rounded copy wherever that has changed. It does not decay where it is
    infinite; nor, if `cautious`, where it and the direction have opposite signs.
    """

    lr: float | Tensor
    weight_decay: float
    cautious: bool
    seed: int | None = None
