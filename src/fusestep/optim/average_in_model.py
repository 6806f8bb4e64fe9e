"""`optimizer.ema_weights()`: the parameters hold their averages for a while."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._dtensor import is_dtensor, local_part
from .._torch import not_compiled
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
        if any(map(is_dtensor, changed)):
            on_exit.enter_context(_gathering_anew())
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


@contextmanager
def _gathering_anew() -> Iterator[None]:
    """FSDP2 keeps some modules gathered after a forward with no backward, as it does the root.

    Such a module would miss the averages on the way in, and train on them afterwards. So each
    one that is called lets go of its gathered copies first, and again at the end.
    """
    sharded_module = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    called: set[Any] = set()

    @not_compiled
    def reshard_once(module: Any, _: Any) -> None:
        if isinstance(module, sharded_module) and module not in called:
            called.add(module)
            module.reshard()

    try:
        with torch.nn.modules.module.register_module_forward_pre_hook(reshard_once):
            yield
    finally:
        for module in called:
            module.reshard()
