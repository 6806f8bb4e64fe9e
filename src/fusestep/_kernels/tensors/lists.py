"""Lists of tensors as tables of addresses, which let one launch cover a whole list."""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor


def addresses(tensors: Sequence[Tensor]) -> np.ndarray:
    return np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))


def norm_table(tensors: Sequence[Tensor]) -> np.ndarray:
    """A row of (numel, address) a tensor."""
    sizes = np.fromiter(map(Tensor.numel, tensors), np.int64, len(tensors))
    return np.stack([sizes, addresses(tensors)], axis=1)


def piece_starts(table: np.ndarray, piece: int) -> np.ndarray:
    """With `piece` elements a piece: the number of each tensor's first one, then the total.

    A row of the table starts with its tensor's number of elements.
    """
    starts = np.zeros(len(table) + 1, np.int64)
    np.cumsum((table[:, 0] + (piece - 1)) // piece, out=starts[1:])
    return starts


def extents_intersect(extents: np.ndarray) -> bool:
    """Of rows of (first address, the one after the last)."""
    starts, stops = np.sort(extents[extents[:, 0] < extents[:, 1]].T)
    return bool((starts[1:] < stops[:-1]).any())


# Facts are all that `.data =`, `set_` or a resized storage can change. With many small
# tensors, gathering them is most of a step, so it is done for whole lists, and kept as hashes.


def written_facts(tensors: Iterable[Tensor]) -> bytes:
    facts = [
        hash(
            (
                t.data_ptr(),
                t.dtype,
                t.nbytes,
                t.is_contiguous() or t.stride(),
                t.untyped_storage().nbytes(),
            )
        )
        for t in tensors
    ]
    return array("q", facts).tobytes()


def gradient_facts(grads: Iterable[Tensor]) -> bytes:
    """A gradient's address changes at every step. All that matters is whether it has one."""
    facts = [
        hash(
            (
                (offset := t.storage_offset()),
                t.data_ptr() == (offset and offset * t.itemsize),
                t.get_device(),
                t.is_neg(),
                t.dtype,
                t.nbytes,
                t.is_contiguous() or t.stride(),
                t.untyped_storage().nbytes(),
            )
        )
        for t in grads
    ]
    return array("q", facts).tobytes()
