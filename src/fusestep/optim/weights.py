"""Master, split and stochastic weights, for any algorithm, and how each becomes any other."""

import torch
from torch import Tensor

from .._dtensor import from_local_like, local_part
from .._kernels.contract import FLOAT_DTYPES, HALF_DTYPES
from .._kernels.reference.packing import join_weight
from .state_tensors import State, StateTensor, conformed, zeros_like

MASTER = "master"
LOW_BITS = "master_low_bits"
WEIGHT_UPDATES = ("master", "split", "stochastic")


def check_option(weight_update: str) -> None:
    if weight_update not in WEIGHT_UPDATES:
        raise ValueError(
            f"weight_update is {weight_update!r}: expected 'master', 'split' or 'stochastic'"
        )


def check_parameter(name: str, param: Tensor, weight_update: str) -> None:
    if param.dtype not in (*FLOAT_DTYPES, torch.complex64, torch.complex128):
        raise TypeError(
            f"{name} has dtype {param.dtype}: expected float32, float64, bfloat16, float16, "
            "complex64 or complex128"
        )
    if param.layout is not torch.strided or param.is_nested:
        raise TypeError(f"{name} is sparse or nested: expected a dense (strided) tensor")
    if param.dtype is torch.float16 and weight_update != "master":
        raise ValueError(
            f"{name} is float16, but weight_update={weight_update!r} is for bfloat16: use 'master'"
        )


def state_tensors(dtype: torch.dtype, weight_update: str) -> list[StateTensor]:
    """What is kept beside a parameter of this dtype."""
    if dtype not in HALF_DTYPES or weight_update == "stochastic":
        return []
    if weight_update == "split":
        return [StateTensor(LOW_BITS, "low_bits", torch.int16)]
    return [StateTensor(MASTER, "weight", torch.float32)]


def complete(name: str, param: Tensor, state: State, weight_update: str, copy: bool) -> None:
    """Leave `state` with just those tensors, made from whichever kind of master it has."""
    master = state.pop(MASTER, None)
    low_bits = state.pop(LOW_BITS, None)
    if not state_tensors(param.dtype, weight_update):
        return
    if master is not None:
        master = conformed(f"{MASTER} of {name}", master, param, torch.float32, copy)
    if low_bits is not None:
        low_bits = conformed(f"{LOW_BITS} of {name}", low_bits, param, torch.int16, copy)
    if weight_update == "split":
        if low_bits is None or master is not None:  # a master that was assigned counts
            low_bits = zeros_like(param, torch.int16)
            if master is not None:
                local_part(low_bits).copy_(_low_bits_of(local_part(master)))
        state[LOW_BITS] = low_bits
        return
    if master is None:
        master = conformed(name, param, param, torch.float32, copy=True)
        if low_bits is not None:
            local_part(master).copy_(_master_of(local_part(param), local_part(low_bits)))
    state[MASTER] = master


# The two kinds of master round a tie differently. So that the parameter stays as it is, a
# conversion moves such a master one unit of float32 towards it.


def _low_bits_of(master: Tensor) -> Tensor:
    rounded = master.bfloat16().float()
    return (master.view(torch.int32) - rounded.view(torch.int32)).clamp(max=0x7FFF)


def _master_of(param: Tensor, low_bits: Tensor) -> Tensor:
    master = join_weight(param, low_bits)
    return torch.where(master.to(param.dtype) == param, master, master.nextafter(param.float()))


def full_precision(name: str, param: Tensor, state: State) -> Tensor:
    """A copy of the weight that the next step would start from."""
    weight = local_part(param).detach()
    if param.dtype not in HALF_DTYPES:
        master = weight.clone()
    elif MASTER in state:
        master = local_part(conformed(f"{MASTER} of {name}", state[MASTER], param, torch.float32))
        master = torch.where(master.to(weight.dtype) == weight, master, weight)
    elif LOW_BITS in state:
        low_bits = conformed(f"{LOW_BITS} of {name}", state[LOW_BITS], param, torch.int16)
        master = join_weight(weight, local_part(low_bits))
    else:
        master = weight.float()
    return from_local_like(param, master, param.shape)
