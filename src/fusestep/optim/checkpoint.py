"""Reads a checkpoint, ours or torch's, without touching the optimizer. See docs/optimizer.md."""

import copy
from collections import defaultdict
from typing import Any

from torch import Tensor

from .options import Group, check_options, shared_max_grad_norm
from .state import State, complete_state

FORMAT_VERSION = 1
VERSION_KEY = "fusestep_version"


def read_checkpoint(
    checkpoint: dict[str, Any], live_groups: list[Group]
) -> tuple[dict[Any, State], list[Group]]:
    """The `state` and `param_groups` that the optimizer should have. They share nothing with it."""
    for key in ("state", "param_groups"):
        if key not in checkpoint:
            raise ValueError(f"the checkpoint lacks {key!r}: expected an optimizer's state_dict()")
    saved_groups = checkpoint["param_groups"]
    if len(saved_groups) != len(live_groups):
        raise ValueError(
            f"the checkpoint has {len(saved_groups)} parameter groups: "
            f"expected the optimizer's {len(live_groups)}"
        )
    groups = list(map(_read_group, range(len(live_groups)), saved_groups, live_groups))
    shared_max_grad_norm(groups)

    unclaimed = dict(checkpoint["state"])
    state: dict[Any, State] = defaultdict(dict)
    for saved, group in zip(saved_groups, groups, strict=True):
        for key, param in zip(saved["params"], group["params"], strict=True):
            if found := unclaimed.pop(key, None):
                state[param] = _read_state(
                    f"parameter {key} in the checkpoint", param, group, found
                )
    state.update(copy.deepcopy(unclaimed))  # as torch does: others keep their own entries here
    return state, groups


def _read_group(index: int, saved: Group, live: Group) -> Group:
    version = saved.get(VERSION_KEY, FORMAT_VERSION)
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {version!r}, but this fusestep reads versions up "
            f"to {FORMAT_VERSION}: upgrade fusestep"
        )
    if len(saved["params"]) != len(live["params"]):
        raise ValueError(
            f"group {index} of the checkpoint has {len(saved['params'])} parameters: "
            f"expected the optimizer's {len(live['params'])}"
        )
    group = {**live, **copy.deepcopy(saved), "params": live["params"], VERSION_KEY: FORMAT_VERSION}
    check_options(group)
    return group


def _read_state(name: str, param: Tensor, group: Group, found: State) -> State:
    if "exp_avg" not in found:
        raise ValueError(f"the state of {name} has {sorted(found)}: expected Adam's 'exp_avg'")
    return complete_state(name, param, group, found, copy=True)
