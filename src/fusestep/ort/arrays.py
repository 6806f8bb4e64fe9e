"""NumPy arrays seen as torch tensors and back, sharing their memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._kernels.tensors.memory import require_memory

Array: TypeAlias = np.ndarray | Tensor


class _WritableAlias:
    """torch warns about any read-only array, even one that is only going to be read."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


def _torch_can_view(array: np.ndarray) -> bool:
    return array.dtype.isnative and all(s >= 0 and s % array.itemsize == 0 for s in array.strides)


def as_tensor(name: str, value: Any) -> Tensor:
    """Copies only what torch cannot view: negative or fractional strides, or swapped bytes."""
    if isinstance(value, Tensor):
        require_memory(name, value)
        return value.detach()
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"{name} is a {type(value).__name__}: expected a NumPy array or a tensor")
    array = np.asarray(value)
    bfloat16 = array.dtype.type.__name__ == "bfloat16"  # `dtype.name` takes microseconds.
    if bfloat16:
        array = array.view(np.int16)
    elif array.dtype.kind not in "fiub":
        raise TypeError(f"{name} has dtype {array.dtype}: expected numbers")
    if not _torch_can_view(array):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    elif not array.flags.writeable:
        array = np.asarray(_WritableAlias(array))
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if bfloat16 else tensor


def as_scalar(name: str, value: Any) -> Tensor:
    """A 0-D tensor from a Python number, or from an array of one element."""
    if isinstance(value, int | float) and not isinstance(value, np.generic):
        return as_tensor(name, np.asarray(value))
    tensor = as_tensor(name, value)
    if tensor.numel() != 1:
        raise ValueError(f"{name} has shape {list(tensor.shape)}: expected one element")
    return tensor.reshape(())


def as_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.dtype is not torch.bfloat16:
        return tensor.numpy()
    import ml_dtypes

    return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)


def same_kind(model: Array, tensor: Tensor) -> Any:
    return tensor if isinstance(model, Tensor) else as_numpy(tensor)


def require_writable(name: str, value: Any) -> None:
    if isinstance(value, np.generic) or (
        isinstance(value, np.ndarray) and not value.flags.writeable
    ):
        raise ValueError(f"{name} is read-only: expected an array that can be updated in place")


@contextmanager
def writable_tensors(arrays: dict[str, Array]) -> Iterator[dict[str, Tensor]]:
    """Tensors whose changes reach the arrays, even those that had to be copied."""
    for name, array in arrays.items():
        require_writable(name, array)
    copied = {
        n: a for n, a in arrays.items() if isinstance(a, np.ndarray) and not _torch_can_view(a)
    }
    for name, array in copied.items():  # the kernels' own overlap check would see only the copies
        for other_name, other in arrays.items():
            if (
                other_name != name
                and isinstance(other, np.ndarray)
                and np.shares_memory(array, other)
            ):
                raise ValueError(
                    f"{name} and {other_name} overlap in memory: expected separate buffers"
                )
    tensors = {name: as_tensor(name, array) for name, array in arrays.items()}
    with torch.no_grad():
        yield tensors
    for name, array in copied.items():
        array[...] = as_numpy(tensors[name])
