"""Adam's update. `storage` says how its tensors are held.

m is the first moment and v the second. If there is a peak moment, as in AMSGrad, it is the largest
v so far, and takes the place of v in the update.
"""

from typing import NamedTuple

from torch import Tensor


class AdamSpec(NamedTuple):
    """One update, with t the step's number (the first is 1):

    g = grad * grad_factor * (-1 if maximize else 1) + l2 * w
    m = beta1 * m + (1 - beta1) * g          v = beta2 * v + (1 - beta2) * g^2
    A = 1 - beta1^t                          B = 1 - beta2^t
    u = lr * sqrt(B) / A * m / (sqrt(v) + eps * (1 if raw_eps else sqrt(B)))
    delta = -u - lr * weight_decay * (w - u if decay_after else w)

    An infinite weight does not decay, so it stays infinite.
    """

    lr: float | list[float] | Tensor  # of several, each update takes the one at its `lr_index`
    beta1: float
    beta2: float
    eps: float
    weight_decay: float = 0.0
    l2: float = 0.0
    maximize: bool = False
    bias_correction: bool = True  # without it A = B = 1
    raw_eps: bool = False
    decay_after: bool = False
    step: int | None = None  # t for every tensor; None advances each one's own count
    seed: int | None = None  # if given, what is stored in bfloat16 or bytes is rounded at random
    follow_rounded: bool = False  # w restarts from its rounded copy wherever that has changed
    write_weight: bool = True  # and its rounded copy
    write_delta: bool = False  # over the gradient
