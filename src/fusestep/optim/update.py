"""One group's update, checked and ready to run. It is kept from step to step while it fits."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dtensor import is_dtensor
from .._kernels.adam_plan import AdamPlan
from .._kernels.contract import AdamSpec
from .options import Group
from .state import State, complete_state, kernel_view, placed_like, slot_names, slot_of

_GRAD = operator.attrgetter("grad")
_LAYOUT_OPTIONS = operator.itemgetter("amsgrad", "weight_update", "state_dtype")


def _same_objects(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _values(states: Sequence[State]) -> list[Any]:
    return list(itertools.chain.from_iterable(map(dict.values, states)))


def kernel_grad(name: str, param: Tensor) -> Tensor:
    assert param.grad is not None
    if param.grad.layout is not torch.strided:
        raise RuntimeError(
            f"the gradient of {name} is sparse: expected a dense one (see torch.optim.SparseAdam)"
        )
    return kernel_view(placed_like(param, param.grad))


class GroupUpdate:
    """Building one changes nothing: new state is stored only by `run`."""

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
        self.grads = list(map(kernel_grad, self._names, self.params))
        self._states = [
            complete_state(name, p, group, state.get(p, {}))
            for name, p in zip(self._names, self.params, strict=True)
        ]
        self._stored = False
        self._tensors = _values(self._states)
        # The kernels write to views or shards of these, which they do not see themselves.
        self._wrapped = [
            tensor
            for tensor in (*self.params, *self._tensors)
            if isinstance(tensor, Tensor) and (is_dtensor(tensor) or tensor.is_complex())
        ]
        self._wrapped_addresses = self._addresses_behind_wrappers()
        self._plan = AdamPlan(
            [
                slot_of(p, s, group, positions[id(p)])
                for p, s in zip(self.params, self._states, strict=True)
            ],
            self.grads,
            list(map(slot_names, self._names, self._states)),
        )

    def _addresses_behind_wrappers(self) -> list[int]:
        return [kernel_view(tensor).data_ptr() for tensor in self._wrapped]

    def renew(self, group: Group, state: Mapping[Tensor, State]) -> bool:
        """Take up this step's gradients, if nothing else has changed since the checks."""
        if not (
            self._stored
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
        self.grads = grads
        return (
            _same_objects(list(map(state.get, self.params)), self._states)
            and _same_objects(_values(self._states), self._tensors)
            and self._addresses_behind_wrappers() == self._wrapped_addresses
            and self._plan.still_fits(grads)
        )

    def run(
        self,
        state: dict[Tensor, State],
        spec: AdamSpec,
        grad_factor: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        if not self._stored:
            for index, (param, completed) in enumerate(zip(self.params, self._states, strict=True)):
                self._states[index] = stored = state.setdefault(param, {})
                stored.clear()
                stored.update(completed)
            self._stored = True
        self._plan.run(self.grads, spec, grad_factor, skip)
        torch.autograd.graph.increment_version(self._wrapped)

    def release_grads(self) -> None:
        """Or `zero_grad` could not free them."""
        self.grads = []
