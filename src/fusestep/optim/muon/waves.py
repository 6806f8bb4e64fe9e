"""Takes a group's matrices a wave at a time, which bounds the scratch, and shares them among ranks.

Everything here follows from whole shapes and placements, so every rank makes the same plan.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._dtensor import from_local_like, local_part, placed_like, split_axes, whole
from .newton_schulz import Iteration, orthogonalise_

# The most elements that a rank takes in a wave, unless one parameter has more.
WAVE = {"cpu": 1 << 21}
DEVICE_WAVE = 1 << 25


class _Member(NamedTuple):
    row: int
    param: Any
    matrix: tuple[int, int]  # the shape of each one that it holds

    @property
    def cost(self) -> int:
        return self.param.numel() * min(self.matrix)


def matrix_shape(shape: torch.Size, flatten: bool) -> tuple[int, int]:
    """Of each matrix that a parameter holds."""
    return (shape[0], math.prod(shape[1:])) if flatten else (shape[-2], shape[-1])


def _most_elements(device: torch.device) -> int:
    return WAVE.get(device.type, DEVICE_WAVE)


def _orthogonalise_all_(
    flat: Tensor, members: Sequence[_Member], sizes: Sequence[int], iteration: Iteration
) -> None:
    """`flat` has the whole matrices of these members, end to end. Neighbours share their GEMMs."""
    start = 0
    for matrix, alike in groupby(zip(members, sizes, strict=True), lambda pair: pair[0].matrix):
        if size := sum(size for _, size in alike):
            stack = flat[start : start + size].view(-1, *matrix)
            for part in stack.split(max(1, _most_elements(flat.device) // math.prod(matrix))):
                orthogonalise_(part, iteration)
            start += size


class Wave:
    """Of parameters whose matrices this rank holds whole."""

    def __init__(self, shares: list[list[_Member]]) -> None:
        self.shares = shares  # the members that each rank owns
        self.members = [member for share in shares for member in share]
        self.rows = [member.row for member in self.members]

    def orthogonalise_(self, flat: Tensor, iteration: Iteration) -> None:
        """`flat` has this rank's part of each member's direction, end to end."""
        _orthogonalise_all_(flat, self.members, _local_sizes(self.members), iteration)


class _ExchangedWave(Wave):
    """Of shards along one axis of a mesh, as FSDP2 makes them. Each matrix visits its owner."""

    def orthogonalise_(self, flat: Tensor, iteration: Iteration) -> None:
        mesh = self.members[0].param.device_mesh
        ((axis, _),) = split_axes(self.members[0].param)
        group = mesh.get_group(axis)
        own = self.shares[mesh.get_local_rank(axis)]
        sent = flat.to(mesh.device_type)  # offloaded shards are not there
        sizes = [member.param.numel() for member in own]
        wholes = sent.new_empty(sum(sizes))
        received = sent.new_empty(sum(sizes))
        shards = [
            [
                _shard(x, member.param, rank)
                for x, member in zip(wholes.split(sizes), own, strict=True)
            ]
            for rank in range(len(self.shares))
        ]
        to_each = [sum(_local_sizes(share)) for share in self.shares]
        from_each = [sum(map(Tensor.numel, ranks_shards)) for ranks_shards in shards]
        places = [shard for ranks_shards in shards for shard in ranks_shards]
        pairs = list(zip(places, received.split([p.numel() for p in places]), strict=True))

        dist.all_to_all_single(received, sent, from_each, to_each, group)
        for place, part in pairs:
            place.copy_(part.view(place.shape))
        _orthogonalise_all_(wholes, own, sizes, iteration)
        for place, part in pairs:
            part.view(place.shape).copy_(place)
        dist.all_to_all_single(sent, received, to_each, from_each, group)
        flat.copy_(sent)


class _GatheredWave(Wave):
    """Of any other sharding, as under tensor parallelism with FSDP2. Every rank does the work."""

    def orthogonalise_(self, flat: Tensor, iteration: Iteration) -> None:
        for member, part in zip(self.members, flat.split(_local_sizes(self.members)), strict=True):
            param = member.param
            local = part.view(local_part(member.param).shape)
            x = local_part(whole(from_local_like(param, local, param.shape))).contiguous()
            _orthogonalise_all_(x.view(-1), [member], [x.numel()], iteration)
            local.copy_(local_part(placed_like(param, x)))


def _local_sizes(members: Sequence[_Member]) -> list[int]:
    return [local_part(member.param).numel() for member in members]


def _shard(flat: Tensor, param: Any, rank: int) -> Tensor:
    """A view of that rank's part of a whole parameter, which `flat` holds."""
    ((axis, placement),) = split_axes(param)
    length = param.shape[placement.dim]
    step = -(-length // param.device_mesh.size(axis))
    start = min(rank * step, length)
    return flat.view(param.shape).narrow(placement.dim, start, min(step, length - start))


def _route(param: Any, flatten: bool) -> tuple[type[Wave], Any, int]:
    """The kind of wave; the mesh and axis that it exchanges over; and how many ranks share it."""
    axes = split_axes(param)
    if all(not flatten and placement.dim < param.ndim - 2 for _, placement in axes):
        return Wave, None, 1
    from torch.distributed.tensor import Shard

    axis, placement = axes[0]
    if len(axes) == 1 and type(placement) is Shard:
        mesh = param.device_mesh
        return _ExchangedWave, (mesh, axis), mesh.size(axis)
    return _GatheredWave, None, 1


def waves(
    params: Sequence[Tensor], rows: Sequence[int], flatten: bool, turn: int
) -> Iterator[Wave]:
    """For these rows of `params`. `turn` picks the first owner, which spreads lone matrices."""
    by_route = defaultdict(list)
    for row in rows:
        matrix = matrix_shape(params[row].shape, flatten)
        by_route[_route(params[row], flatten)].append(_Member(row, params[row], matrix))
    for (kind, _, ranks), members in by_route.items():
        # The costliest come first, and each goes to the rank that has had the least to do.
        order = [(turn + rank) % ranks for rank in range(ranks)]
        shares: list[list[_Member]] = [[] for _ in order]
        costs = [0] * ranks
        held = [0] * ranks
        for member in sorted(members, key=lambda member: (-member.cost, member.matrix)):
            owner = min(order, key=costs.__getitem__)
            size = member.param.numel()
            if shares[owner] and held[owner] + size > _most_elements(member.param.device):
                yield kind(shares)
                shares = [[] for _ in order]
                held = [0] * ranks
            shares[owner].append(member)
            costs[owner] += member.cost
            held[owner] += size
        yield kind(shares)
