"""The state of `state_dtype="8bit"`: which parameters get it, and its tensors.

Its keys are not torch's, so that nothing can take codes for numbers. Shapes follow from the whole
parameter's shape alone, so a checkpoint fits any number of ranks.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._dtensor import from_local_like, local_part, with_whole_runs
from .._kernels.contract import BLOCK, scales_shape
from .._kernels.reference.packing import decode, decode_linear, encode, encode_linear
from .state_tensors import State, conformed, real_view, zeros_like

SCALES = "moment_scales"
LEAST_ELEMENTS = 4096
ELEMENTS_A_SCALE = 20  # a row must average more, which keeps two moments under 2.1 bytes


class Moment(NamedTuple):
    key: str  # in the state, while it is not in bytes
    role: str  # one of the contract's `MOMENTS`, which settles its code
    linear: bool = False  # it has linear codes instead

    @property
    def codes_key(self) -> str:
        return f"{self.key}_linear_codes" if self.linear else f"{self.key}_codes"

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        return decode_linear(codes, scales) if self.linear else decode(codes, scales, self.role)

    def encode(self, values: Tensor, axes: int) -> tuple[Tensor, Tensor]:
        return encode_linear(values, axes) if self.linear else encode(values, axes, self.role)


def row_axes(param: Tensor) -> int | None:
    """How many leading axes number the rows. None if the parameter is too small or too narrow.

    Rows are cut into blocks, so a row takes in axes from the last, until it fills its blocks well.
    It never takes the first of several, which FSDP shards. For a shape of (64, 16, 3, 3), 3 and 9
    are too narrow, so there are 64 rows of 144, and the answer is 1.
    """
    return _row_axes(param.shape, param.is_complex())


@functools.lru_cache(maxsize=1024)
def _row_axes(shape: torch.Size, is_complex: bool) -> int | None:
    sizes = (*shape, 2) if is_complex else shape
    if math.prod(sizes) < LEAST_ELEMENTS:
        return None
    fewest = 1 if len(shape) > 1 else 0
    for axes in reversed(range(fewest, len(shape))):
        width = math.prod(sizes[axes:])
        if width > ELEMENTS_A_SCALE * -(-width // BLOCK):
            return axes
    return None


def _layout(name: str, param: Tensor) -> tuple[Tensor, int]:
    """A tensor that is shaped and placed as the codes are, and the number of its row axes."""
    if (axes := row_axes(param)) is None:
        raise ValueError(
            f"the state of {name} is 8-bit, which no parameter of shape {list(param.shape)} has"
        )
    return real_view(with_whole_blocks(param)), axes


def with_whole_blocks(param: Tensor) -> Tensor:
    return with_whole_runs(param, row_axes(param) or 0, BLOCK)


def _new_scales(model: Tensor, axes: int, moments: int) -> Tensor:
    local = local_part(model)
    scales = local.new_zeros(scales_shape(local.shape, axes, moments), dtype=torch.uint8)
    return from_local_like(model, scales, scales_shape(model.shape, axes, moments))


def new_scales(param: Tensor, moments: int) -> Tensor:
    """Zeros, for a parameter that has `row_axes`."""
    return _new_scales(*_layout("a parameter", param), moments)


def checked(name: str, param: Tensor, state: State, held: Sequence[Moment], copy: bool) -> State:
    """The codes of the moments that are `held`, and their scales, in their right places."""
    model, axes = _layout(name, param)
    models = {moment.codes_key: model for moment in held}
    models[SCALES] = _new_scales(model, axes, len(held))
    return {
        key: conformed(f"{key} of {name}", state[key], like, torch.uint8, copy)
        for key, like in models.items()
    }


def decoded(param: Tensor, packed: State, held: Sequence[Moment], moment: Moment) -> Tensor:
    """In float32, from what `checked` gave. It is exact."""
    codes = packed[moment.codes_key]
    scales = local_part(packed[SCALES])[..., held.index(moment)]
    values = moment.decode(local_part(codes), scales)
    values = torch.view_as_complex(values) if param.is_complex() else values
    return from_local_like(codes, values, param.shape)


def unpack(name: str, param: Tensor, state: State, held: Sequence[Moment]) -> None:
    """Replace codes and scales with float32 moments under torch's keys."""
    packed = checked(name, param, state, held, copy=False)
    for key in packed:
        del state[key]
    for moment in held:
        state[moment.key] = decoded(param, packed, held, moment)


def pack(name: str, param: Tensor, state: State, moments: Sequence[Moment]) -> None:
    """The reverse, rounding to nearest. Moments that are absent start at 0."""
    model, axes = _layout(name, param)
    state[SCALES] = _new_scales(model, axes, len(moments))
    for moment, scales in zip(moments, local_part(state[SCALES]).unbind(-1), strict=True):
        state[moment.codes_key] = codes = zeros_like(model, torch.uint8)
        if moment.key in state:
            dtype = torch.complex64 if param.is_complex() else torch.float32
            values = conformed(f"{moment.key} of {name}", state.pop(moment.key), param, dtype)
            new_codes, new_scales = moment.encode(real_view(local_part(values)), axes)
            local_part(codes).copy_(new_codes)
            scales.copy_(new_scales)
