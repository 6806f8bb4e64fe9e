"""Reads a checkpoint, ours or torch's, without touching the optimizer. See docs/formats.md."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from .by_name import is_keyed_by_name, matched_groups
from .options import Group, norm_limits
from .partial_loads import Loaded, require_whole_load
from .state_tensors import State
from .storage import Storage

FORMAT_VERSION = 2  # it only adds to 1
VERSION_KEY = "fusestep_version"


def read_checkpoint(
    checkpoint: dict[str, Any],
    live_groups: list[Group],
    live_states: Mapping[Any, State],
    check_group: Callable[[Group], None],
    storage_of: Callable[[Group], Storage],
) -> tuple[dict[Any, State], list[Group]]:
    """The optimizer's state, in copies, and its groups: the saved ones, with its own parameters."""
    for key in ("state", "param_groups"):
        if key not in checkpoint:
            raise ValueError(f"the checkpoint lacks {key!r}: expected an optimizer's state_dict()")
    saved_groups = checkpoint["param_groups"]
    live_groups = matched_groups(saved_groups, live_groups)
    if len(saved_groups) != len(live_groups):
        raise ValueError(
            f"the checkpoint has {len(saved_groups)} parameter groups: "
            f"expected the optimizer's {len(live_groups)}"
        )
    groups = list(map(_read_group, range(len(live_groups)), saved_groups, live_groups))
    for group in groups:
        check_group(group)
    norm_limits(groups)

    unclaimed = dict(checkpoint["state"])
    state: dict[Any, State] = {}
    loaded = []
    for group, saved, live in zip(groups, saved_groups, live_groups, strict=True):
        storage = storage_of(group)
        live_storage = storage_of(live)
        for key, param in zip(saved["params"], live["params"], strict=True):
            if found := unclaimed.pop(key, None):
                name = f"parameter {key} in the checkpoint"
                state[param] = storage.complete(name, param, found, copy=True)
                live_state = live_states.get(param, {})
                loaded.append(Loaded(param, found, storage, live_state, live_storage))
    require_whole_load(loaded)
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
    # Our names are those of the model as it is now. With keys, torch leaves the saved out of order.
    if "param_names" in live or is_keyed_by_name(saved):
        saved = {key: value for key, value in saved.items() if key != "param_names"}
    return {**live, **saved, "params": live["params"], VERSION_KEY: FORMAT_VERSION}
