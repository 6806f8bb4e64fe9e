"""The state of `state_dtype="8bit"`: which parameters get it, and its tensors.

Its keys are not torch's, so that nothing can take codes for numbers. Shapes follow from the whole
parameter's shape alone, so a checkpoint fits any number of ranks.
"""

import math
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from .._dtensor import from_local_like, local_part, with_whole_runs
from .._kernels.contract import BLOCK, MOMENTS
from .._kernels.reference.packing import decode, encode
from .._kernels.updates import scales_shape
from .slots import State
from .state_tensors import conformed, zeros_like

SCALES = "moment_scales"
LEAST_ELEMENTS = 4096
ELEMENTS_A_SCALE = 20  # a row must average more, which keeps two moments under 2.1 bytes


def codes_key(moment: str) -> str:
    return f"{moment}_codes"


def held_in(state: State) -> tuple[str, ...]:
    return tuple(moment for moment in MOMENTS if codes_key(moment) in state)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def row_axes(param: Tensor) -> int | None:
    """How many axes number the rows. None if the parameter is too small or too narrow.

    A row is the fewest last axes that are wide enough. It never includes the first of several,
    which is the one that FSDP shards.
    """
    shape = (*param.shape, 2) if param.is_complex() else param.shape
    if math.prod(shape) >= LEAST_ELEMENTS:
        for axes in range(param.ndim - 1, 0 if param.ndim > 1 else -1, -1):
            width = math.prod(shape[axes:])
            if width > ELEMENTS_A_SCALE * -(-width // BLOCK):
                return axes
    return None


def _layout(name: str, param: Tensor) -> tuple[Tensor, int]:
    """A tensor that is shaped and placed as the codes are, and the number of its row axes."""
    if (axes := row_axes(param)) is None:
        raise ValueError(
            f"the state of {name} is 8-bit, which no parameter of shape {list(param.shape)} has"
        )
    return _real(with_whole_blocks(param)), axes


def with_whole_blocks(param: Tensor) -> Tensor:
    return with_whole_runs(param, row_axes(param) or 0, BLOCK)


def _new_scales(model: Tensor, axes: int, moments: int) -> Tensor:
    local = local_part(model)
    scales = local.new_zeros(scales_shape(local.shape, axes, moments), dtype=torch.uint8)
    return from_local_like(model, scales, scales_shape(model.shape, axes, moments))


def checked(name: str, param: Tensor, state: State, copy: bool) -> State:
    """The codes and the scales, in their right places."""
    (model, axes), moments = _layout(name, param), held_in(state)
    models = {codes_key(moment): model for moment in moments}
    models[SCALES] = _new_scales(model, axes, len(moments))
    return {
        key: conformed(f"{key} of {name}", state[key], like, torch.uint8, copy)
        for key, like in models.items()
    }


def unpack(name: str, param: Tensor, state: State) -> None:
    """Replace codes and scales with float32 moments under torch's keys. It is exact."""
    moments, packed = held_in(state), checked(name, param, state, copy=False)
    for key in packed:
        del state[key]
    for moment, scales in zip(moments, local_part(packed[SCALES]).unbind(-1), strict=True):
        codes = packed[codes_key(moment)]
        values = decode(local_part(codes), scales, moment)
        values = torch.view_as_complex(values) if param.is_complex() else values
        state[moment] = from_local_like(codes, values, param.shape)


def pack(name: str, param: Tensor, state: State, moments: tuple[str, ...]) -> None:
    """The reverse, rounding to nearest. Moments that are absent start at 0."""
    model, axes = _layout(name, param)
    state[SCALES] = _new_scales(model, axes, len(moments))
    for moment, scales in zip(moments, local_part(state[SCALES]).unbind(-1), strict=True):
        state[codes_key(moment)] = codes = zeros_like(model, torch.uint8)
        if moment in state:
            dtype = torch.complex64 if param.is_complex() else torch.float32
            values = local_part(conformed(f"{moment} of {name}", state.pop(moment), param, dtype))
            new_codes, new_scales = encode(_real(values), axes, moment)
            local_part(codes).copy_(new_codes)
            scales.copy_(new_scales)


def warn_if_blank(saved: Iterable[State]) -> None:
    """torch.distributed.checkpoint leaves zeros where a partial load finds nothing."""
    codes = [
        local_part(state[codes_key("exp_avg_sq")])
        for state in saved
        if isinstance(state, dict) and SCALES in state and state["step"] > 1
    ]
    if any(part.numel() for part in codes) and not any(part.any() for part in codes):
        warnings.warn(
            "fusestep: every 8-bit moment in this checkpoint is 0. If it was saved in another mode "
            "and loaded with allow_partial_load, its moments are lost: build the optimizer in the "
            "checkpoint's mode, load it, and then call convert_state",
            stacklevel=2,
        )
