"""float32, bfloat16 and 8-bit moments, for any algorithm, and how each becomes any other."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.contract import working_dtype
from . import byte_moments
from .byte_moments import SCALES, Moment
from .state_tensors import State, StateTensor, conformed, zeros_like

StateDtype = torch.dtype | str | None
STATE_DTYPES = (None, torch.float32, torch.bfloat16, "8bit")


class Algorithm(NamedTuple):
    """The moments of a group's algorithm. Their order is that of the contract's `MOMENTS`."""

    name: str
    moments: tuple[Moment, ...]
    # Those that an option adds. A state may lack them, or hold them while the option is off.
    optional: tuple[Moment, ...] = ()
    needs_step: bool = True  # if not, the count only keys the noise, and a state may lack it
    former: tuple[Moment, ...] = ()  # as earlier releases coded them. They are read and converted

    def known_moments(self) -> tuple[Moment, ...]:
        return tuple(dict.fromkeys(self.moments + self.optional + self.former))

    def moments_in_bytes(self, state: State) -> tuple[Moment, ...]:
        return tuple(moment for moment in self.known_moments() if moment.codes_key in state)

    def as_held(self, moment: Moment, state: State) -> Moment:
        """With the code that this state has it in."""
        return next((m for m in self.moments_in_bytes(state) if m.key == moment.key), moment)


def check_option(state_dtype: StateDtype) -> None:
    if state_dtype not in STATE_DTYPES:
        raise ValueError(
            f"state_dtype is {state_dtype!r}: expected None, torch.float32, torch.bfloat16 or "
            "'8bit' (float16 is too narrow for squared gradients)"
        )


def are_in_bytes(param: Tensor, state_dtype: StateDtype) -> bool:
    return state_dtype == "8bit" and byte_moments.row_axes(param) is not None


def state_tensors(
    algorithm: Algorithm, param_dtype: torch.dtype, state_dtype: StateDtype, in_bytes: bool
) -> list[StateTensor]:
    if in_bytes:
        codes = [StateTensor(m.codes_key, m.role, torch.uint8) for m in algorithm.moments]
        return [*codes, StateTensor(SCALES, "scales", torch.uint8)]
    dtype = state_dtype if isinstance(state_dtype, torch.dtype) else working_dtype(param_dtype)
    if param_dtype.is_complex:
        dtype = param_dtype
    return [StateTensor(moment.key, moment.role, dtype) for moment in algorithm.moments]


def require_whole(name: str, state: State, algorithm: Algorithm, is_checkpoint: bool) -> None:
    """A state has its step count and all its moments. Only a live one may have none of them."""
    required = [moment for moment in algorithm.moments if moment not in algorithm.optional]
    required = [algorithm.as_held(moment, state) for moment in required]
    keys = [moment.codes_key if SCALES in state else moment.key for moment in required]
    if is_checkpoint and keys and keys[0] not in state:
        raise ValueError(
            f"the state of {name} has {sorted(state)}: expected {algorithm.name}'s {keys[0]!r}"
        )
    if any(key in state for key in ("step", SCALES, *keys)):
        for key in ("step", *keys) if algorithm.needs_step else keys:
            if key not in state:
                raise ValueError(f"the state of {name} has {sorted(state)}, but lacks {key!r}")


def complete(
    name: str,
    param: Tensor,
    state: State,
    algorithm: Algorithm,
    state_dtype: StateDtype,
    copy: bool,
) -> None:
    """Give `state` its `state_tensors`, made from whichever moments it has, or else from zeros."""
    in_bytes = are_in_bytes(param, state_dtype)
    if SCALES in state:
        held = algorithm.moments_in_bytes(state)
        # Someone may have assigned a moment under torch's key, as a restart does. That one counts.
        assigned = {moment.key: state[moment.key] for moment in held if moment.key in state}
        if in_bytes and held == algorithm.moments and not assigned:
            state.update(byte_moments.checked(name, param, state, held, copy))
            return
        byte_moments.unpack(name, param, state, held)
        state.update(assigned)
    if in_bytes:
        byte_moments.pack(name, param, state, algorithm.moments)
        return
    for key, _, dtype in state_tensors(algorithm, param.dtype, state_dtype, in_bytes=False):
        if key in state:
            state[key] = conformed(f"{key} of {name}", state[key], param, dtype, copy)
        else:
            state[key] = zeros_like(param, dtype)


def full_precision(
    name: str, param: Tensor, state: State, algorithm: Algorithm, moment: Moment
) -> Tensor:
    """A copy of one moment, whatever the mode."""
    dtype = torch.promote_types(param.dtype, torch.float32)
    label = f"{moment.key} of {name}"
    if moment.key in state:
        return conformed(label, state[moment.key], param, dtype, copy=True)
    moment = algorithm.as_held(moment, state)
    if moment.codes_key not in state:
        return zeros_like(param, dtype)
    held = algorithm.moments_in_bytes(state)
    packed = byte_moments.checked(name, param, state, held, copy=False)
    return conformed(label, byte_moments.decoded(param, packed, held, moment), param, dtype)
