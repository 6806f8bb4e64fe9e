"""The averages of parameters that have no gradient. Any other's advances in its update."""

from collections.abc import Collection, Mapping

from torch import Tensor

from .._kernels.contract import WEIGHT_ROLES
from .._kernels.updates.launches import launches
from . import average
from .members import Members
from .options import Group
from .runs import runs_of
from .state_tensors import State
from .work import Work


def resting_members(
    members: Members, groups: list[Group], states: Mapping[Tensor, State], stepped: Collection[int]
) -> Members:
    """`stepped` has the positions of those that took this step in backward."""
    members = average.having_one(members, groups, states)
    rows = [
        row
        for row, param in enumerate(members.params)
        if param.grad is None and members.positions[row] not in stepped
    ]
    return members.take(rows)


def advance_averages(work: Work, groups: list[Group], skip: Tensor | None) -> None:
    for _, run in runs_of(work, groups, lambda _: None):
        for launch in launches(run.updates, skip=skip, chosen=run.rows, only_reads=WEIGHT_ROLES):
            launch.backend.hold(launch.batch, launch.skip)
    work.finish()
