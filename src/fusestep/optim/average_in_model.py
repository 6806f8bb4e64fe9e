"""`optimizer.ema_weights()`: the parameters hold their averages for a while."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._dtensor import is_dtensor, local_part
from .._torch import fsdp_modules_of
from . import average
from .blocks import OpenBlocks
from .members import Members
from .state_tensors import State


@contextmanager
def holding_averages(
    members: Members, states: Mapping[Tensor, State], blocks: OpenBlocks, zero: Any
) -> Iterator[None]:
    """`members` are those that have an average. `zero` is any ZeRO optimizer around theirs."""
    changed = members.params
    if zero is not None:
        owners = _owners(zero, members)
        changed = list(owners)
    with torch.no_grad():
        own_weights = {param: param.detach().clone() for param in changed}
    with ExitStack() as on_exit:
        blocks.own_weights = own_weights
        on_exit.callback(setattr, blocks, "own_weights", None)
        on_exit.callback(_restore, own_weights)
        for row, param in enumerate(members.params):
            _assign(param, average.of(members.name(row), param, states[param], copy=False))
        if zero is not None:
            for param, rank in owners.items():
                dist.broadcast(param.detach(), group=zero.process_group, group_src=rank)
        _drop_copies(changed)
        on_exit.callback(_drop_copies, changed)
        yield


@torch.no_grad()
def _assign(param: Tensor, value: Tensor) -> None:
    local_part(param).copy_(local_part(value))
    torch.autograd.graph.increment_version(param)


def _restore(own_weights: Mapping[Tensor, Tensor]) -> None:
    for param, value in own_weights.items():
        _assign(param, value)


def _owners(zero: Any, members: Members) -> dict[Tensor, int]:
    """Under ZeRO, each parameter that has an average, with the one rank that keeps it."""
    everyone = Members.of(zero.param_groups).params
    shares: list[Any] = [None] * dist.get_world_size(zero.process_group)
    dist.all_gather_object(shares, members.positions, zero.process_group)
    return {everyone[position]: rank for rank, share in enumerate(shares) for position in share}


def _drop_copies(params: Iterable[Tensor]) -> None:
    """Autocast keeps its casts, and FSDP2 keeps some modules gathered, as it does the root.

    Those would miss the averages on the way in, and train on them afterwards.
    """
    torch.clear_autocast_cache()
    for module in fsdp_modules_of(set(filter(is_dtensor, params))):
        module.reshard()
