"""Elementwise operators, products and sums, and their gradients."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import ONNX, Node, Outputs, operator, require_shape

aten = torch.ops.aten


def _as_in_torch(name: str) -> None:
    operator(name, ONNX)(lambda node, *x: getattr(torch, name.lower())(*x))


for name in ("Add", "Sub", "Mul", "Div", "Sqrt", "Exp", "Log", "Erf", "Tanh", "Sigmoid", "Relu"):
    _as_in_torch(name)
operator("MatMul", ONNX)(lambda node, a, b: a @ b)
operator("Identity", ONNX)(lambda node, x: x)
operator("Sum", ONNX)(lambda node, *terms: functools.reduce(torch.add, terms))
operator("LeakyRelu", ONNX)(lambda node, x, alpha=0.01: F.leaky_relu(x, alpha))
operator("Where", ONNX)(lambda node, condition, x, y: torch.where(condition, x, y))

operator("TanhGrad")(lambda node, dY, Y: aten.tanh_backward(dY, Y))
operator("SigmoidGrad")(lambda node, dY, Y: aten.sigmoid_backward(dY, Y))
operator("LeakyReluGrad")(lambda node, dY, Y, alpha=0.01: torch.where(Y > 0, dY, dY * alpha))
operator("Gelu")(lambda node, X: F.gelu(X))
operator("GeluGrad")(lambda node, dY, X: aten.gelu_backward(dY, X))
operator("BiasGelu")(lambda node, A, B: F.gelu(A + B))
operator("BiasGeluGrad_dX")(lambda node, dY, X, B: aten.gelu_backward(dY, X + B))
operator("QuickGelu")(lambda node, X, alpha=1.702: X * torch.sigmoid(alpha * X))
operator("QuickGeluGrad")(lambda node, dY, X, alpha=1.702: aten.silu_backward(dY, alpha * X))


@operator("Pow", ONNX)
def _power(node: Node, x: Tensor, y: Tensor) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    return x ** (y.item() if y.ndim == 0 else y.to(x.dtype))


@operator("FastGelu")
def _fast_gelu(node: Node, X: Tensor, bias: Any = None) -> Any:
    return F.gelu(X if bias is None else X + bias, approximate="tanh")


@operator("FastGeluGrad")
@operator("BiasFastGeluGrad_dX")
def _fast_gelu_grad(node: Node, dY: Tensor, X: Tensor, B: Any = None) -> Any:
    return aten.gelu_backward(dY, X if B is None else X + B, approximate="tanh")


@operator("ReluGrad")
def _relu_grad(node: Node, dY: Tensor, X: Tensor) -> Any:
    require_shape("dY", dY, X)
    return aten.threshold_backward(dY, X, 0)


@operator("DivGrad")
def _div_grad(node: Node, dY: Tensor, A: Tensor, B: Tensor) -> Any:
    quotient = dY / B
    dB = -(quotient * A).sum_to_size(B.shape) / B if node.wants(1) else None
    return quotient.sum_to_size(A.shape), dB


@operator("Scale")
def _scale(node: Node, input: Tensor, scale: Tensor, *, scale_down: int = 0) -> Any:
    return input / scale.item() if scale_down else input * scale.item()


@operator("Gemm", ONNX)
def _gemm(
    node: Node,
    a: Tensor,
    b: Tensor,
    c: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    c, beta = (a.new_zeros(()), 0) if c is None else (c, beta)
    return torch.addmm(c, a.T if transA else a, b.T if transB else b, beta=beta, alpha=alpha)


@operator("FusedMatMul")
def _fused_matmul(
    node: Node,
    A: Tensor,
    B: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    def arranged(x: Tensor, batch_follows_rows: int, transposed: int) -> Tensor:
        x = x.movedim(0, -2) if batch_follows_rows else x
        return x.mT if transposed and x.ndim > 1 else x

    product = arranged(A, transBatchA, transA) @ arranged(B, transBatchB, transB)
    return product if alpha == 1 else product.mul_(alpha)


def _reduction(function: Any) -> Any:
    def reduce(
        node: Node,
        x: Tensor,
        given: Any = None,
        *,
        axes: Any = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Any:
        axes = axes if given is None else given.reshape(-1).tolist()
        return x if noop_with_empty_axes and not axes else function(x, axes or None, bool(keepdims))

    return reduce


operator("ReduceSum", ONNX)(_reduction(torch.sum))
operator("ReduceMean", ONNX)(_reduction(torch.mean))


@operator("CumSum", ONNX, on_numpy=True)
def _cumulative_sum(
    node: Node, x: np.ndarray, axis: np.ndarray, *, exclusive: int = 0, reverse: int = 0
) -> Outputs:
    """torch exports the axis as a vector, which onnx's own version refuses."""
    sums = np.zeros_like(x)
    source, result = (np.moveaxis(a, axis.item(), 0)[:: -1 if reverse else 1] for a in (x, sums))
    np.cumsum(source[: len(source) - exclusive], 0, x.dtype, result[exclusive:])
    return (sums,)
