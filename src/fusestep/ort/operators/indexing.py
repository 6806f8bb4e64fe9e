"""Operators that only move elements, and those that work out shapes."""

from typing import Any

import torch
from torch import Tensor

from .registry import Node, on_torch, replaces


@replaces("Expand")
def _expand(node: Node, x: Tensor, shape: Tensor) -> Any:
    return x.expand(torch.broadcast_shapes(x.shape, shape.tolist())).contiguous()


@replaces("Reshape")
def _reshape(node: Node, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Any:
    sizes = enumerate(shape.tolist())
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


@replaces("Pad")
def _pad(
    node: Node, x: Tensor, amounts: Any = None, value: Any = None, axes: Any = None, **rest: Any
) -> Any:
    """The gradient of a Pad is one by negative amounts, which onnx's own may refuse."""
    if amounts is None or axes is not None or rest.get("mode", "constant") != "constant":
        return NotImplemented
    last_axis_first = amounts.view(2, -1).T.flip(0).flatten().tolist()
    return torch.nn.functional.pad(x, last_axis_first, value=0 if value is None else value.item())


def _from_the_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


@on_torch("GatherGrad")
def _gather_grad(node: Node, shape: Tensor, indices: Tensor, dY: Tensor, *, axis: int = 0) -> Any:
    dX = dY.new_zeros(shape.tolist())
    axis %= dX.ndim
    rows = dY.reshape(*dX.shape[:axis], indices.numel(), *dX.shape[axis + 1 :])
    return dX.index_add_(axis, _from_the_start(indices.flatten(), dX.shape[axis]), rows)


@on_torch("GatherElementsGrad")
def _gather_elements_grad(
    node: Node, dY: Tensor, shape: Tensor, indices: Tensor, *, axis: int = 0
) -> Any:
    dX = dY.new_zeros(shape.tolist())
    return dX.scatter_add_(axis, _from_the_start(indices, dX.shape[axis]), dY)


@on_torch("SliceGrad")
def _slice_grad(
    node: Node,
    dY: Tensor,
    shape: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Any = None,
    steps: Any = None,
) -> Any:
    axes = range(len(starts)) if axes is None else axes.tolist()
    steps = [1] * len(starts) if steps is None else steps.tolist()
    for axis, *bounds in zip(axes, starts.tolist(), ends.tolist(), steps, strict=True):
        size = [*dY.shape]
        size[axis] = int(shape[axis])
        picked = range(size[axis])[slice(*bounds)]
        dY = dY.new_zeros(size).index_copy_(axis, torch.tensor(picked, dtype=torch.int64), dY)
    return dY


@on_torch("ConcatTraining")
def _concat(node: Node, *inputs: Tensor, axis: int) -> Any:
    return torch.cat(inputs, axis), torch.tensor([part.shape[axis] for part in inputs])


@on_torch("SplitTraining")
def _split(node: Node, input: Tensor, split: Tensor, *, axis: int = 0) -> Any:
    return [part.clone() for part in input.split(split.tolist(), axis)]


@on_torch("BroadcastGradientArgs")
def _broadcast_axes(node: Node, a_shape: Tensor, b_shape: Tensor) -> Any:
    """For each operand, the axes of the result over which its gradient is summed."""
    whole = torch.broadcast_shapes(a_shape.tolist(), b_shape.tolist())
    sizes = [[None] * (len(whole) - len(shape)) + shape.tolist() for shape in (a_shape, b_shape)]
    axes = [[axis for axis, size in enumerate(own) if size != whole[axis]] for own in sizes]
    return [torch.tensor(own[::-1], dtype=torch.int64) for own in axes]
