"""What any fused optimizer does around its kernel: groups, clipping, loss scaling, checkpoints."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._dtensor import any_dtensor, is_dtensor, local_part, placed_like
from .._kernels.updates import Updates
from .._torch import GradScalerProtocol, enclosing_zero_optimizer, not_compiled
from .checkpoint import FORMAT_VERSION, VERSION_KEY, read_checkpoint
from .clipping import StepDecision, decide, global_sum_of_squares
from .in_backward import StepInBackward
from .options import Group, shared_max_grad_norm
from .slots import Format, Slot, State, checked_update, kernel_grad, known_updates


class _Work(NamedTuple):
    """One step's, checked. Nothing has been written yet."""

    params: list[Tensor]  # those with a gradient
    updates: list[Updates]  # for each group
    new_states: dict[Tensor, State]
    stand_ins: dict[Tensor, Tensor]  # see `Format.stand_in`


class FusedOptimizer(GradScalerProtocol, torch.optim.Optimizer):
    """`defaults` has "max_grad_norm" and "fused". A subclass supplies the next three methods."""

    def _check_group(self, group: Group, *, new: bool = False) -> None:
        """Raise unless its options are good. Those of a `new` group have met no scheduler."""
        raise NotImplementedError

    def _format(self, group: Group) -> Format:
        raise NotImplementedError

    def _update(self, group: Group, updates: Updates, decision: StepDecision) -> None:
        raise NotImplementedError

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        self._check_group(defaults, new=True)
        super().__init__(params, {**defaults, VERSION_KEY: FORMAT_VERSION})
        shared_max_grad_norm(self.param_groups)
        zero = enclosing_zero_optimizer()
        self._zero = None if zero is None else weakref.ref(zero)
        # Not by default: it hides skips from Accelerate, and stops Lightning from clipping.
        float16 = any(p.dtype is torch.float16 for p in self._all_params())
        self._unscales = bool(defaults["fused"]) or float16
        self._slots: dict[int, Slot | None] = {}  # by the parameter's position
        self._last = StepDecision()
        self._in_backward = False

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_unscales": self._unscales, "_last": self._last}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_zero", None)
        self.__dict__.setdefault("_in_backward", False)
        self._slots = {}
        for group in (self.defaults, *self.param_groups):
            group[VERSION_KEY] = FORMAT_VERSION

    @property
    def grad_norm(self) -> Tensor | None:
        return self._last.grad_norm

    @property
    def step_skipped(self) -> Tensor:
        return torch.tensor(False) if self._last.skip is None else self._last.skip

    def _scaler_may_skip(self) -> None:
        clips = shared_max_grad_norm(self.param_groups) is not None
        norm = torch.tensor(math.inf) if clips else None
        self._last = StepDecision(None, torch.tensor(True), norm)  # a step would replace it

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            group = self.param_groups[-1]
            self._check_group(group, new=True)
            shared_max_grad_norm([group])
            for index, param in enumerate(group["params"]):
                if param.requires_grad:
                    name = f"parameter {index} of group {len(self.param_groups) - 1}"
                    self._format(group).check_parameter(name, param)
        except Exception:
            self.param_groups.pop()
            raise

    @not_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Returns what `closure` returns, if given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            work = self._checked_work()
            self._last = decision = self._decide(work)
            if decision.skip is None or not decision.skip.is_cpu or not decision.skip.item():
                self._write(self.param_groups, work, decision)
        return loss

    @not_compiled
    def step_in_backward(self, *, gradients_are_final: bool = False) -> AbstractContextManager[Any]:
        """A block whose `backward()` also does `step()` and `zero_grad()`, a parameter at a time.

        Each is updated as soon as its gradient is complete, and that gradient is then freed. The
        result is bit for bit that of `backward(); step()`. A block takes one backward.

        It raises before anything moves if a step may need more than its own gradient: with
        `max_grad_norm`, a `GradScaler`, DDP, ZeRO or FSDP1. After an exception in backward itself,
        each parameter has taken the whole step or none.

        Args:
            gradients_are_final: Your word that no scaler scales the loss, and that nothing averages
                the gradients after backward. Neither leaves a mark, so without it the block also
                refuses a loss that is multiplied by a 0-D float32 tensor and, if there is a process
                group, any parameter that is not a DTensor over all the ranks.

        Example:
            >>> import fusestep
            >>> weight = torch.ones(2, requires_grad=True)
            >>> optimizer = fusestep.Adam([weight], lr=0.5)
            >>> with optimizer.step_in_backward():
            ...     weight.sum().backward()
            >>> weight.tolist(), weight.grad
            ([0.5, 0.5], None)
        """
        return StepInBackward(self, gradients_are_final)

    def _members(self) -> Iterator[tuple[Group, int, Tensor]]:
        """Each parameter, after its group and its position."""
        pairs = ((group, param) for group in self.param_groups for param in group["params"])
        return ((group, position, param) for position, (group, param) in enumerate(pairs))

    @not_compiled
    def _step_one(self, group: Group, position: int, param: Tensor) -> None:
        with torch.no_grad():
            work = _Work([], [], {}, {})
            work.updates.append(self._checked_updates(group, [position], [param], work))
            self._require_separate(work.params, work.updates[0])
            self._write([group], work, StepDecision())

    def _checked_work(self) -> _Work:
        work, first = _Work([], [], {}, {}), 0
        for group in self.param_groups:
            self._check_group(group)
            positions = range(first, first + len(group["params"]))
            work.updates.append(self._checked_updates(group, positions, group["params"], work))
            first = positions.stop
        self._require_separate(work.params, Updates.join(work.updates))
        return work

    def _checked_updates(
        self, group: Group, positions: Sequence[int], members: list[Tensor], work: _Work
    ) -> Updates:
        format = self._format(group)
        grads: list[Any] = [param.grad for param in members]
        present = [grad is not None for grad in grads]
        positions = list(compress(positions, present))
        params, grads = list(compress(members, present)), list(compress(grads, present))
        slots, states = list(map(self._slots.get, positions)), list(map(self.state.get, params))
        work.params.extend(params)
        if known := known_updates(format, slots, params, grads, states):
            return known

        parts, names = [], self._names()
        for position, slot, param, grad, state in zip(
            positions, slots, params, grads, states, strict=True
        ):
            update = known_updates(format, [slot], [param], [grad], [state])
            if update is None:
                stream, name = names[id(param)]
                updated = format.stand_in(param)
                work.new_states[param] = state = format.complete(name, updated, state or {})
                update, slot = checked_update(name, format, updated, grad, state, stream)
                self._slots[position] = slot if updated is param else None
                if updated is not param:
                    work.stand_ins[param] = updated
            parts.append(update)
        return Updates.join(parts)

    def _names(self) -> dict[int, tuple[int, str]]:
        """By `id`: each parameter's place in the whole optimizer, and what errors call it."""
        given = {
            id(param): name
            for group in self.param_groups
            for param, name in zip(group["params"], group.get("param_names", ()), strict=False)
        }
        numbered = enumerate(map(id, self._all_params()))
        return {key: (place, f"parameter {given.get(key, place)}") for place, key in numbered}

    def _require_separate(self, params: list[Tensor], updates: Updates) -> None:
        repeated = len(set(map(id, params))) < len(params)
        if repeated or updates.may_share_memory():
            known = self._names()
            names = [known[id(param)][1] for param in params]
            if repeated:
                raise ValueError(
                    f"{Counter(names).most_common(1)[0][0]} is listed twice in the optimizer, and "
                    "would be updated twice a step: expected each parameter once"
                )
            updates.require_separate(names)

    def _all_params(self) -> list[Tensor]:
        """Under ZeRO, that includes the parameters that other ranks update."""
        owner = self._zero and self._zero()
        return [p for group in (owner or self).param_groups for p in group["params"]]

    def _decide(self, work: _Work) -> StepDecision:
        max_grad_norm = shared_max_grad_norm(self.param_groups)
        squares, norm_dtype = None, torch.float32
        if max_grad_norm is not None:
            params = [work.stand_ins.get(p, p) for p in work.params]
            grads = [grad for updates in work.updates for grad in updates.grads]
            if self._zero is not None:  # ZeRO runs under DDP, so this rank holds every gradient
                params = [p for p in self._all_params() if p.grad is not None]
                grads = [kernel_grad("a parameter", p, p.grad) for p in params]
            squares = global_sum_of_squares(params, grads) if params else torch.zeros(())
            if any(grad.dtype is torch.float64 for grad in grads):
                norm_dtype = torch.float64
        loss_scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        # GradScaler gives 0 if there are no gradients.
        overflow = local_part(overflow) if isinstance(overflow, Tensor) else None
        return decide(squares, norm_dtype, max_grad_norm, loss_scale, overflow)

    def _write(self, groups: list[Group], work: _Work, decision: StepDecision) -> None:
        for param, state in work.new_states.items():
            stored = self.state.setdefault(param, {})
            stored.clear()
            stored.update(state)
        for group, updates in zip(groups, work.updates, strict=True):
            self._update(group, updates, decision)
        for param, updated in work.stand_ins.items():
            local_part(param).copy_(local_part(placed_like(param, updated)))
        if any_dtensor(*work.params):  # the kernels saw only their shards
            tensors = [t for param in work.params for t in (param, *self.state[param].values())]
            torch.autograd.graph.increment_version(list(filter(is_dtensor, tensors)))

    @not_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this optimizer, or of its counterpart in torch.

        The state keeps its precision. Options that the checkpoint lacks keep their present values.
        If it is refused, the optimizer is left as it was.
        """
        state: dict[Any, State] = {}

        # torch would cast the state to the parameters' dtypes, so it is given only the groups.
        def take_state(_: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
            with torch.no_grad():
                found, groups = read_checkpoint(
                    checkpoint, self.param_groups, self._check_group, self._format
                )
            state.update(found)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), True),
        ):
            super().load_state_dict(state_dict)
