"""The training operators as graph nodes: inputs by position, attributes by keyword."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy import ndarray

from .._kernels.adam_plan import sum_of_squares
from ..loss.arguments import check_floating
from . import adam
from . import cross_entropy as losses
from .arrays import as_numpy, as_scalar, as_tensor

MICROSOFT = "com.microsoft"
_ONNX_FLOATS = {1: torch.float32, 10: torch.float16, 11: torch.float64, 16: torch.bfloat16}
Outputs = tuple[Any, ...]


class Node(Protocol):
    """What an operator may ask of the session."""

    def wants(self, output: int) -> bool: ...

    def reuse(self, array: ndarray) -> ndarray:
        """A buffer for the array's new value: itself if it is state, or else a copy."""

    def overwrite(self, name: str, array: ndarray) -> ndarray:
        """The array itself, whoever owns it."""


class Operator(NamedTuple):
    run: Callable[..., Outputs]
    reductions: tuple[str, ...]


OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(
    name: str, domain: str = MICROSOFT, reductions: tuple[str, ...] = ("mean", "sum")
) -> Callable[[Any], Any]:
    def register(run: Callable[..., Outputs]) -> Callable[..., Outputs]:
        OPERATORS[domain, name] = Operator(run, reductions)
        return run

    return register


def _is_set(name: str, signal: ndarray | None, default: bool) -> bool:
    return default if signal is None else bool(as_scalar(name, signal))


def _cast(array: ndarray, onnx_type: int | None) -> ndarray:
    if onnx_type is None:
        return array
    if onnx_type not in _ONNX_FLOATS:
        raise ValueError(f"the output type is {onnx_type}: expected one of {sorted(_ONNX_FLOATS)}")
    return as_numpy(as_tensor("the output", array).to(_ONNX_FLOATS[onnx_type]))


def _require_shape(name: str, array: ndarray, like: ndarray) -> None:
    if array.shape != like.shape:
        raise ValueError(f"{name} has shape {list(array.shape)}: expected {list(like.shape)}")


# Losses.


@operator("SoftmaxCrossEntropy")
def _dense(node: Node, logit: ndarray, label: ndarray, *, reduction: str = "mean") -> Outputs:
    return losses.softmax_cross_entropy(logit, label, reduction=reduction)


@operator("SoftmaxCrossEntropyGrad")
def _dense_grad(
    node: Node, dY: ndarray, log_prob: ndarray, label: ndarray, *, reduction: str = "mean"
) -> Outputs:
    return (losses.softmax_cross_entropy_grad(dY, log_prob, label, reduction=reduction),)


@operator("SparseSoftmaxCrossEntropy", "")
def _sparse(
    node: Node, logit: ndarray, label: ndarray, weight: Any = None, *, reduction: str = "mean"
) -> Outputs:
    return losses.sparse_softmax_cross_entropy(logit, label, weight, reduction=reduction)


@operator("SparseSoftmaxCrossEntropyGrad", "")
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


_WITH_NONE = ("mean", "sum", "none")


def _ignored(as_input: ndarray | None, as_attribute: int) -> int:
    return as_attribute if as_input is None else int(as_scalar("ignore_index", as_input))


@operator("SoftmaxCrossEntropyLoss", "", _WITH_NONE)
@operator("SoftmaxCrossEntropyLossInternal", MICROSOFT, _WITH_NONE)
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
    return tuple(_cast(output, output_type) for output in outputs)


@operator("SoftmaxCrossEntropyLossGrad", MICROSOFT, _WITH_NONE)
@operator("SoftmaxCrossEntropyLossInternalGrad", MICROSOFT, _WITH_NONE)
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
        _require_shape("bias", bias, grad)
        grad += bias
    return (_cast(grad, output_type),)


# Optimizers.


@operator("AdamOptimizer")
def _adam(
    node: Node,
    eta: ndarray,
    step: ndarray,
    weights: ndarray,
    gradients: ndarray,
    moment_1: ndarray,
    moment_2: ndarray,
    mixed_precision_weights: Any = None,
    loss_scale: Any = None,
    grad_norm: Any = None,
    do_update: Any = None,
    *,
    alpha: float = 0.9,
    beta: float = 0.999,
    lambda_: float = 0.0,
    epsilon: float = 1e-8,
    max_norm_clip: float = 1.0,
    do_bias_correction: int = 1,
    weight_decay_mode: int = 0,
) -> Outputs:
    if node.wants(5) and mixed_precision_weights is None:
        raise ValueError("mixed_precision_weights_new needs the input mixed_precision_weights")
    weights = node.reuse(weights) if node.wants(3) else weights
    gradients = node.reuse(gradients) if node.wants(4) else gradients
    copy = node.reuse(mixed_precision_weights) if node.wants(5) else None
    outputs = adam.adam_optimizer(
        eta,
        node.reuse(step),
        weights,
        gradients,
        node.reuse(moment_1),
        node.reuse(moment_2),
        copy,
        loss_scale,
        grad_norm,
        do_update,
        alpha=alpha,
        beta=beta,
        lambda_=lambda_,
        epsilon=epsilon,
        max_norm_clip=max_norm_clip,
        do_bias_correction=do_bias_correction,
        weight_decay_mode=weight_decay_mode,
        write_weights=node.wants(3),
        write_delta=node.wants(4),
    )
    return *outputs[:3], weights, gradients, copy


def _update_lists(lists: dict[str, list[ndarray]], spec: Any, wanted: bool = True) -> None:
    """`lists` has the weights, the gradients and the two moments, under their own names."""
    if len({len(members) for members in lists.values()}) > 1:
        lengths = {name: len(members) for name, members in lists.items()}
        raise ValueError(f"the sequences have lengths {lengths}: expected one length")
    fields = ("weight", "grad", "exp_avg", "exp_avg_sq")
    groups: Any = [dict(zip(fields, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    names = [
        {field: f"{name}[{index}]" for field, name in zip(fields, lists, strict=True)}
        for index in range(len(groups))
    ]
    adam.update_in_place(groups, names, spec, wanted=wanted)


@operator("AdamWOptimizer")
def _adamw(
    node: Node,
    lr: ndarray,
    step: ndarray,
    weights: list[ndarray],
    gradients: list[ndarray],
    momentums_1: list[ndarray],
    momentums_2: list[ndarray],
    update_signal: Any = None,
    *,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.01,
    correct_bias: int = 1,
    adam_mode: int = 0,
) -> Outputs:
    mode_1, corrected = (
        adam.as_flag("adam_mode", adam_mode),
        adam.as_flag("correct_bias", correct_bias),
    )
    if not (mode_1 or corrected):
        raise ValueError("correct_bias is 0, which adam_mode 0 does not allow")
    t, wanted = adam.step_number("step", step), _is_set("update_signal", update_signal, True)
    if wanted and corrected and t < 1:
        raise ValueError(f"step is {t}, which would make the weights NaN: the first step is 1")
    decay = adam.as_float32("weight_decay", weight_decay)
    spec = adam.adam_spec(as_scalar("lr", lr), t, alpha, beta, epsilon, decay, mode_1)
    lists = {
        "weights": weights,
        "gradients": gradients,
        "momentums_1": momentums_1,
        "momentums_2": momentums_2,
    }
    for name in ("weights", "momentums_1", "momentums_2"):
        for array in lists[name]:
            node.overwrite(name, array)
    _update_lists(lists, spec._replace(bias_correction=corrected), wanted)
    return np.array([wanted]), weights, momentums_1, momentums_2


@operator("Adam", "ai.onnx.preview.training")
def _preview_adam(
    node: Node,
    R: ndarray,
    T: ndarray,
    *tensors: ndarray,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> Outputs:
    if len(tensors) % 4:
        raise ValueError(
            f"there are {len(tensors)} tensors: expected as many each of X, G, V and H"
        )
    n, t = len(tensors) // 4, adam.step_number("T", T)
    lists = {
        name: [a if name == "G" else node.reuse(a) for a in tensors[i * n : (i + 1) * n]]
        for i, name in enumerate("XGVH")
    }
    spec = adam.adam_spec(as_scalar("R", R), t, alpha, beta, epsilon, 0.0, mode_1=True)
    _update_lists(lists, spec._replace(l2=norm_coefficient, bias_correction=t > 0))
    for weight in lists["X"]:
        weight *= 1 - norm_coefficient_post
    return *lists["X"], *lists["V"], *lists["H"]


# Gradient control.


def _accumulate(total: ndarray, value: ndarray, keep: bool = True) -> None:
    _require_shape("value", value, total)
    wide = np.float64 if total.dtype == np.float64 else np.float32
    total[...] = total.astype(wide) + value.astype(wide) if keep else value


@operator("InPlaceAccumulator")
def _accumulator(
    node: Node, old_sum: ndarray, value: ndarray, update_signal: Any = None
) -> Outputs:
    total = node.reuse(old_sum)
    if _is_set("update_signal", update_signal, True):
        _accumulate(total, value)
    return (total,)


@operator("InPlaceAccumulatorV2")
def _accumulator_v2(node: Node, buffer: ndarray, value: ndarray, overwrite: Any = None) -> Outputs:
    _accumulate(node.overwrite("buffer", buffer), value, not _is_set("overwrite", overwrite, False))
    return np.array([True]), buffer


@operator("ZeroGradient")
def _zero_gradient(node: Node, old_gradient: ndarray, reset_signal: Any) -> Outputs:
    zeroed = node.reuse(old_gradient)
    zeroed[...] = 0
    return (zeroed,)


def _norm(arrays: list[ndarray]) -> torch.Tensor:
    tensors = [as_tensor(f"x{index}", array) for index, array in enumerate(arrays)]
    for index, tensor in enumerate(tensors):
        check_floating(f"x{index}", tensor)
    return sum_of_squares(tensors).sqrt() if tensors else torch.zeros(())


@operator("ReduceAllL2")
def _reduce_all_l2(node: Node, x0: ndarray, *others: ndarray) -> Outputs:
    # float16's range is too small for the norm of scaled gradients.
    return (
        _norm([x0, *others]).numpy().astype(np.float64 if x0.dtype == np.float64 else np.float32),
    )


@operator("InplaceClipGradNorm")
def _clip(
    node: Node, gradients: list[ndarray], *, max_norm: float = 1.0, norm_type: str = "fro"
) -> Outputs:
    if norm_type != "fro":
        raise ValueError(f"norm_type is {norm_type!r}: expected 'fro'")
    factor = (max_norm / (_norm(gradients) + 1e-6)).clamp(max=1)
    clipped = [node.reuse(gradient) for gradient in gradients]
    for gradient in clipped:
        gradient[...] = as_numpy(as_tensor("gradients", gradient) * factor.item())
    return (clipped,)


@operator("IsAllFinite")
def _is_all_finite(
    node: Node, *arrays: ndarray, isinf_only: int = 0, isnan_only: int = 0
) -> Outputs:
    if isinf_only and isnan_only:
        raise ValueError("isinf_only and isnan_only are both set: expected one at most")
    is_bad = np.isinf if isinf_only else np.isnan if isnan_only else lambda x: ~np.isfinite(x)
    return (np.array(not any(is_bad(array).any() for array in arrays)),)


@operator("MixedPrecisionScale")
def _mixed_precision_scale(
    node: Node, scale: ndarray, *arrays: ndarray, to: int, fuse_outputs: int = 0
) -> Outputs:
    factor = as_scalar("scale", scale).float()
    scaled = [_cast(as_numpy(as_tensor("x", x).float() * factor), to) for x in arrays]
    return (np.concatenate([x.ravel() for x in scaled]),) if fuse_outputs else tuple(scaled)


@operator("ReluGrad")
def _relu_grad(node: Node, dY: ndarray, X: ndarray) -> Outputs:
    """Not a loss or an optimizer, but in the graphs that ONNX Runtime builds for a plain MLP."""
    _require_shape("dY", dY, X)
    return (np.where(X > 0, dY, np.zeros_like(dY)),)
