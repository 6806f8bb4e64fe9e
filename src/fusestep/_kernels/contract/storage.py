"""How any update's weights and moments are stored, and how they reach a back end.

Moments may be in bytes. A code is a small float with 3 bits of mantissa. Its exponent plus its
block's scale is a float32 exponent, and the scale is the least that holds the block's largest code.

    first moment   a sign and 4 bits of exponent, of which 0 is for subnormals, as in IEEE formats
    the others     5 bits of exponent, and no subnormals: what is too small becomes the block's
                   least value and not 0, after which that element's step would have no bound

Codes are rounded at random, since a second moment moves by far less than a code at each step.

Muon's momentum has linear codes instead, since its iteration magnifies the errors of the largest
elements until they hide the small singular values. Such a code is a sign and 7 bits, which count
units. The scale is the unit's float32 exponent: the least at which 127 units hold the whole block.
They are rounded to nearest, which has the smaller error. But an element that has moved by less than
a unit is rounded at random, or it might never move at all.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .roles import UpdateDtypes, UpdateTensors

BLOCK = 32
FIRST_TOP, SECOND_TOP = 15, 31  # the highest exponents
LEAST_FIRST_SCALE = 4  # the least code is then a normal float32: subnormal ones are slow
QUIET_NAN = 0x7FC00000


@functools.lru_cache(maxsize=1024)
def scales_shape(shape: torch.Size, row_axes: int, moments: int) -> torch.Size:
    """The axes that number the rows, then a row's blocks, then the moments that are present."""
    blocks = -(-math.prod(shape[row_axes:]) // BLOCK)
    return torch.Size((*shape[:row_axes], blocks, moments))


class Sums(NamedTuple):
    """The columns of `Tracking.sums`. Each is a sum of squares."""

    grad: int = 0  # as it is stored
    change: int = 1  # of the weight
    weight: int = 2


class Tracking(NamedTuple):
    """What is noted beside an update, whatever its algorithm. It changes no bit of the rest.

    Both go by the weight w as it is stored, with its low bits: the one that the next update reads.
    If there is an average, it becomes ema_decay * average + (1 - ema_decay) * w. That is computed
    as a step from the nearer of the two, so a weight that never moves is exactly its own average.
    """

    ema_decay: float = 0.0
    # Wide, and contiguous. An update adds its `Sums` to the row that its `sums_row` names.
    sums: Tensor | None = None


class UpdateBatch(NamedTuple):
    """Updates with one device and one set of dtypes."""

    device: torch.device
    dtypes: UpdateDtypes
    table: np.ndarray  # an `UpdateEntry` for each update, which is all that a kernel needs
    tensors: Mapping[str, list[Tensor]]  # for each role, that tensor of every update
    tracking: Tracking = Tracking()

    def updates(self) -> Iterator[UpdateTensors]:
        for row in zip(*self.tensors.values(), strict=True):
            yield UpdateTensors(**dict(zip(self.tensors, row, strict=True)))
