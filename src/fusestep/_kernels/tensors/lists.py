"""Lists of tensors as tables of addresses, which let one launch cover a whole list."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor


def integers(read: Callable[[Any], Any], values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(map(read, values), np.int64, len(values))


def norm_table(tensors: Sequence[Tensor]) -> np.ndarray:
    """A row of (numel, address) a tensor."""
    return np.stack([integers(Tensor.numel, tensors), integers(Tensor.data_ptr, tensors)], axis=1)


def piece_starts(table: np.ndarray, piece: int) -> np.ndarray:
    """With `piece` elements a piece: the number of each tensor's first one, then the total.

    A row of the table starts with its tensor's number of elements.
    """
    starts = np.zeros(len(table) + 1, np.int64)
    np.cumsum((table[:, 0] + (piece - 1)) // piece, out=starts[1:])
    return starts


def extents_intersect(extents: np.ndarray) -> bool:
    """Of rows of (first address, the one after the last)."""
    starts, stops = np.sort(extents.compress(extents[:, 0] < extents[:, 1], axis=0).T.copy())
    return bool((starts[1:] < stops[:-1]).any())
