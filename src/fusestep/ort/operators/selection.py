"""Standard operators that pick or place elements, and that some supported onnx release gets wrong.

They are on NumPy, since they serve every dtype.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from .registry import ONNX, Node, Outputs, operator

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@operator("Gather", ONNX, on_numpy=True)
def _gather(node: Node, x: ndarray, indices: ndarray, *, axis: int = 0) -> Outputs:
    return (np.asarray(np.take(x, indices, axis)),)


def _along(indices: ndarray, axis: int) -> tuple[ndarray, ...]:
    """Each index's own place, but on `axis`, where it is the index."""
    places: list[ndarray] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)


@operator("GatherElements", ONNX, on_numpy=True)
def _gather_elements(node: Node, x: ndarray, indices: ndarray, *, axis: int = 0) -> Outputs:
    return (x[_along(indices, axis)],)


def _scattered(
    x: ndarray, places: tuple[ndarray, ...], updates: ndarray, reduction: str
) -> ndarray:
    result = x.copy()
    if reduction == "none":
        result[places] = updates
    else:
        _REDUCTIONS[reduction].at(result, places, updates)
    return result


@operator("ScatterElements", ONNX, on_numpy=True, reductions=("none", *_REDUCTIONS))
def _scatter_elements(
    node: Node, x: ndarray, at: ndarray, updates: ndarray, *, axis: int = 0, reduction: str = "none"
) -> Outputs:
    return (_scattered(x, _along(at, axis), updates, reduction),)


@operator("ScatterND", ONNX, on_numpy=True, reductions=("none", *_REDUCTIONS))
def _scatter_nd(
    node: Node, x: ndarray, at: ndarray, updates: ndarray, *, reduction: str = "none"
) -> Outputs:
    return (_scattered(x, tuple(np.moveaxis(at, -1, 0)), updates, reduction),)


@operator("OneHot", ONNX, on_numpy=True)
def _one_hot(
    node: Node, at: ndarray, depth: ndarray, values: ndarray, *, axis: int = -1
) -> Outputs:
    """An index that is out of range gives a row of the off value."""
    at, classes = at.astype(np.int64)[..., None], np.arange(int(depth.item()))
    is_on = (at == classes) | (at == classes - len(classes))
    return (values[np.moveaxis(is_on, -1, axis).astype(np.intp)],)


@operator("TopK", ONNX, on_numpy=True)
def _top_k(
    node: Node, x: ndarray, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Outputs:
    """Of equal elements, the earlier comes first."""
    if largest:  # negating would not do for unsigned integers
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, "stable"), axis)
    else:
        order = np.argsort(x, axis, "stable")
    order = np.take(order, range(np.asarray(k).item()), axis)
    return np.take_along_axis(x, order, axis), order.astype(np.int64)


@operator("Pad", ONNX, on_numpy=True)
def _pad(
    node: Node,
    x: ndarray,
    pads: Any,
    value: Any = None,
    axes: Any = None,
    *,
    mode: str = "constant",
) -> Outputs:
    """A negative amount crops, before any padding."""
    amounts = np.zeros((x.ndim, 2), np.int64)
    amounts[slice(None) if axes is None else axes] = np.reshape(pads, (2, -1)).T
    cuts = np.maximum(-amounts, 0)
    x = x[tuple(slice(a, size - b) for size, (a, b) in zip(x.shape, cuts, strict=True))]
    options: Any = {"mode": mode}
    if mode == "constant" and value is not None:
        options["constant_values"] = np.asarray(value).item()
    return (np.pad(x, np.maximum(amounts, 0), **options),)
