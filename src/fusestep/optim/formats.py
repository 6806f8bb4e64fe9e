"""How Adam's weights and moments are stored, and how each way is turned into any other."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dtensor import from_local_like, local_part
from .._kernels.contract import FLOAT_DTYPES, HALF_DTYPES, MOMENTS, working_dtype
from .._kernels.reference.packing import join_weight
from . import byte_moments
from .byte_moments import SCALES, codes_key
from .slots import State
from .state_tensors import conformed, zeros_like

MASTER, LOW_BITS = "master", "master_low_bits"
WEIGHT_UPDATES = ("master", "split", "stochastic")
STATE_DTYPES = (None, torch.float32, torch.bfloat16, "8bit")


class AdamFormat(NamedTuple):
    """A `slots.Format`. Its fields are the group's options of the same names."""

    amsgrad: bool
    weight_update: str
    state_dtype: torch.dtype | str | None

    def check_parameter(self, name: str, param: Tensor) -> None:
        if param.dtype not in (*FLOAT_DTYPES, torch.complex64, torch.complex128):
            raise TypeError(
                f"{name} has dtype {param.dtype}: expected float32, float64, bfloat16, float16, "
                "complex64 or complex128"
            )
        if param.dtype is torch.float16 and self.weight_update != "master":
            raise ValueError(
                f"{name} is float16, but weight_update={self.weight_update!r} is for bfloat16: "
                "use 'master'"
            )

    def stand_in(self, param: Tensor) -> Tensor:
        return byte_moments.with_whole_blocks(param) if self._in_bytes(param) else param

    def roles(self, state: State) -> tuple[str, dict[str, str]]:
        roles = {codes_key(name) if SCALES in state else name: name for name in self._moments()}
        optional = {MASTER: "weight", LOW_BITS: "low_bits", SCALES: "scales", "step": "step"}
        roles |= {key: role for key, role in optional.items() if key in state}
        return "rounded" if MASTER in state else "weight", roles

    def _moments(self) -> tuple[str, ...]:
        return MOMENTS if self.amsgrad else MOMENTS[:2]

    def _in_bytes(self, param: Tensor) -> bool:
        return self.state_dtype == "8bit" and byte_moments.row_axes(param) is not None

    def complete(self, name: str, param: Tensor, found: State, *, copy: bool = False) -> State:
        self.check_parameter(name, param)
        _require_adams(name, found, copy)
        param = self.stand_in(param)
        state = {**found, "step": _step_count(name, param, found.get("step"), copy)}
        self._complete_moments(name, param, state, copy)
        self._complete_master(name, param, state, copy)
        return state

    def _complete_moments(self, name: str, param: Tensor, state: State, copy: bool) -> None:
        in_bytes, moments = self._in_bytes(param), self._moments()
        if SCALES in state:
            if in_bytes and byte_moments.held_in(state) == moments:
                state.update(byte_moments.checked(name, param, state, copy))
                return
            byte_moments.unpack(name, param, state)
        if in_bytes:
            byte_moments.pack(name, param, state, moments)
            return
        dtype = working_dtype(param.dtype)
        if param.is_complex():
            dtype = param.dtype
        elif isinstance(self.state_dtype, torch.dtype):
            dtype = self.state_dtype
        for key in moments:
            if key in state:
                state[key] = conformed(f"{key} of {name}", state[key], param, dtype, copy)
            else:
                state[key] = zeros_like(param, dtype)

    def _complete_master(self, name: str, param: Tensor, state: State, copy: bool) -> None:
        master, low = state.pop(MASTER, None), state.pop(LOW_BITS, None)
        if param.dtype not in HALF_DTYPES or self.weight_update == "stochastic":
            return
        if master is not None:
            master = conformed(f"{MASTER} of {name}", master, param, torch.float32, copy)
        if low is not None:
            low = conformed(f"{LOW_BITS} of {name}", low, param, torch.int16, copy)
        if self.weight_update == "split":
            if low is None:
                low = zeros_like(param, torch.int16)
                if master is not None:
                    local_part(low).copy_(_low_bits_of(local_part(master)))
            state[LOW_BITS] = low
            return
        if master is None:
            master = conformed(name, param, param, torch.float32, copy=True)
            if low is not None:
                local_part(master).copy_(_master_of(local_part(param), local_part(low)))
        state[MASTER] = master


# The two kinds of master round a tie differently. So that the parameter stays as it is, a
# conversion moves such a master one unit of float32 towards it.


def _low_bits_of(master: Tensor) -> Tensor:
    return (master.view(torch.int32) - master.bfloat16().float().view(torch.int32)).clamp(
        max=0x7FFF
    )


def _master_of(param: Tensor, low: Tensor) -> Tensor:
    master = join_weight(param, low)
    return torch.where(master.to(param.dtype) == param, master, master.nextafter(param.float()))


def full_precision_state(name: str, param: Tensor, found: State, amsgrad: bool) -> State:
    """New tensors under torch's keys, and the master that the next step would start from."""
    plain = AdamFormat(amsgrad, "master", None)
    state = plain.complete(name, param, found, copy=bool(found))
    weight = local_part(param).detach()
    if LOW_BITS in found:
        low = conformed(f"{LOW_BITS} of {name}", found[LOW_BITS], param, torch.int16)
        master = join_weight(weight, local_part(low))
    elif MASTER in state:
        master = local_part(state[MASTER])
        master = torch.where(master.to(weight.dtype) == weight, master, weight)
    else:
        master = weight.clone()
    moments = {key: state[key] for key in plain._moments()}
    return {MASTER: from_local_like(param, master, param.shape), **moments, "step": state["step"]}


def _require_adams(name: str, found: State, is_checkpoint: bool) -> None:
    moments = [codes_key(key) if SCALES in found else key for key in MOMENTS]
    if is_checkpoint and moments[0] not in found:
        raise ValueError(f"the state of {name} has {sorted(found)}: expected Adam's {moments[0]!r}")
    if any(key in found for key in ("step", SCALES, *moments)):
        for key in ("step", *moments[:2]):
            if key not in found:
                raise ValueError(f"the state of {name} has {sorted(found)}, but lacks {key!r}")


def _step_count(name: str, param: Tensor, found: Any, copy: bool) -> Tensor:
    device = local_part(param).device
    if found is None:
        return torch.zeros((), dtype=torch.float32, device=device)
    step = torch.as_tensor(local_part(found))
    if step.numel() != 1:
        raise ValueError(f"step of {name} has shape {list(step.shape)}: expected one element")
    step = step.to(device, torch.float32, copy=copy)
    return step.reshape(()) if step.ndim else step
