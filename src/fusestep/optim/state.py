"""A parameter's state: what it holds, and how the kernels see it."""

import math
from typing import Any

import torch
from torch import Tensor

from .._dtensor import is_dtensor, local_part, shard_box
from .._kernels.contract import FLOAT_DTYPES, HALF_DTYPES, AdamSlot, working_dtype
from .._kernels.memory import require_memory
from .._kernels.pages import prefer_huge_pages
from .options import Group

State = dict[str, Any]
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def check_parameter(name: str, param: Tensor, group: Group) -> None:
    if param.dtype not in (*FLOAT_DTYPES, torch.complex64, torch.complex128):
        raise TypeError(
            f"{name} has dtype {param.dtype}: expected float32, float64, bfloat16, float16, "
            "complex64 or complex128"
        )
    if param.dtype is torch.float16 and group["weight_update"] == "stochastic":
        raise ValueError(
            f"{name} is float16, but weight_update='stochastic' is for bfloat16: use 'master'"
        )


def complete_state(
    name: str, param: Tensor, group: Group, found: State, *, copy: bool = False
) -> State:
    """`found` with the tensors that the group's options call for, in the right dtypes and place.

    `found` is left as it is. Without `copy`, tensors that are already right are shared with it.
    """
    check_parameter(name, param, group)
    state = dict(found)
    if any(key in found for key in ("step", *MOMENTS)):
        for key in ("step", *MOMENTS[:2]):
            if key not in found:
                raise ValueError(f"the state of {name} has {sorted(found)}, but lacks {key!r}")

    step = torch.as_tensor(local_part(found.get("step", 0.0)))
    if step.numel() != 1:
        raise ValueError(f"step of {name} has shape {list(step.shape)}: expected one element")
    device = local_part(param).device
    if "step" in found:
        step = step.to(device, torch.float32, copy=copy)
        state["step"] = step.reshape(()) if step.ndim else step
    else:
        state["step"] = torch.zeros((), dtype=torch.float32, device=device)

    dtype = group["state_dtype"] or working_dtype(param.dtype)
    dtypes = dict.fromkeys(MOMENTS[: 3 if group["amsgrad"] else 2], dtype)
    if param.is_complex():
        dtypes = dict.fromkeys(dtypes, param.dtype)
    if param.dtype in HALF_DTYPES and group["weight_update"] == "master":
        dtypes["master"] = torch.float32
    else:
        state.pop("master", None)
    for key, dtype in dtypes.items():
        if key in found:
            state[key] = _conformed(f"{key} of {name}", found[key], param, dtype, copy)
        elif key == "master":
            require_memory(name, local_part(param))
            state[key] = _new_like(param, dtype).copy_(param)
        else:
            state[key] = _new_like(param, dtype).zero_()
    return state


def _new_like(param: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty_like(param, dtype=dtype)
    if type(local_part(tensor)) is Tensor:
        prefer_huge_pages(local_part(tensor))  # the step then misses the TLB far less
    return tensor


def _conformed(name: str, value: Any, param: Any, dtype: torch.dtype, copy: bool) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}: expected a tensor")
    if value.shape != param.shape:
        raise ValueError(
            f"{name} has shape {list(value.shape)}: expected the parameter's, {list(param.shape)}"
        )
    require_memory(name, local_part(value))
    value = placed_like(param, value)
    local, model = local_part(value), local_part(param)
    if not copy and value.dtype is dtype and local.device == model.device:
        return value
    result = _new_like(param, dtype)
    local_part(result).copy_(local)
    return result


def placed_like(param: Any, tensor: Any) -> Tensor:
    """`tensor`, spread over the ranks as `param` is."""
    if not is_dtensor(param):
        return tensor.full_tensor() if is_dtensor(tensor) else tensor
    if not is_dtensor(tensor):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)
    if tensor.placements == param.placements and tensor.device_mesh == param.device_mesh:
        return tensor
    return tensor.redistribute(param.device_mesh, param.placements)


def kernel_view(tensor: Tensor) -> Tensor:
    local = local_part(tensor)
    return torch.view_as_real(local.resolve_conj()) if local.is_complex() else local


def slot_of(param: Tensor, state: State, group: Group, stream: int) -> AdamSlot:
    master = state.get("master")
    return AdamSlot(
        weight=kernel_view(param if master is None else master),
        exp_avg=kernel_view(state["exp_avg"]),
        exp_avg_sq=kernel_view(state["exp_avg_sq"]),
        max_exp_avg_sq=kernel_view(state["max_exp_avg_sq"]) if group["amsgrad"] else None,
        mirror=None if master is None else kernel_view(param),
        step=state["step"],
        stream=stream,
        first_element=_first_element(param) if is_dtensor(param) else 0,
    )


def slot_names(name: str, state: State) -> dict[str, str]:
    return {
        **{key: f"{key} of {name}" for key in ("step", *MOMENTS)},
        "weight": f"master of {name}" if "master" in state else name,
        "mirror": name,
        "grad": f"the gradient of {name}",
    }


def _first_element(param: Any) -> int:
    """Where this shard starts if the shards are laid end to end.

    For shards of the first axis, as FSDP makes them, that is the index in the whole tensor.
    """
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError(f"a parameter has placements {param.placements}: expected no Partial")
    shape, corner = shard_box(param)
    return sum(
        start * math.prod(shape[:axis]) * math.prod(param.shape[axis + 1 :])
        for axis, start in enumerate(corner)
    )
