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
from .options import NormLimits


class StepDecision(NamedTuple):
    """Tensors on the device, so that no decision waits for it."""

    grad_factor: Tensor | None = None
    skip: Tensor | None = None
    grad_norm: Tensor | None = None


Verdict = StepDecision  # Pickles of 0.1 name it so, and those of 0.2 by its own name.


class Sharding(NamedTuple):
    mesh: Any = None
    axes: tuple[int, ...] = ()  # of the mesh, along which the ranks hold different parts


def sharding_of(param: Any) -> Sharding:
    """What is not sharded is taken to be the same on every rank."""
    if is_dtensor(param):
        axes = tuple(i for i, p in enumerate(param.placements) if not p.is_replicate())
        return Sharding(param.device_mesh, axes)
    if flattened_by_fsdp(param):
        raise RuntimeError(
            "max_grad_norm, skip_above and reporting cannot see how FullyShardedDataParallel "
            "shards its parameters: use fully_shard, or do without them and call the model's "
            "clip_grad_norm_"
        )
    return _WHOLE


_WHOLE = Sharding()


def summed_over_ranks(total: Tensor, sharding: Sharding) -> Tensor:
    for axis in sharding.axes:
        on_mesh = total.to(sharding.mesh.device_type)  # offloaded shards are not there
        torch.distributed.all_reduce(on_mesh, group=sharding.mesh.get_group(axis))
        total = on_mesh.to(total.device)
    return total


def global_sum_of_squares(params: Sequence[Any], grads: Sequence[Tensor]) -> Tensor:
    """`grads` are this rank's parts."""
    by_sharding: dict[Sharding, list[Tensor]] = defaultdict(list)
    for param, grad in zip(params, grads, strict=True):
        by_sharding[sharding_of(param)].append(grad)
    _require_whole_world([mesh for mesh, _ in by_sharding if mesh is not None])
    sums = [summed_over_ranks(sum_of_squares(parts), how) for how, parts in by_sharding.items()]
    return sum((other.to(sums[0]) for other in sums[1:]), sums[0])


def _require_whole_world(meshes: list[Any]) -> None:
    """Ranks outside every mesh might hold replicas, or other pipeline stages."""
    covered = max((mesh.size() for mesh in meshes), default=None)
    if covered is not None and covered < torch.distributed.get_world_size():
        raise RuntimeError(
            f"the parameters' device mesh spans {covered} of {torch.distributed.get_world_size()} "
            "ranks, so the global norm cannot be known: leave max_grad_norm and skip_above unset, "
            "and clip before the step"
        )


def decide(
    squares: Tensor | None,
    norm_dtype: torch.dtype,
    limits: NormLimits,
    loss_scale: Tensor | None,
    overflow: Tensor | None,
) -> StepDecision:
    """`squares` is of the gradients as stored: multiplied by `loss_scale`, if there is one."""
    factor = None
    if loss_scale is not None:
        factor = loss_scale.reshape(()).to(widest_dtype(loss_scale.device)).reciprocal()
    skip = None if overflow is None else overflow.reshape(()) != 0
    if squares is None:
        return StepDecision(factor, skip)
    max_grad_norm, skip_above = limits
    norm = squares.sqrt()
    if factor is not None:
        factor = factor.to(norm)
        norm = norm * factor
    if max_grad_norm is not None and max_grad_norm != math.inf:
        clip = (max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
        factor = clip if factor is None else clip * factor
    norm = norm.to(norm_dtype)
    too_large = ~norm.isfinite()
    if skip_above is not None:
        too_large |= norm > skip_above
    if skip is not None:
        too_large |= skip.to(norm.device)
    return StepDecision(factor, too_large, norm)
