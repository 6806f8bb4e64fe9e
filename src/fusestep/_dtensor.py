"""DTensors, without importing torch.distributed.tensor, which is slow and optional."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._torch import shard_box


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
    if torch.is_grad_enabled():  # Entering `no_grad` takes longer than all the rest.
        with torch.no_grad():
            return local_part(tensor)
    local = tensor.to_local()
    return local.wait() if hasattr(local, "wait") else local  # a collective may be in flight


def placement_of(value: Any) -> tuple[Any, Any] | None:
    return (value.device_mesh, value.placements) if is_dtensor(value) else None


def is_offloaded(tensor: Any) -> bool:
    """Under FSDP2's `CPUOffloadPolicy`, shards are on the host, where NCCL cannot reach them."""
    return is_dtensor(tensor) and tensor.device.type not in (tensor.device_mesh.device_type, "meta")


def _on_mesh(collective: Callable[[Any], Tensor], tensor: Any) -> Tensor:
    """The result is where `tensor` is."""
    if tensor.dtype is torch.int16:  # Neither gloo nor NCCL carries it, so it travels as floats.
        return _viewed(_on_mesh(collective, _viewed(tensor, torch.bfloat16)), torch.int16)
    if not is_offloaded(tensor):
        return collective(tensor)
    return collective(tensor.to(tensor.device_mesh.device_type)).to(tensor.device)


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return from_local_like(tensor, local_part(tensor).view(dtype), tensor.shape)


def split_axes(tensor: Any) -> list[tuple[int, Any]]:
    """The axes of its mesh along which ranks hold different parts, each with its placement."""
    if not is_dtensor(tensor):
        return []
    placed = enumerate(tensor.placements)
    return [(i, p) for i, p in placed if not p.is_replicate() and tensor.device_mesh.size(i) > 1]


def whole(tensor: Any) -> Any:
    return _on_mesh(lambda t: t.full_tensor(), tensor) if is_dtensor(tensor) else tensor


def placed_like(model: Any, tensor: Any) -> Tensor:
    """`tensor`, spread over the ranks as `model` is."""
    if not is_dtensor(model):
        return whole(tensor)
    if not is_dtensor(tensor):
        from torch.distributed.tensor import distribute_tensor

        sharded = distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
        return sharded.to(model.device) if is_offloaded(model) else sharded
    if tensor.placements == model.placements and tensor.device_mesh == model.device_mesh:
        return tensor
    return _on_mesh(lambda t: t.redistribute(model.device_mesh, model.placements), tensor)


def from_local_like(model: Any, local: Tensor, shape: Sequence[int]) -> Tensor:
    """The tensor of this `shape`, spread as `model` is, of which `local` is this rank's part."""
    if not is_dtensor(model):
        return local
    form = torch.empty(shape, device="meta")
    sharded = type(model).from_local(
        local.contiguous(),
        model.device_mesh,
        model.placements,
        shape=form.shape,
        stride=form.stride(),
    )
    return sharded.to(local.device)  # `from_local` has moved it to the mesh's


def with_whole_runs(tensor: Any, axis: int, run: int) -> Tensor:
    """`tensor`, gathered where need be so that no shard splits a run.

    A run is `run` consecutive elements of the axes from `axis` on.
    """
    if not is_dtensor(tensor):
        return tensor
    from torch.distributed.tensor import Replicate

    axes = [getattr(placement, "dim", -1) for placement in tensor.placements]
    parts = math.prod(n for n, a in zip(tensor.device_mesh.shape, axes, strict=True) if a == axis)
    are_runs = (
        tensor.shape[axis] % parts == 0 and math.prod(tensor.shape[axis:]) % (parts * run) == 0
    )
    if max(axes) < axis or (max(axes) == axis and (are_runs or parts == 1)):
        return tensor
    placements = [
        p if a < axis else Replicate() for p, a in zip(tensor.placements, axes, strict=True)
    ]
    return _on_mesh(lambda t: t.redistribute(placements=placements), tensor.detach())


def require_no_partial(params: Sequence[Any]) -> None:
    for placements in {param.placements for param in params}:
        if any(placement.is_partial() for placement in placements):
            raise ValueError(f"a parameter has placements {placements}: expected no Partial")


def first_element(tensor: Any) -> int:
    """Where this rank's shard starts if the shards are laid end to end.

    For shards of the first axis, as FSDP makes them, that is the index in the whole tensor.
    """
    if not is_dtensor(tensor):
        return 0
    shape, corner = shard_box(tensor)
    return sum(
        start * math.prod(shape[:axis]) * math.prod(tensor.shape[axis + 1 :])
        for axis, start in enumerate(corner)
    )
