"""Normalisation, softmax and dropout, and their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..arrays import as_numpy, as_tensor
from .registry import ONNX, Node, Outputs, operator

aten = torch.ops.aten


@operator("BatchNormalization", ONNX)
def _batch_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = 1e-5,
    training_mode: int = 0,
    **unused: Any,
) -> Any:
    if training_mode or (node.opset < 14 and node.wants(1)):
        return NotImplemented
    # 1.19.2 leaves the statistics among the outputs of an evaluation graph.
    return torch.nn.functional.batch_norm(x, mean, var, scale, bias, eps=epsilon), mean, var


@operator("BatchNormInternal", on_numpy=True)
def _batch_norm_in_training(
    node: Node,
    X: Any,
    scale: Any,
    B: Any,
    input_mean: Any,
    input_var: Any,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 1,
) -> Outputs:
    if not training_mode:
        raise ValueError("training_mode is 0: expected 1")
    x, weight, bias = map(as_tensor, ("X", "scale", "B"), (X, scale, B))
    results = torch.native_batch_norm(x, weight, bias, None, None, True, 0, epsilon)
    y, mean, inverse = map(as_numpy, results)
    running = node.reuse(input_mean), node.reuse(input_var)
    # Unlike torch's, the running variance is the biased one.
    for average, latest in zip(running, (mean, inverse.astype(float) ** -2 - epsilon), strict=True):
        average[...] = momentum * average + (1 - momentum) * latest
    return y, *running, mean, inverse


@operator("BatchNormalizationGrad")
def _batch_norm_grad(
    node: Node, dY: Tensor, X: Tensor, scale: Tensor, mean: Tensor, inv_std: Tensor, **unused: Any
) -> Any:
    wanted = [node.wants(output) for output in range(3)]
    return aten.native_batch_norm_backward(dY, X, scale, None, None, mean, inv_std, True, 0, wanted)


@operator("LayerNormalization", ONNX)
def _layer_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    if any(t is not None and t.shape != x.shape[axis:] for t in (scale, bias)):
        return NotImplemented
    return torch.native_layer_norm(x, x.shape[axis:], scale, bias, epsilon)


@operator("LayerNormalizationGrad")
def _layer_norm_grad(
    node: Node,
    dY: Tensor,
    X: Tensor,
    scale: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    *,
    axis: int = -1,
    **unused: Any,
) -> Any:
    wanted, shape = [node.wants(output) for output in range(3)], X.shape[axis:]
    statistics = mean.contiguous(), inv_std.contiguous()
    return aten.native_layer_norm_backward(dY, X, shape, *statistics, scale, scale, wanted)


@operator("LpNormalization", ONNX)
def _normalised(node: Node, x: Tensor, *, axis: int = -1, p: int = 2) -> Any:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / norm.where(norm != 0, 1)


@operator("LRN", ONNX)
def _local_response_norm(
    node: Node, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    """A window of even size reaches further up the channels in ONNX, and further down in torch."""
    return torch.nn.functional.local_response_norm(x.flip(1), size, alpha, beta, bias).flip(1)


def _axes_from(axis: int, x: Tensor) -> list[int]:
    return list(range(axis % x.ndim, x.ndim))


@operator("SimplifiedLayerNormalization", ONNX)
def _rms_norm(
    node: Node, X: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, **unused: Any
) -> Any:
    inverse = (X.square().mean(_axes_from(axis, X), keepdim=True) + epsilon).rsqrt()
    return X * inverse * scale, inverse


@operator("SimplifiedLayerNormalizationGrad")
def _rms_norm_grad(
    node: Node,
    dY: Tensor,
    X: Tensor,
    scale: Tensor,
    inv_std: Tensor,
    *,
    axis: int = -1,
    **unused: Any,
) -> Any:
    normal, scaled = X * inv_std, dY * scale
    along = (scaled * normal).mean(_axes_from(axis, X), keepdim=True)
    return (scaled - normal * along) * inv_std, (dY * normal).sum_to_size(scale.shape)


def _over_classes(
    forward: Callable[..., Tensor], node: Node, x: Tensor, *, axis: int | None = None
) -> Any:
    """Before opset 13, a softmax covers every axis from `axis` on."""
    if node.opset >= 13:
        return forward(x, -1 if axis is None else axis)
    return forward(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter_(axis, x.argmax(axis, keepdim=True), 1)


def _softmaxes(name: str, forward: Callable[..., Tensor], grad: Callable[..., Tensor]) -> None:
    operator(name, ONNX)(partial(_over_classes, forward))

    @operator(f"{name}Grad_13")
    def _(node: Node, dY: Tensor, Y: Tensor, *, axis: int = -1) -> Any:
        return grad(dY, Y, [axis])

    @operator(f"{name}Grad")
    def _(node: Node, dY: Tensor, Y: Tensor, *, axis: int = 1) -> Any:
        return grad(dY, Y, _axes_from(axis, Y))


operator("Hardmax", ONNX)(partial(_over_classes, _hardmax))
_softmaxes("Softmax", torch.softmax, lambda dY, Y, axes: (dY - (dY * Y).sum(axes, True)).mul_(Y))
_softmaxes("LogSoftmax", torch.log_softmax, lambda dY, Y, axes: dY - Y.exp() * dY.sum(axes, True))


def _dropped(x: Tensor, mask: Tensor, ratio: Any) -> Tensor:
    return (x * mask).div_(1 - (0.5 if ratio is None else ratio.item()))


@operator("Dropout", ONNX)
def _dropout(
    node: Node, x: Tensor, ratio: Any = None, training_mode: Any = None, /, **attributes: Any
) -> Any:
    if training_mode is None or not training_mode.item():
        return x, torch.ones_like(x, dtype=torch.bool) if node.wants(1) else None
    if "seed" in attributes and node.generator is None:  # each run then draws the next mask
        node.generator = torch.Generator().manual_seed(attributes["seed"])
    mask = torch.rand(x.shape, generator=node.generator) >= (0.5 if ratio is None else ratio.item())
    return _dropped(x, mask, ratio), mask


@operator("DropoutGrad")
def _dropout_grad(
    node: Node,
    dy: Tensor,
    mask: Tensor,
    ratio: Any = None,
    training_mode: Any = None,
    **unused: Any,
) -> Any:
    is_off = training_mode is not None and not training_mode.item()
    return dy.clone() if is_off else _dropped(dy, mask, ratio)
