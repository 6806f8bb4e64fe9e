"""How Adam's weights and moments are stored."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dtensor import local_part, placed_like
from .._kernels.contract import FLOAT_DTYPES, HALF_DTYPES, working_dtype
from .._kernels.tensors.memory import is_wrapper, require_memory
from .._kernels.tensors.pages import with_huge_pages
from .slots import State

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class AdamFormat(NamedTuple):
    """A `slots.Format`. Its fields are the group's options of the same names."""

    amsgrad: bool
    weight_update: str
    state_dtype: torch.dtype | None

    def check_parameter(self, name: str, param: Tensor) -> None:
        if param.dtype not in (*FLOAT_DTYPES, torch.complex64, torch.complex128):
            raise TypeError(
                f"{name} has dtype {param.dtype}: expected float32, float64, bfloat16, float16, "
                "complex64 or complex128"
            )
        if param.dtype is torch.float16 and self.weight_update == "stochastic":
            raise ValueError(
                f"{name} is float16, but weight_update='stochastic' is for bfloat16: use 'master'"
            )

    def roles(self, state: State) -> tuple[str, dict[str, str]]:
        roles = {key: key for key in ("step", *self._moments())}
        return (
            ("rounded", {**roles, "master": "weight"}) if "master" in state else ("weight", roles)
        )

    def _moments(self) -> tuple[str, ...]:
        return MOMENTS if self.amsgrad else MOMENTS[:2]

    def complete(self, name: str, param: Tensor, found: State, *, copy: bool = False) -> State:
        self.check_parameter(name, param)
        if copy and "exp_avg" not in found:
            raise ValueError(f"the state of {name} has {sorted(found)}: expected Adam's 'exp_avg'")
        if any(key in found for key in ("step", *MOMENTS)):
            for key in ("step", *MOMENTS[:2]):
                if key not in found:
                    raise ValueError(f"the state of {name} has {sorted(found)}, but lacks {key!r}")

        state = {**found, "step": _step_count(name, param, found.get("step"), copy)}
        dtype = param.dtype if param.is_complex() else self.state_dtype
        dtypes = dict.fromkeys(self._moments(), dtype or working_dtype(param.dtype))
        if param.dtype in HALF_DTYPES and self.weight_update == "master":
            dtypes["master"] = torch.float32
        else:
            state.pop("master", None)
        for key, dtype in dtypes.items():
            if key in found:
                state[key] = _conformed(f"{key} of {name}", found[key], param, dtype, copy)
            elif key == "master":
                state[key] = _conformed(name, param, param, dtype, copy=True)
            else:
                state[key] = _new_like(param, dtype).zero_()
        return state


def _step_count(name: str, param: Tensor, found: Any, copy: bool) -> Tensor:
    device = local_part(param).device
    if found is None:
        return torch.zeros((), dtype=torch.float32, device=device)
    step = torch.as_tensor(local_part(found))
    if step.numel() != 1:
        raise ValueError(f"step of {name} has shape {list(step.shape)}: expected one element")
    step = step.to(device, torch.float32, copy=copy)
    return step.reshape(()) if step.ndim else step


def _new_like(param: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty_like(param, dtype=dtype)
    with_huge_pages(local_part(tensor))  # the step then misses the TLB far less
    return tensor


def _conformed(name: str, value: Any, param: Any, dtype: torch.dtype, copy: bool) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}: expected a tensor")
    if value.shape != param.shape:
        raise ValueError(
            f"{name} has shape {list(value.shape)}: expected the parameter's, {list(param.shape)}"
        )
    if not is_wrapper(local_part(value)):
        require_memory(name, local_part(value))
    value = placed_like(param, value)
    local, model = local_part(value), local_part(param)
    if not copy and value.dtype is dtype and local.device == model.device:
        return value
    result = _new_like(param, dtype)
    local_part(result).copy_(local)
    return result
