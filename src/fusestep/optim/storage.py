"""The whole state of a parameter: its step count, its moments, and any master or average."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dtensor import local_part
from .._kernels.contract import WEIGHT_ROLES
from . import average, byte_moments, moments, weights
from .moments import Algorithm, StateDtype
from .state_tensors import State, StateTensor


class Layout(NamedTuple):
    """What a complete state holds, for one kind of parameter."""

    param_role: str  # one of the contract's `ROLES`
    tensors: tuple[StateTensor, ...]
    other_modes_keys: frozenset[str]  # a state that has any of these needs converting

    def at_rest(self) -> "Layout":
        """What a step takes of it, if the parameter has no gradient."""
        kept = [tensor for tensor in self.tensors if tensor.role in (*WEIGHT_ROLES, "average")]
        return self._replace(tensors=tuple(kept))


class Storage(NamedTuple):
    """How a group keeps its state."""

    algorithm: Algorithm
    weight_update: str
    state_dtype: StateDtype
    averages: bool  # it has an `ema_decay`

    @property
    def rounds_at_random(self) -> bool:
        return self.weight_update == "stochastic" or self.state_dtype in (torch.bfloat16, "8bit")

    def check_parameter(self, name: str, param: Tensor) -> None:
        weights.check_parameter(name, param, self.weight_update)

    def layout(self, param: Tensor) -> Layout:
        return _layout(self, param.dtype, moments.are_in_bytes(param, self.state_dtype))

    def updated_tensor(self, param: Tensor) -> Tensor:
        """`param`; or a gathered copy, if its shards would cut through a block of 8-bit moments."""
        if moments.are_in_bytes(param, self.state_dtype):
            return byte_moments.with_whole_blocks(param)
        return param

    def complete(self, name: str, param: Tensor, found: State, *, copy: bool = False) -> State:
        """`found`, with the tensors that its layout calls for, in the right dtypes and places.

        `found` is left as it is, and tensors that are right already are shared with it. With `copy`
        it is a checkpoint's: nothing is shared, and it must be of this algorithm.
        """
        self.check_parameter(name, param)
        moments.require_whole(name, found, self.algorithm, is_checkpoint=copy)
        param = self.updated_tensor(param)
        state = {**found, "step": _step_count(name, param, found.get("step"), copy)}
        moments.complete(name, param, state, self.algorithm, self.state_dtype, copy)
        state.pop(average.EMA, None)
        # No average starts at a load, since the model's weights may not have arrived yet.
        if self.averages and (average.EMA in found or not copy):
            state[average.EMA] = average.of(name, param, found, copy)
        weights.complete(name, param, state, self.weight_update, copy)
        return state

    def full_precision(self, name: str, param: Tensor, found: State, keys: Sequence[str]) -> State:
        """New tensors for these keys, or else for all. The master is the next step's start."""
        self.check_parameter(name, param)
        moments.require_whole(name, found, self.algorithm, is_checkpoint=False)
        readers = {weights.MASTER: partial(weights.full_precision, name, param, found)}
        for moment in self.algorithm.moments:
            readers[moment.key] = partial(
                moments.full_precision, name, param, found, self.algorithm, moment
            )
        readers["step"] = partial(_step_count, name, param, found.get("step"), copy=True)
        if self.averages:
            readers[average.EMA] = partial(average.of, name, param, found, copy=True)
        for key in keys:
            if key not in readers:
                raise ValueError(f"{name} has no {key!r}: expected one of {list(readers)}")
        return {key: readers[key]() for key in keys or readers}


@cache
def _layout(storage: Storage, dtype: torch.dtype, in_bytes: bool) -> Layout:
    algorithm, weight_update, state_dtype, averages = storage
    tensors = (
        StateTensor("step", "step", torch.float32),
        *moments.state_tensors(algorithm, dtype, state_dtype, in_bytes),
        *weights.state_tensors(dtype, weight_update),
        *([average.state_tensor(dtype)] if averages else []),
    )
    own_keys = {tensor.key for tensor in tensors}
    all_keys = {weights.MASTER, weights.LOW_BITS, byte_moments.SCALES, average.EMA}
    all_keys.update(moment.codes_key for moment in algorithm.known_moments())
    all_keys.update(moment.key for moment in algorithm.moments)
    param_role = "rounded" if weights.MASTER in own_keys else "weight"
    return Layout(param_role, tensors, frozenset(all_keys - own_keys))


def _step_count(name: str, param: Tensor, found: Any, copy: bool) -> Tensor:
    device = local_part(param).device
    if found is None:
        return torch.zeros((), dtype=torch.float32, device=device)
    step = torch.as_tensor(local_part(found))
    if step.numel() != 1:
        raise ValueError(f"step of {name} has shape {list(step.shape)}: expected one element")
    step = step.to(device, torch.float32, copy=copy)
    return step.reshape(()) if step.ndim else step
