"""One group's update, checked and ready to run. It is kept from step to step while it fits."""

import gc
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dtensor import is_dtensor
from .._kernels.adam_plan import AdamPlan
from .._kernels.contract import AdamSpec
from .._kernels.memory import resolved
from .._kernels.tensor_list import Located
from .._kernels.watch import PlanWatch
from .options import Group
from .state import State, complete_state, kernel_view, placed_like, slot_names, slot_of

_RELEASED = Located.of([])
_GRAD = operator.attrgetter("grad")
_LAYOUT_OPTIONS = operator.itemgetter("amsgrad", "weight_update", "state_dtype")


def _same_objects(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


class StateWatch:
    """Notices when anything is added to an optimizer's state, taken out of it or replaced."""

    def __init__(self, state: Mapping[Tensor, State]) -> None:
        self._contents = self._contents_of(state)

    def holds_for(self, state: Mapping[Tensor, State]) -> bool:
        return _same_objects(self._contents_of(state), self._contents)

    @staticmethod
    def _contents_of(state: Mapping[Tensor, State]) -> list[Any]:
        # The collector's walk of the dictionaries is quicker than iterating over them.
        return gc.get_referents(state, *state.values())


def kernel_grad(name: str, param: Tensor) -> Tensor:
    assert param.grad is not None
    if param.grad.layout is not torch.strided:
        raise RuntimeError(
            f"the gradient of {name} is sparse: expected a dense one (see torch.optim.SparseAdam)"
        )
    grad = kernel_view(placed_like(param, param.grad))
    return resolved(grad) if grad._is_zerotensor() else grad


class GroupUpdate:
    """Building one changes nothing: new state is kept aside until `store`."""

    def __init__(
        self, group: Group, state: Mapping[Tensor, State], positions: Mapping[int, int]
    ) -> None:
        """`positions` maps each parameter's id to its index in the whole optimizer."""
        self._options = _LAYOUT_OPTIONS(group)
        self._members = list(group["params"])
        self._absent = [p.grad is None for p in self._members]
        self.params = [p for p in self._members if p.grad is not None]
        given = dict(zip(map(id, self._members), group.get("param_names", ()), strict=False))
        self._names = [f"parameter {given.get(id(p), positions[id(p)])}" for p in self.params]
        grads = list(map(kernel_grad, self._names, self.params))
        self._states = [
            complete_state(name, p, group, state.get(p, {}))
            for name, p in zip(self._names, self.params, strict=True)
        ]
        self.stored = False
        # The kernels write to views or shards of these, which they do not see themselves.
        self._wrapped = [
            tensor
            for tensor in itertools.chain(self.params, *map(dict.values, self._states))
            if isinstance(tensor, Tensor) and (is_dtensor(tensor) or tensor.is_complex())
        ]
        self._wrapped_addresses = self._addresses_behind_wrappers()
        self._plan = AdamPlan(
            [
                slot_of(p, s, group, positions[id(p)])
                for p, s in zip(self.params, self._states, strict=True)
            ],
            grads,
            list(map(slot_names, self._names, self._states)),
        )
        self._watch = PlanWatch(self._plan.written, grads)
        self.grads = Located.of(grads)

    def _addresses_behind_wrappers(self) -> list[int]:
        return [kernel_view(tensor).data_ptr() for tensor in self._wrapped]

    def renew(self, group: Group) -> bool:
        """Take up this step's gradients, if the checks still hold. A `StateWatch` must, too."""
        if not (
            self.stored
            and self._options == _LAYOUT_OPTIONS(group)
            and _same_objects(group["params"], self._members)
        ):
            return False
        grads = list(map(_GRAD, self._members))
        if list(map(operator.is_, grads, itertools.repeat(None))) != self._absent:
            return False
        if self._wrapped:
            grads = list(map(kernel_grad, self._names, self.params))
        elif len(grads) != len(self.params):
            grads = [grad for grad in grads if grad is not None]
        if self._addresses_behind_wrappers() != self._wrapped_addresses:
            return False
        self.grads = self._watch.admit(grads) or _RELEASED
        return self.grads is not _RELEASED

    def store(self, state: dict[Tensor, State]) -> None:
        if not self.stored:
            for param, completed in zip(self.params, self._states, strict=True):
                stored = state.setdefault(param, {})
                stored.clear()
                stored.update(completed)
            self.stored = True

    def run(self, spec: AdamSpec, grad_factor: Tensor | None, skip: Tensor | None) -> None:
        self._plan.run(self.grads, spec, grad_factor, skip)
        torch.autograd.graph.increment_version(self._wrapped)

    def release_grads(self) -> None:
        """Or `zero_grad` could not free them."""
        self.grads = _RELEASED
