"""The cross-entropy operators and their gradients."""

from typing import Any

from numpy import ndarray

from ...loss.calls.arguments import REDUCTIONS
from .. import cross_entropy as losses
from ..arrays import as_scalar
from .registry import ONNX, Node, Outputs, cast_to, operator, require_shape

_MEAN_OR_SUM = ("mean", "sum")


@operator("SoftmaxCrossEntropy", reductions=_MEAN_OR_SUM, on_numpy=True)
def _dense(node: Node, logit: ndarray, label: ndarray, *, reduction: str = "mean") -> Outputs:
    return losses.softmax_cross_entropy(logit, label, reduction=reduction)


@operator("SoftmaxCrossEntropyGrad", reductions=_MEAN_OR_SUM, on_numpy=True)
def _dense_grad(
    node: Node, dY: ndarray, log_prob: ndarray, label: ndarray, *, reduction: str = "mean"
) -> Outputs:
    return (losses.softmax_cross_entropy_grad(dY, log_prob, label, reduction=reduction),)


@operator("SparseSoftmaxCrossEntropy", ONNX, reductions=_MEAN_OR_SUM, on_numpy=True)
def _sparse(
    node: Node, logit: ndarray, label: ndarray, weight: Any = None, *, reduction: str = "mean"
) -> Outputs:
    return losses.sparse_softmax_cross_entropy(logit, label, weight, reduction=reduction)


@operator("SparseSoftmaxCrossEntropyGrad", ONNX, reductions=_MEAN_OR_SUM, on_numpy=True)
def _sparse_grad(
    node: Node,
    dY: ndarray,
    log_prob: ndarray,
    label: ndarray,
    weight: Any = None,
    *,
    reduction: str = "mean",
) -> Outputs:
    grad = losses.sparse_softmax_cross_entropy_grad(
        dY, log_prob, label, weight, reduction=reduction
    )
    return (grad,)


def _ignored(as_input: ndarray | None, as_attribute: int) -> int:
    return as_attribute if as_input is None else int(as_scalar("ignore_index", as_input))


@operator("SoftmaxCrossEntropyLoss", ONNX, reductions=REDUCTIONS, on_numpy=True)
@operator("SoftmaxCrossEntropyLossInternal", reductions=REDUCTIONS, on_numpy=True)
def _loss(
    node: Node,
    scores: ndarray,
    labels: ndarray,
    weights: Any = None,
    ignored: Any = None,
    *,
    reduction: str = "mean",
    ignore_index: int = -1,
    output_type: int | None = None,
) -> Outputs:
    ignore_index = _ignored(ignored, ignore_index)
    outputs = losses.class_weighted_loss(scores, labels, weights, ignore_index, reduction)
    return tuple(cast_to(output, output_type) for output in outputs)


@operator("SoftmaxCrossEntropyLossGrad", reductions=REDUCTIONS, on_numpy=True)
@operator("SoftmaxCrossEntropyLossInternalGrad", reductions=REDUCTIONS, on_numpy=True)
def _loss_grad(
    node: Node,
    dY: ndarray,
    log_prob: ndarray,
    labels: ndarray,
    weights: Any = None,
    ignored: Any = None,
    bias: Any = None,
    *,
    reduction: str = "mean",
    ignore_index: int = -1,
    output_type: int | None = None,
) -> Outputs:
    ignore_index = _ignored(ignored, ignore_index)
    grad = losses.class_weighted_loss_grad(dY, log_prob, labels, weights, ignore_index, reduction)
    if bias is not None:
        require_shape("bias", bias, grad)
        grad += bias
    return (cast_to(grad, output_type),)
