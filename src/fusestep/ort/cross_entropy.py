"""The cross-entropy operators. Forward writes log_prob, and the Grad operators start from it.

They are not differentiable by autograd: their derivatives are the Grad operators.
"""

from typing import Any

import torch
from torch import Tensor

from .._kernels import backend_for
from .._kernels.contract import LossInputs, LossSpec, working_dtype
from .._kernels.tensors.loss_inputs import kernel_inputs
from .._kernels.tensors.memory import readable
from ..loss.calls.arguments import check_floating, check_reduction, check_tensor, checked_weight
from ..loss.rows.weights import mean_divisor
from .arrays import Array, as_scalar, as_tensor, same_kind


def _logits(name: str, value: Array, least_rank: int = 1) -> Tensor:
    logits = as_tensor(name, value)
    check_floating(name, logits)
    if logits.ndim < least_rank:
        raise ValueError(f"{name} has rank {logits.ndim}: expected at least {least_rank}")
    return logits


def _label(name: str, value: Array, logits: Tensor, shape: torch.Size, dense: bool) -> Tensor:
    label = as_tensor(name, value)
    check_tensor(name, label, logits.device)
    if dense:
        check_floating(name, label)
    elif label.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} has dtype {label.dtype}: expected int64 or int32")
    if label.shape != shape:
        raise ValueError(
            f"{name} has shape {list(label.shape)}: expected {list(shape)}, "
            f"for logits of shape {list(logits.shape)}"
        )
    return label if dense else label.long()


def _problem(
    name: str, values: Array, label: Array, weight: Array | None, reduction: str, dense: bool
) -> tuple[LossInputs, LossSpec]:
    check_reduction(reduction, ("mean", "sum"))
    logits = _logits(name, values)
    rows = logits.shape[:-1]
    target = _label("label", label, logits, logits.shape if dense else rows, dense)
    row_weight = None if weight is None else as_tensor("weight", weight)
    row_weight = checked_weight("weight", row_weight, rows, "row", logits)
    spec = LossSpec(logits.ndim - 1, reduction, unit_mass=True)
    return kernel_inputs(LossInputs(logits, target, None, row_weight), spec), spec


def _forward(
    model: Array, inputs: LossInputs, spec: LossSpec, divisor: Tensor | None = None
) -> tuple[Any, Any]:
    outputs = backend_for(inputs.logits.device).loss_forward(inputs, spec, divisor, log_prob=True)
    assert outputs.log_prob is not None
    loss = outputs.loss.to(inputs.logits.dtype)
    return same_kind(model, loss), same_kind(model, outputs.log_prob)


def _divisor(inputs: LossInputs, spec: LossSpec) -> Tensor | None:
    if spec.reduction != "mean":
        return None
    return mean_divisor(inputs, spec).to(working_dtype(inputs.logits.dtype))


def _backward(
    upstream: Tensor, inputs: LossInputs, spec: LossSpec, divisor: Tensor | None
) -> Tensor:
    log_prob = inputs.logits
    upstream = readable("dY", upstream).to(log_prob.device, working_dtype(log_prob.dtype))
    return backend_for(log_prob.device).loss_backward(inputs, spec, None, upstream, divisor)


def _grad(dY: Array | float, log_prob: Array, inputs: LossInputs, spec: LossSpec) -> Any:
    return same_kind(log_prob, _backward(as_scalar("dY", dY), inputs, spec, _divisor(inputs, spec)))


def softmax_cross_entropy(
    logit: Array, label: Array, *, reduction: str = "mean"
) -> tuple[Any, Any]:
    """SoftmaxCrossEntropy: (loss, log_prob), with loss = -sum(label * log_prob) / Z.

    Classes are on the last axis, and `label` has `logit`'s shape. Z is the number of rows for
    "mean", and 1 for "sum".

    Examples:
        >>> loss, log_prob = softmax_cross_entropy(torch.zeros(2, 4), torch.eye(2, 4))
        >>> loss, log_prob.shape
        (tensor(1.3863), torch.Size([2, 4]))
    """
    return _forward(logit, *_problem("logit", logit, label, None, reduction, dense=True))


def softmax_cross_entropy_grad(
    dY: Array | float, log_prob: Array, label: Array, *, reduction: str = "mean"
) -> Any:
    """SoftmaxCrossEntropyGrad: dY * (exp(log_prob) - label) / Z, whatever `label`'s rows sum to.

    `dY` has one element. `label` and the result have the shape of `log_prob`.

    Examples:
        >>> _, log_prob = softmax_cross_entropy(torch.zeros(1, 2), torch.eye(1, 2))
        >>> softmax_cross_entropy_grad(1.0, log_prob, torch.eye(1, 2))
        tensor([[-0.5000,  0.5000]])
    """
    return _grad(dY, log_prob, *_problem("log_prob", log_prob, label, None, reduction, dense=True))


def sparse_softmax_cross_entropy(
    logit: Array, label: Array, weight: Array | None = None, *, reduction: str = "mean"
) -> tuple[Any, Any]:
    """SparseSoftmaxCrossEntropy: (loss, log_prob), with loss = -sum(weight * log_prob[label]) / Z.

    `label` and `weight` have one element a row. Z is sum(weight) for "mean", and 1 for "sum".

    Examples:
        >>> import numpy as np
        >>> loss, log_prob = sparse_softmax_cross_entropy(np.zeros((2, 4), "f"), np.array([0, 3]))
        >>> print(f"{loss:.4f}", log_prob.shape)
        1.3863 (2, 4)
    """
    return _forward(logit, *_problem("logit", logit, label, weight, reduction, dense=False))


def sparse_softmax_cross_entropy_grad(
    dY: Array | float,
    log_prob: Array,
    label: Array,
    weight: Array | None = None,
    *,
    reduction: str = "mean",
) -> Any:
    """SparseSoftmaxCrossEntropyGrad: dY * weight * (exp(log_prob) - one_hot(label)) / Z.

    `dY` has one element, and `label` and `weight` one a row. The result has `log_prob`'s shape.

    Examples:
        >>> _, log_prob = sparse_softmax_cross_entropy(torch.zeros(1, 2), torch.tensor([0]))
        >>> sparse_softmax_cross_entropy_grad(1.0, log_prob, torch.tensor([0]))
        tensor([[-0.5000,  0.5000]])
    """
    return _grad(
        dY, log_prob, *_problem("log_prob", log_prob, label, weight, reduction, dense=False)
    )


# The SoftmaxCrossEntropyLoss family: classes on axis 1, a weight a class, and Z = 0 replaced by 1.


def _class_weighted_problem(
    name: str,
    values: Array,
    labels: Array,
    weights: Array | None,
    ignore_index: int,
    reduction: str,
) -> tuple[LossInputs, LossSpec, Tensor | None]:
    check_reduction(reduction)
    logits = _logits(name, values, least_rank=2)
    target = _label("labels", labels, logits, logits.shape[:1] + logits.shape[2:], dense=False)
    class_weight = None if weights is None else as_tensor("weights", weights)
    class_weight = checked_weight("weights", class_weight, logits.shape[1:2], "class", logits)
    spec = LossSpec(1, reduction, ignore_index)
    inputs = kernel_inputs(LossInputs(logits, target, class_weight, None), spec)
    divisor = _divisor(inputs, spec)
    return inputs, spec, None if divisor is None else divisor + (divisor == 0)


def class_weighted_loss(
    scores: Array, labels: Array, weights: Array | None, ignore_index: int, reduction: str
) -> tuple[Any, Any]:
    problem = _class_weighted_problem("scores", scores, labels, weights, ignore_index, reduction)
    return _forward(scores, *problem)


def class_weighted_loss_grad(
    dY: Array,
    log_prob: Array,
    labels: Array,
    weights: Array | None,
    ignore_index: int,
    reduction: str,
) -> Any:
    inputs, spec, divisor = _class_weighted_problem(
        "log_prob", log_prob, labels, weights, ignore_index, reduction
    )
    if reduction == "none":
        upstream = _label("dY", dY, inputs.logits, inputs.target.shape, dense=True)
    else:
        upstream = as_scalar("dY", dY)
    return same_kind(log_prob, _backward(upstream, inputs, spec, divisor))
