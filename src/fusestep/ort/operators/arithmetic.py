"""ONNX Runtime's own elementwise operators and products, and gradients of such."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arrays import as_scalar
from .registry import Node, operator, require_shape

aten = torch.ops.aten


operator("TanhGrad")(lambda node, dY, Y: aten.tanh_backward(dY, Y))
operator("SigmoidGrad")(lambda node, dY, Y: aten.sigmoid_backward(dY, Y))
operator("LeakyReluGrad")(lambda node, dY, Y, alpha=0.01: torch.where(Y > 0, dY, dY * alpha))
operator("Gelu")(lambda node, X: F.gelu(X))
operator("GeluGrad")(lambda node, dY, X: aten.gelu_backward(dY, X))
operator("BiasGelu")(lambda node, A, B: F.gelu(A + B))
operator("BiasGeluGrad_dX")(lambda node, dY, X, B: aten.gelu_backward(dY, X + B))
operator("QuickGelu")(lambda node, X, alpha=1.702: X * torch.sigmoid(alpha * X))
operator("QuickGeluGrad")(lambda node, dY, X, alpha=1.702: aten.silu_backward(dY, alpha * X))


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


@operator("FakeQuant")
def _fake_quant(
    node: Node, x: Tensor, scale: Tensor, zero: Tensor, *, quant_min: int = 0, quant_max: int = 255
) -> Any:
    """Also gives the places that were not clamped, through which the gradient passes."""
    scale = as_scalar("scale", scale)
    zero = as_scalar("zero_point", zero)
    codes = (x / scale).round_().add_(zero)
    kept = codes.clamp(quant_min, quant_max)
    return (kept - zero).mul_(scale), kept == codes


operator("FakeQuantGrad")(lambda node, dY, mask: dY * mask)
