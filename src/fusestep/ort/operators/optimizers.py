"""The optimizers."""

from typing import Any

import numpy as np
from numpy import ndarray

from .. import adam
from ..arrays import as_scalar
from .registry import Node, Outputs, is_set, operator, require_shape


@operator("AdamOptimizer", on_numpy=True)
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
    fields = ("weight", "grad", "first_moment", "second_moment")
    groups: Any = [dict(zip(fields, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    names = [
        {field: f"{name}[{index}]" for field, name in zip(fields, lists, strict=True)}
        for index in range(len(groups))
    ]
    adam.update_in_place(groups, names, spec, wanted=wanted)


@operator("AdamWOptimizer", on_numpy=True)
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
    mode_1 = adam.as_flag("adam_mode", adam_mode)
    corrected = adam.as_flag("correct_bias", correct_bias)
    if not (mode_1 or corrected):
        raise ValueError("correct_bias is 0, which adam_mode 0 does not allow")
    t = adam.step_number("step", step)
    wanted = is_set("update_signal", update_signal, default=True)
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


@operator("SGDOptimizer", on_numpy=True)
def _older_sgd(node: Node, eta: ndarray, weights: ndarray, gradients: ndarray) -> Outputs:
    """Its outputs are the new weights, and the change in them."""
    require_shape("gradients", gradients, weights)
    change = -as_scalar("eta", eta).item() * gradients
    if node.wants(0):
        weights = node.reuse(weights)
        weights += change
    if node.wants(1):
        gradients = node.reuse(gradients)
        gradients[...] = change
    return weights, gradients


@operator("SGDOptimizerV2", on_numpy=True)
def _sgd(
    node: Node,
    lr: ndarray,
    weights: list[ndarray],
    gradients: list[ndarray],
    update_signal: Any = None,
) -> Outputs:
    rate = as_scalar("lr", lr).item()
    wanted = is_set("update_signal", update_signal, default=True)
    for weight, gradient in zip(weights, gradients, strict=True):
        require_shape("gradients", gradient, node.overwrite("weights", weight))
    for weight, gradient in zip(weights, gradients, strict=True) if wanted else ():
        weight -= rate * gradient
    return np.array([wanted]), weights


@operator("Adam", "ai.onnx.preview.training", on_numpy=True)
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
    count = len(tensors) // 4
    t = adam.step_number("T", T)
    lists = {
        name: [a if name == "G" else node.reuse(a) for a in tensors[i * count : (i + 1) * count]]
        for i, name in enumerate("XGVH")
    }
    spec = adam.adam_spec(as_scalar("R", R), t, alpha, beta, epsilon, 0.0, mode_1=True)
    _update_lists(lists, spec._replace(l2=norm_coefficient, bias_correction=t > 0))
    for weight in lists["X"]:
        weight *= 1 - norm_coefficient_post
    return *lists["X"], *lists["V"], *lists["H"]
