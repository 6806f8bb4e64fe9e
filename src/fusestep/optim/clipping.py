"""One gradient norm over all groups and shards, and what follows from it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dtensor import is_dtensor
from .._kernels.reference.sums import widest_dtype
from .._kernels.updates.norm import sum_of_squares
from .._torch import flattened_by_fsdp


class StepDecision(NamedTuple):
    """Tensors on the device, so that no decision waits for it."""

    grad_factor: Tensor | None = None
    skip: Tensor | None = None
    grad_norm: Tensor | None = None


Verdict = StepDecision  # Pickles of 0.1 name it so, and those of 0.2 by its own name.


def global_sum_of_squares(params: Sequence[Any], grads: Sequence[Tensor]) -> Tensor:
    """`grads` are this rank's parts. What is not sharded is taken to be the same on every rank."""
    by_sharding: dict[tuple[Any, tuple[int, ...]], list[Tensor]] = defaultdict(list)
    for param, grad in zip(params, grads, strict=True):
        if is_dtensor(param):
            axes = tuple(i for i, p in enumerate(param.placements) if not p.is_replicate())
            by_sharding[param.device_mesh, axes].append(grad)
        elif flattened_by_fsdp(param):
            raise RuntimeError(
                "max_grad_norm cannot see how FullyShardedDataParallel shards its parameters: "
                "use fully_shard, or leave max_grad_norm unset and call the model's clip_grad_norm_"
            )
        else:
            by_sharding[None, ()].append(grad)

    _require_whole_world([mesh for mesh, _ in by_sharding if mesh is not None])
    sums = []
    for (mesh, axes), members in by_sharding.items():
        total = sum_of_squares(members)
        for axis in axes:
            on_mesh = total.to(mesh.device_type)  # offloaded shards are not there
            torch.distributed.all_reduce(on_mesh, group=mesh.get_group(axis))
            total = on_mesh.to(total.device)
        sums.append(total)
    return sum((other.to(sums[0]) for other in sums[1:]), sums[0])


def _require_whole_world(meshes: list[Any]) -> None:
    """Ranks outside every mesh might hold replicas, or other pipeline stages."""
    covered = max((mesh.size() for mesh in meshes), default=None)
    if covered is not None and covered < torch.distributed.get_world_size():
        raise RuntimeError(
            f"the parameters' device mesh spans {covered} of {torch.distributed.get_world_size()} "
            "ranks, so the global norm cannot be known: leave max_grad_norm unset, and clip before "
            "the step"
        )


def decide(
    squares: Tensor | None,
    norm_dtype: torch.dtype,
    max_grad_norm: float | None,
    loss_scale: Tensor | None,
    overflow: Tensor | None,
) -> StepDecision:
    """`squares` is of the gradients as stored: multiplied by `loss_scale`, if there is one."""
    factor = None
    if loss_scale is not None:
        factor = loss_scale.reshape(()).to(widest_dtype(loss_scale.device)).reciprocal()
    skip = None if overflow is None else overflow.reshape(()) != 0
    if squares is None or max_grad_norm is None:
        return StepDecision(factor, skip)
    norm = squares.sqrt()
    if factor is not None:
        factor = factor.to(norm)
        norm = norm * factor
    if max_grad_norm != math.inf:
        clip = (max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
        factor = clip if factor is None else clip * factor
    norm = norm.to(norm_dtype)
    not_finite = ~norm.isfinite()
    return StepDecision(
        factor, not_finite if skip is None else not_finite | skip.to(norm.device), norm
    )
