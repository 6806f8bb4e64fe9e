"""Deals a step's updates into runs, each of which can share a launch."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from .._kernels.contract import COLUMN
from .._kernels.updates.checks import Updates
from .._kernels.updates.columns import rows_alike, take
from .._kernels.updates.launches import tracked
from .options import Group
from .work import Work


class Run(NamedTuple):
    """Some updates of one batch, from groups that differ at most in their rates."""

    updates: Updates
    rows: Sequence[int]
    params: list[Tensor]  # the tensor that each of the batch's updates is for: perhaps a DTensor


def runs_of(
    work: Work, groups: list[Group], key: Callable[[Group], Hashable]
) -> Iterator[tuple[Group, Run]]:
    """Each run, with its options. Groups share one if they have the same `key`, seed and decay.

    The "lr" of several groups is a list, in which each update's `lr_index` finds its own.
    """
    numbers: dict[Hashable, int] = {}  # which are quicker to compare
    number_of = {}
    for index in work.groups:
        group = groups[index]
        whole_key = key(group), group["seed"], group.get("ema_decay")
        number_of[index] = numbers.setdefault(whole_key, len(numbers))
    for members, updates in work.checked:
        params = work.updated(members)
        for rows in rows_alike(list(map(number_of.get, members.groups))):
            owners = take(members.groups, rows)
            places = {index: place for place, index in enumerate(dict.fromkeys(owners))}
            group = groups[owners[0]]
            if len(places) > 1:
                group = group | {"lr": [groups[index]["lr"] for index in places]}
                updates.batch.table[rows, COLUMN["lr_index"]] = list(map(places.get, owners))
            yield group, Run(_with_decay(updates, group.get("ema_decay")), rows, params)


def _with_decay(updates: Updates, ema_decay: float | None) -> Updates:
    if ema_decay is None:
        return updates
    return tracked(updates, updates.batch.tracking._replace(ema_decay=float(ema_decay)))
