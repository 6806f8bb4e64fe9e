"""The gradients of indexing, and the operators that work out shapes for gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .registry import ONNX, Node, Outputs, operator


def _from_the_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


@operator("GatherGrad")
def _gather_grad(node: Node, shape: Tensor, indices: Tensor, dY: Tensor, *, axis: int = 0) -> Any:
    dX = dY.new_zeros(shape.tolist())
    axis %= dX.ndim
    rows = dY.reshape(*dX.shape[:axis], indices.numel(), *dX.shape[axis + 1 :])
    return dX.index_add_(axis, _from_the_start(indices.flatten(), dX.shape[axis]), rows)


@operator("GatherElementsGrad")
def _gather_elements_grad(
    node: Node, dY: Tensor, shape: Tensor, indices: Tensor, *, axis: int = 0
) -> Any:
    dX = dY.new_zeros(shape.tolist())
    return dX.scatter_add_(axis, _from_the_start(indices, dX.shape[axis]), dY)


@operator("GatherNDGrad")
def _gather_nd_grad(
    node: Node, shape: Tensor, indices: Tensor, dY: Tensor, *, batch_dims: int = 0
) -> Any:
    rows = indices.shape[:-1]
    batches = [
        torch.arange(size).view(-1, *[1] * (len(rows) - axis - 1))
        for axis, size in enumerate(rows[:batch_dims])
    ]
    places = (*batches, *indices.long().unbind(-1))
    return dY.new_zeros(shape.tolist()).index_put_(places, dY, accumulate=True)


def _slices(shape: Sequence[int], starts: Any, ends: Any, axes: Any, steps: Any) -> list[slice]:
    """Going backwards from before the first element, ONNX starts at the first. Python would not."""
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    slices = [slice(None)] * len(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        slices[axis] = slice(max(int(start), -shape[axis]), int(end), int(step))
    return slices


@operator("SliceGrad", on_numpy=True)
def _slice_grad(
    node: Node,
    dY: np.ndarray,
    shape: np.ndarray,
    starts: Any,
    ends: Any,
    axes: Any = None,
    steps: Any = None,
) -> Outputs:
    dX = np.zeros(shape, dY.dtype)
    dX[tuple(_slices(dX.shape, starts, ends, axes, steps))] = dY
    return (dX,)


@operator("SummedWhere", ONNX)
def _summed_where(node: Node, condition: Tensor, x: Tensor, y: Tensor, shape: Tensor) -> Any:
    """No file holds this operator: `links` makes it of a Where's gradient."""
    return torch.where(condition, x, y).sum_to_size(shape.tolist())


@operator("ConcatTraining", on_numpy=True)
def _concat(node: Node, *inputs: np.ndarray, axis: int) -> Outputs:
    return np.concatenate(inputs, axis), np.array([part.shape[axis] for part in inputs], np.int64)


@operator("SplitTraining", on_numpy=True)
def _split(node: Node, input: np.ndarray, split: np.ndarray, *, axis: int = 0) -> Outputs:
    if split.sum() != input.shape[axis]:
        raise ValueError(f"split is {split.tolist()}: expected a sum of {input.shape[axis]}")
    return tuple(part.copy() for part in np.split(input, split.cumsum()[:-1], axis))


@operator("BroadcastGradientArgs")
def _broadcast_axes(node: Node, a_shape: Tensor, b_shape: Tensor) -> Any:
    """For each operand, the axes of the result over which its gradient is summed."""
    whole = torch.broadcast_shapes(a_shape.tolist(), b_shape.tolist())
    sizes = [[None] * (len(whole) - len(shape)) + shape.tolist() for shape in (a_shape, b_shape)]
    axes = [[axis for axis, size in enumerate(own) if size != whole[axis]] for own in sizes]
    return [torch.tensor(own[::-1], dtype=torch.int64) for own in axes]
