"""An optimizer's parameters, with what each is known by."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._kernels.updates.columns import attribute_of_each, take
from .options import Group


class Members(NamedTuple):
    """Lists with an item for each parameter, in the optimizer's order."""

    params: list[Tensor]
    groups: list[int]  # the index of its group
    positions: list[int]  # in the whole optimizer. Under ZeRO, that spans the ranks
    labels: list[Any]  # its name, if the optimizer was given names, and otherwise its position
    grads: list[Tensor] | None = None  # as `with_gradients` found them

    @staticmethod
    def of(groups: Sequence[Group], whole: Sequence[Tensor] | None = None) -> "Members":
        """`whole` is the parameters of every rank, if these groups have only a share of them."""
        params: list[Tensor] = []
        indices: list[int] = []
        for index, group in enumerate(groups):
            params += group["params"]
            indices += [index] * len(group["params"])
        positions = list(range(len(params)))
        if whole is not None:
            position_of = {id(param): position for position, param in enumerate(whole)}
            positions = [position_of[id(param)] for param in params]
        names = [name for group in groups for name in group.get("param_names", ())]
        return Members(
            params, indices, positions, names if len(names) == len(params) else positions
        )

    def name(self, row: int) -> str:
        return f"parameter {self.labels[row]}"

    def with_gradients(self) -> "Members":
        grads = attribute_of_each(self.params, "grad")
        rows = [row for row, grad in enumerate(grads) if grad is not None]
        return self._replace(grads=grads).take(rows)

    def take(self, rows: Sequence[int]) -> "Members":
        return Members._make(None if column is None else take(column, rows) for column in self)
