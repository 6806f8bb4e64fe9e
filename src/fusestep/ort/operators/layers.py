"""Normalisation in training, and the gradients of that and of softmax."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._kernels.contract import working_dtype
from ..arrays import as_numpy, as_tensor
from .registry import ONNX, Node, Outputs, operator

aten = torch.ops.aten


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
    wide = working_dtype(x.dtype)
    normalised, *statistics = torch.native_batch_norm(
        x.to(wide),
        weight.to(wide),
        bias.to(wide),
        running_mean=None,
        running_var=None,
        training=True,
        momentum=0,
        eps=epsilon,
    )
    y = as_numpy(normalised.to(x.dtype))
    mean, inverse = map(as_numpy, statistics)
    running = node.reuse(input_mean), node.reuse(input_var)
    # Unlike torch's, the running variance is the biased one.
    for average, latest in zip(running, (mean, inverse.astype(float) ** -2 - epsilon), strict=True):
        average[...] = momentum * average + (1 - momentum) * latest
    return y, *running, mean, inverse


@operator("BatchNormalizationGrad", like=[1, 2, 2])
def _batch_norm_grad(
    node: Node, dY: Tensor, X: Tensor, scale: Tensor, mean: Tensor, inv_std: Tensor, **unused: Any
) -> Any:
    wanted = [node.wants(output) for output in range(3)]
    return aten.native_batch_norm_backward(
        dY,
        X,
        scale,
        running_mean=None,
        running_var=None,
        save_mean=mean,
        save_invstd=inv_std,
        train=True,
        eps=0,
        output_mask=wanted,
    )


@operator("LayerNormalizationGrad", like=[1, 2, 2])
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
    wanted = [node.wants(output) for output in range(3)]
    shape = X.shape[axis:]
    statistics = [each.to(X.dtype).contiguous() for each in (mean, inv_std)]
    return aten.native_layer_norm_backward(dY, X, shape, *statistics, scale, scale, wanted)


def _axes_from(axis: int, x: Tensor) -> list[int]:
    return list(range(axis % x.ndim, x.ndim))


@operator("SimplifiedLayerNormalization", ONNX, like=[1, None])
def _rms_norm(
    node: Node, X: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, **unused: Any
) -> Any:
    inverse = (X.square().mean(_axes_from(axis, X), keepdim=True) + epsilon).rsqrt()
    return X * inverse * scale, inverse


@operator("SimplifiedLayerNormalizationGrad", like=[1, 2])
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
    normal = X * inv_std
    scaled = dY * scale
    along = (scaled * normal).mean(_axes_from(axis, X), keepdim=True)
    return (scaled - normal * along) * inv_std, (dY * normal).sum_to_size(scale.shape)


def _softmax_gradients(name: str, grad: Callable[..., Tensor]) -> None:
    @operator(f"{name}Grad_13")
    def _(node: Node, dY: Tensor, Y: Tensor, *, axis: int = -1) -> Any:
        return grad(dY, Y, [axis])

    @operator(f"{name}Grad")
    def _(node: Node, dY: Tensor, Y: Tensor, *, axis: int = 1) -> Any:
        return grad(dY, Y, _axes_from(axis, Y))


_softmax_gradients("Softmax", lambda dY, Y, axes: (dY - (dY * Y).sum(axes, keepdim=True)).mul_(Y))
_softmax_gradients("LogSoftmax", lambda dY, Y, axes: dY - Y.exp() * dY.sum(axes, keepdim=True))
