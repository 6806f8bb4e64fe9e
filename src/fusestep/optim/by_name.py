"""Matches a checkpoint's parameters with the optimizer's by their names."""

import re
from collections.abc import Sequence

from .options import Group

Names = Sequence[Sequence[str]]  # of each group's parameters
# What DDP, torch.compile and activation checkpointing add to a name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(_orig_mod|_checkpoint_wrapped_module)\.")
_OURS_ALONE = ("ema_decay", "weight_update", "state_dtype")  # so a checkpoint may lack them


def regrouped(
    live_groups: list[Group], live_names: Names, saved_groups: list[Group], saved_names: Names
) -> list[Group]:
    """The optimizer's parameters in the checkpoint's groups and order. Both have the same names.

    The order matters too, since a parameter's position keys its rounding noise. Each group has the
    options of the live one that holds its first parameter.
    """
    _refuse_to_reorder_under_a_scheduler(live_groups, live_names, saved_names)
    places = {
        name: (group, index)
        for group, names in zip(live_groups, live_names, strict=True)
        for index, name in enumerate(names)
    }
    groups = []
    for number, names in enumerate(saved_names):
        members = [places[name] for name in names]
        model = members[0][0] if members else live_groups[min(number, len(live_groups) - 1)]
        for key in set(_OURS_ALONE) - saved_groups[number].keys():
            if any(owner.get(key) != model.get(key) for owner, _ in members):
                raise ValueError(
                    f"group {number} of the checkpoint has no {key}, and joins parameters whose "
                    f"{key} differs here: load it into the groups that it was saved from"
                )
        group = dict(model)
        for key in model.keys() & {"params", "param_names"}:
            group[key] = [owner[key][index] for owner, index in members]
        groups.append(group)
    return groups


def _refuse_to_reorder_under_a_scheduler(groups: list[Group], live: Names, saved: Names) -> None:
    """A scheduler knows the groups by their places, so each would get another's schedule."""
    here, there = ([sorted(names) for names in side] for side in (live, saved))
    if here != there and sorted(here) == sorted(there) and "initial_lr" in groups[0]:
        raise ValueError(
            "the checkpoint has the optimizer's groups in another order, and a scheduler has been "
            "built for this one: build the groups in the order that was saved"
        )


def is_keyed_by_name(saved: Group) -> bool:
    """torch.distributed.checkpoint has names where `state_dict()` has numbers."""
    return bool(saved["params"]) and all(isinstance(key, str) for key in saved["params"])


def matched_groups(saved_groups: list[Group], live_groups: list[Group]) -> list[Group]:
    """`regrouped`, if both sides name the same parameters; and otherwise the `live_groups`."""
    live_names = [group.get("param_names", []) for group in live_groups]
    saved_names = [
        group["params"] if is_keyed_by_name(group) else group.get("param_names", [])
        for group in saved_groups
    ]
    count = sum(len(group["params"]) for group in live_groups)
    as_given = live_names, saved_names
    for live, saved in (as_given, map(_without_wrappers, as_given)):
        here, there = (sorted(name for names in side for name in names) for side in (live, saved))
        if here == there and len(set(here)) == count:
            return regrouped(live_groups, live, saved_groups, saved)
    return live_groups


def _without_wrappers(side: Names) -> list[list[str]]:
    return [[_WRAPPERS.sub("", name) for name in names] for names in side]
