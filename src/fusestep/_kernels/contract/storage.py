"""How any update's weights and moments are stored, and how they reach a back end.

Moments may be in bytes. A code is a small float with 3 bits of mantissa. Its exponent plus its
block's scale is a float32 exponent, and the scale is the least that holds the block's largest code.

    first moment   a sign and 4 bits of exponent, of which 0 is for subnormals, as in IEEE formats
    the others     5 bits of exponent, and no subnormals: what is too small becomes the block's
                   least value and not 0, after which that element's step would have no bound

Codes are rounded at random, since a second moment moves by far less than a code at each step.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

BLOCK = 32
FIRST_TOP, SECOND_TOP = 15, 31  # the highest exponents
LEAST_FIRST_SCALE = 4  # the least code is then a normal float32: subnormal ones are slow
QUIET_NAN = 0x7FC00000
MOMENTS = ("first_moment", "second_moment", "peak_moment")


class UpdateTensors(NamedTuple):
    """The tensors of one parameter's update. The name of a field is that tensor's role.

    All but the last two have one shape, are dense, and order their elements alike. An algorithm
    has only the moments that it needs.

    With `low_bits`, the bfloat16 weight stands for the float32 whose bits are (its own << 16) +
    low_bits, or for itself if that is a NaN. So it is that float32 rounded, with ties away from 0.

    With `scales`, the moments are codes, and all the tensors are contiguous. The weight is rows of
    `width` elements, and each row is blocks, of which the last may be short.
    """

    weight: Tensor
    grad: Tensor
    first_moment: Tensor | None = None  # of either sign
    second_moment: Tensor | None = None  # never negative
    peak_moment: Tensor | None = None  # never negative
    rounded: Tensor | None = None  # the weight, rounded to 16 bits
    low_bits: Tensor | None = None  # int16
    scales: Tensor | None = None  # uint8: see `scales_shape`
    step: Tensor | None = None  # 0-D float32: the steps taken so far


@functools.lru_cache(maxsize=1024)
def scales_shape(shape: torch.Size, row_axes: int, moments: int) -> torch.Size:
    """The axes that number the rows, then a row's blocks, then the moments that are present."""
    blocks = -(-math.prod(shape[row_axes:]) // BLOCK)
    return torch.Size((*shape[:row_axes], blocks, moments))


class UpdateDtypes(NamedTuple):
    weight: torch.dtype
    grad: torch.dtype
    first_moment: torch.dtype | None = None
    second_moment: torch.dtype | None = None
    peak_moment: torch.dtype | None = None
    rounded: torch.dtype | None = None
    low_bits: torch.dtype | None = None
    scales: torch.dtype | None = None


class UpdateEntry(NamedTuple):
    """`UpdateTensors` as a row of int64: their addresses, or 0 for those that are absent."""

    numel: int
    weight: int
    grad: int
    first_moment: int
    second_moment: int
    peak_moment: int
    rounded: int
    low_bits: int
    scales: int
    step: int
    width: int  # without scales, there is one row
    # With the seed, the step and the gradient, these key the rounding noise.
    stream: int
    first_element: int


class UpdateBatch(NamedTuple):
    """Updates with one device and one set of dtypes."""

    device: torch.device
    dtypes: UpdateDtypes
    table: np.ndarray  # an `UpdateEntry` for each update, which is all that a kernel needs
    tensors: Mapping[str, list[Tensor]]  # for each role, that tensor of every update

    def updates(self) -> Iterator[UpdateTensors]:
        for row in zip(*self.tensors.values(), strict=True):
            yield UpdateTensors(**dict(zip(self.tensors, row, strict=True)))
