"""Standard operators, for dtypes in which onnxruntime has no kernel. That is mostly float64.

The others are beside their gradients, which need them too.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import Node, stand_in

# onnx's reference evaluator runs these. A test compares each with onnxruntime.
CHECKED_IN_ONNX = {
    *("Atan", "Clip", "Cosh", "Elu", "Gelu", "HardSigmoid", "HardSwish", "InstanceNormalization"),
    *("LeakyRelu", "Mean", "Mish", "NonZero", "PRelu", "Relu", "Selu", "Sinh", "Softplus"),
    *("Softsign", "Tan", "ThresholdedRelu"),
}


def _as_in_torch(name: str) -> None:
    stand_in(name)(lambda node, x: getattr(x, name.lower())())


for _name in ("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Erf"):
    _as_in_torch(_name)
stand_in("Where")(lambda node, condition, x, y: torch.where(condition, x, y))
stand_in("GlobalAveragePool")(lambda node, x: x.mean(list(range(2, x.ndim)), keepdim=True))
stand_in("GlobalMaxPool")(lambda node, x: x.amax(list(range(2, x.ndim)), keepdim=True))


@stand_in("LRN")
def _local_response_norm(
    node: Node, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    """A window of even size reaches further up the channels in ONNX, and further down in torch."""
    return F.local_response_norm(x.flip(1), size, alpha, beta, bias).flip(1)


@stand_in("Hardmax")
def _hardmax(node: Node, x: Tensor, *, axis: int | None = None) -> Any:
    rows = x
    if node.opset < 13:  # It then covers every axis from `axis` on.
        rows = x.flatten(1 if axis is None else axis)
    axis = -1 if axis is None or node.opset < 13 else axis
    return (
        torch.zeros_like(rows).scatter_(axis, rows.argmax(axis, keepdim=True), 1).reshape(x.shape)
    )


@stand_in("OneHot", like=None)
def _one_hot(node: Node, at: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Any:
    """An index that is out of range gives a row of the off value."""
    at = at.long().unsqueeze(-1)
    classes = torch.arange(int(depth.item()))
    is_on = (at == classes) | (at == classes - len(classes))
    return values[is_on.movedim(-1, axis).long()]


@stand_in("GridSample")
def _grid_sample(
    node: Node,
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Any:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid.to(x.dtype), mode, padding_mode, bool(align_corners))
