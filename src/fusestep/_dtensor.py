"""Recognises DTensors without importing torch.distributed.tensor, which is slow and optional."""

import sys
from typing import Any

from torch import Tensor


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def any_dtensor(*values: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and module.DTensor in map(type, values)


def local_part(tensor: Any) -> Tensor:
    """This rank's shard, outside autograd; an ordinary tensor is its own."""
    if not is_dtensor(tensor):
        return tensor
    local = tensor._local_tensor
    return local.wait() if hasattr(local, "wait") else local  # a collective may be in flight


def shard_box(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of this rank's shard of a DTensor, and its corner in the whole."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
