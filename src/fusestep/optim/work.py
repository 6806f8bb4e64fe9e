"""The updates of one step: found, completed and checked, with nothing written yet."""

from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from .._dtensor import (
    first_element,
    is_dtensor,
    local_part,
    placed_like,
    placement_of,
    require_no_partial,
)
from .._kernels.tensors.memory import PLAIN_TYPES, is_wrapper, readable
from .._kernels.updates.checks import Updates, checked_updates, require_separate
from .._kernels.updates.columns import (
    Column,
    attribute_of_each,
    differing_rows,
    rows_alike,
    rows_without,
)
from .members import Members
from .moments import are_in_bytes
from .state_tensors import State, real_view
from .storage import Layout, Storage

# It stands for a state's entry that is absent, or is no tensor. No layout has its dtype.
_NO_TENSOR = torch.empty(0, dtype=torch.bool, device="cpu")


class Work:
    """Building one raises if any tensor is wrong, and changes nothing in the optimizer."""

    def __init__(
        self, members: Members, storages: Mapping[int, Storage], states: Mapping[Tensor, State]
    ) -> None:
        """`storages` goes by the index of a group.

        If the `members` have no `grads`, they are at rest, and only their averages are written.
        """
        self.checked: list[tuple[Members, Updates]] = []  # `Members` has the updates' parameters
        self.new_states: dict[Tensor, State] = {}  # those that had to be made or converted
        self._gathered: dict[Tensor, Tensor] = {}  # the copies that are updated in their stead
        self._sharded: list[Tensor] = []  # the DTensors, whose shards alone the kernels see
        self.groups = set(members.groups)
        self._at_rest = members.grads is None
        if members.params:
            _require_listed_once(members)
            for storage, alike in _with_one_layout(members, storages):
                self._add(storage, alike, list(map(states.get, alike.params, repeat({}))))
            require_separate([updates for _, updates in self.checked])

    def _add(self, storage: Storage, members: Members, states: list[State]) -> None:
        params = members.params
        storage.check_parameter(members.name(0), params[0])
        layout = storage.layout(params[0])
        if sharded := is_dtensor(params[0]):
            require_no_partial(params)
            params = self._gather_where_needed(storage, params)
        gradients = {}
        if members.grads is None:
            layout = layout.at_rest()
        else:
            _require_dense(members, members.grads)
            gradients["grad"] = _gradient_column(params, members.grads)

        weights = _kernel_column(params, params[0].is_complex())
        columns, incomplete = _state_columns(layout, states, params, weights)
        if incomplete:
            for row in incomplete:
                states[row] = storage.complete(members.name(row), params[row], states[row])
                self.new_states[members.params[row]] = states[row]
            columns, _ = _state_columns(layout, states, params, weights)
        if sharded:
            self._sharded += members.params if gradients else []
            self._sharded += [state[tensor.key] for tensor in layout.tensors for state in states]

        keys = {"grad": "the gradient", **{tensor.role: tensor.key for tensor in layout.tensors}}

        def name(role: str, row: int) -> str:
            return f"{keys[role]} of {members.name(row)}" if role in keys else members.name(row)

        columns = {layout.param_role: weights, **columns, **gradients}
        labels = {"stream": members.positions}
        if sharded and storage.rounds_at_random:  # finding a shard's place is slow
            labels["first_element"] = list(map(first_element, params))
        for updates in checked_updates(columns, name, **labels):
            self.checked.append((members.take(updates.rows), updates))

    def _gather_where_needed(self, storage: Storage, params: list[Tensor]) -> list[Tensor]:
        if storage.state_dtype != "8bit":
            return params
        updated = list(map(storage.updated_tensor, params))
        for param, tensor in zip(params, updated, strict=True):
            if tensor is not param:
                self._gathered[param] = tensor
        return updated

    def require_replayable(self) -> None:
        """Raise unless a CUDA graph of these updates would take the next step at each replay."""
        for members, updates in self.checked:
            if updates.batch.device.type != "cuda":
                raise RuntimeError(
                    f"{members.name(0)} is on {updates.batch.device}, so a CUDA graph would not "
                    "replay its update: step outside the capture"
                )
            for row, param in enumerate(members.params):
                if param in self.new_states:
                    raise RuntimeError(
                        f"the state of {members.name(row)} would be made inside a CUDA graph, and "
                        "so made anew at every replay: take one step before the capture"
                    )

    def gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that are updated, and this rank's part of each one's gradient."""
        params = [param for members, _ in self.checked for param in self.updated(members)]
        return params, [
            grad for _, updates in self.checked for grad in updates.batch.tensors["grad"]
        ]

    def updated(self, members: Members) -> list[Tensor]:
        """The parameters, or the gathered copies that are updated in their stead."""
        if not self._gathered:
            return members.params
        return [self._gathered.get(param, param) for param in members.params]

    def store_new_states(self, states: MutableMapping[Tensor, State]) -> None:
        """Call it before the kernels."""
        for param, state in self.new_states.items():
            stored = states.setdefault(param, {})
            stored.clear()
            stored.update(state)

    def finish(self) -> None:
        """Call it after the kernels."""
        for param, gathered in () if self._at_rest else self._gathered.items():
            local_part(param).copy_(local_part(placed_like(param, gathered)))
        if self._sharded:
            torch.autograd.graph.increment_version(self._sharded)


def _require_listed_once(members: Members) -> None:
    identities = list(map(id, members.params))
    if len(set(identities)) < len(identities):
        ((repeated, _),) = Counter(identities).most_common(1)
        raise ValueError(
            f"{members.name(identities.index(repeated))} is listed twice in the optimizer, and "
            "would be updated twice a step: expected each parameter once"
        )


def _with_one_layout(
    members: Members, storages: Mapping[int, Storage]
) -> Iterator[tuple[Storage, Members]]:
    """Sets of members that are stored alike, whichever groups they are in."""
    numbers: dict[Storage, int] = {}  # which are quicker to compare
    number_of = {group: numbers.setdefault(s, len(numbers)) for group, s in storages.items()}
    params = members.params
    groups = members.groups
    keys: list[list[Any]] = [list(map(number_of.get, groups)), list(map(type, params))]
    keys.append(attribute_of_each(params, "dtype"))
    if any(storage.state_dtype == "8bit" for storage in numbers):
        state_dtypes = (storages[group].state_dtype for group in groups)
        keys.append(list(map(are_in_bytes, params, state_dtypes)))
    for rows in rows_alike(*keys):
        yield storages[groups[rows[0]]], members.take(rows)


def _require_dense(members: Members, grads: list[Tensor]) -> None:
    for row in rows_without(attribute_of_each(grads, "layout"), torch.strided):
        raise RuntimeError(
            f"the gradient of {members.name(row)} is sparse: expected a dense one "
            "(see torch.optim.SparseAdam)"
        )


def _gradient_column(params: list[Tensor], grads: list[Tensor]) -> Column:
    types = set(map(type, grads))
    if types <= PLAIN_TYPES and not is_dtensor(params[0]) and not params[0].is_complex():
        return Column.of(grads, types)
    return Column.of(list(map(_placed_gradient, params, grads)))


def _placed_gradient(param: Tensor, grad: Tensor) -> Tensor:
    return real_view(local_part(placed_like(param, grad)).resolve_conj())


def checked_gradients(members: Members) -> list[Tensor]:
    """This rank's parts, in real memory, for parameters that another rank may update."""
    grads = members.grads or []
    _require_dense(members, grads)
    return [
        grad
        if is_wrapper(grad)
        else readable(f"the gradient of {members.name(row)}", grad, strided=True)
        for row, grad in enumerate(map(_placed_gradient, members.params, grads))
    ]


def _kernel_view(value: Any) -> Tensor:
    """A kernel takes this rank's shard of a DTensor, and the real view of a complex tensor."""
    return real_view(local_part(value)) if isinstance(value, Tensor) else _NO_TENSOR


def _kernel_column(values: list[Any], of_complex: bool) -> Column:
    types = set(map(type, values))
    if types <= PLAIN_TYPES and not of_complex:
        return Column.of(values, types)
    return Column.of(list(map(_kernel_view, values)))


def _state_columns(
    layout: Layout, states: list[State], params: list[Tensor], weights: Column
) -> tuple[dict[str, Column], Sequence[int]]:
    """A column for each role, and the rows whose state is not as the layout calls for."""
    columns = {}
    incomplete = set(
        rows_without(list(map(layout.other_modes_keys.isdisjoint, states)), expected=True)
    )
    for key, role, dtype in layout.tensors:
        values = [state.get(key) for state in states]
        columns[role] = column = _kernel_column(values, dtype.is_complex)
        incomplete.update(rows_without(column.dtypes, dtype.to_real()))
        incomplete.update(differing_rows(column.devices, weights.devices))
        if role == "step":
            incomplete.update(rows_without(attribute_of_each(column.tensors, "ndim"), 0))
        elif column.tensors is not values or weights.tensors is not params:  # DTensors, perhaps
            placements = list(map(placement_of, params))
            incomplete.update(differing_rows(list(map(placement_of, values)), placements))
    return columns, sorted(incomplete)
