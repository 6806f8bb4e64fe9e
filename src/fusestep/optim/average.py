"""The state of `ema_decay`: a running average of each weight."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import weights
from .members import Members
from .options import Group, require_number
from .state_tensors import State, StateTensor, conformed

EMA = "ema"


def check_option(ema_decay: Any) -> None:
    if ema_decay is not None:
        above_one = 1 + 1e-7 if isinstance(ema_decay, Tensor) else math.nextafter(1, 2)
        require_number("ema_decay", ema_decay, 0, above_one, "a number in [0, 1], or None")


def averaging_groups(groups: list[Group]) -> set[int]:
    return {index for index, group in enumerate(groups) if group.get("ema_decay") is not None}


def having_one(members: Members, groups: list[Group], states: Mapping[Tensor, State]) -> Members:
    """Those that have an average by now."""
    averaging = averaging_groups(groups)
    rows = [
        row
        for row, param in enumerate(members.params)
        if members.groups[row] in averaging and EMA in states.get(param, ())
    ]
    return members.take(rows)


def drop_unwanted(groups: list[Group], states: Mapping[Tensor, State]) -> None:
    """Or a parameter without a gradient would resume a stale average later."""
    for group in groups:
        if group.get("ema_decay") is None:
            for param in group["params"]:
                if param.grad is None and param in states:
                    states[param].pop(EMA, None)


def state_tensor(param_dtype: torch.dtype) -> StateTensor:
    return StateTensor(EMA, "average", torch.promote_types(param_dtype, torch.float32))


def of(name: str, param: Tensor, state: State, copy: bool) -> Tensor:
    """Placed as `param` is. A weight that has taken no step with an average is its own."""
    dtype = state_tensor(param.dtype).dtype
    if EMA in state:
        return conformed(f"{EMA} of {name}", state[EMA], param, dtype, copy)
    # This copy also orders its elements as the other tensors of the state do.
    return conformed(name, weights.full_precision(name, param, state), param, dtype, copy=True)
