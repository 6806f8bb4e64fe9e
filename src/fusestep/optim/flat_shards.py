"""Notices wrappers that give an optimizer flat shards of the parameters, as ordinary tensors."""

from collections.abc import Collection

import torch.distributed as dist
from torch import Tensor

from .._dtensor import is_dtensor

_REMEDIES = {
    "max_grad_norm": 'set "gradient_clipping" in DeepSpeed\'s configuration',
    "reporting": "read DeepSpeed's safe_get_full_grad and safe_get_full_fp32_param",
}


def require_not_swapped(feature: str, params: list[Tensor], given: Collection[int]) -> None:
    """`given` has the `id` of each parameter that the optimizer was given.

    DeepSpeed's ZeRO replaces each group's parameters with this rank's part of one flat buffer, and
    steps those one at a time. Nothing says which other ranks hold the rest.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return
    swapped = [param for param in params if id(param) not in given]
    if swapped and all(param.ndim == 1 and not is_dtensor(param) for param in swapped):
        remedy = _REMEDIES.get(feature, "for this feature, shard with fully_shard")
        raise RuntimeError(
            f"{feature} needs whole parameters, but the groups' have been swapped for flat shards, "
            f"as DeepSpeed's ZeRO does: leave it out, and {remedy}"
        )
