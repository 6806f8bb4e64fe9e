"""Matches a checkpoint's parameters with the optimizer's by their names."""

from collections.abc import Sequence

from .options import Group

Names = Sequence[Sequence[str]]  # of each group's parameters


def regrouped(live_groups: list[Group], live_names: Names, saved_names: Names) -> list[Group]:
    """The optimizer's parameters in the checkpoint's groups and order. Both have the same names.

    The order matters too, since a parameter's position keys its rounding noise. Each group has the
    options of the live one that holds its first parameter.
    """
    places = {
        name: (group, index)
        for group, names in zip(live_groups, live_names, strict=True)
        for index, name in enumerate(names)
    }
    groups = []
    for number, names in enumerate(saved_names):
        members = [places[name] for name in names]
        model = members[0][0] if members else live_groups[min(number, len(live_groups) - 1)]
        group = dict(model)
        for key in model.keys() & {"params", "param_names"}:
            group[key] = [owner[key][index] for owner, index in members]
        groups.append(group)
    return groups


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
    live = sorted(name for names in live_names for name in names)
    saved = sorted(name for names in saved_names for name in names)
    count = sum(len(group["params"]) for group in live_groups)
    if live != saved or len(set(live)) != count:
        return live_groups
    return regrouped(live_groups, live_names, saved_names)
