"""AdamOptimizer, with the semantics of ONNX Runtime's CUDA kernel on every device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels.contract import HALF_DTYPES, AdamSpec
from .._kernels.tensors import memory
from .._kernels.transfers import is_capturing
from .._kernels.updates.checks import checked_updates
from .._kernels.updates.columns import Column
from .._kernels.updates.launches import launches
from .arrays import Array, as_scalar, as_tensor, require_writable, writable_tensors

_NAMES = {
    "weight": "weights",
    "grad": "gradients",
    "first_moment": "moment_1",
    "second_moment": "moment_2",
    "rounded": "mixed_precision_weights",
}


class AdamOutputs(NamedTuple):
    """The arguments themselves, updated; None for those that were not written."""

    step_new: Any
    moment_1_new: Any
    moment_2_new: Any
    weights_new: Any
    gradients_new: Any
    mixed_precision_weights_new: Any


def as_float32(name: str, value: float) -> float:
    """Attributes are float32. It matters: 1 - float32(0.999) is 1.3e-5 away from 0.001."""
    if not 0 <= value < np.inf:
        raise ValueError(f"{name} is {value}: expected a finite number, at least 0")
    return float(np.float32(value))


def as_flag(name: str, value: int) -> bool:
    if value not in (0, 1):
        raise ValueError(f"{name} is {value!r}: expected 0 or 1")
    return bool(value)


def step_number(name: str, step: Any) -> int:
    tensor = as_scalar(name, step)
    if tensor.dtype is not torch.int64:
        raise TypeError(f"{name} has dtype {tensor.dtype}: expected int64")
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on {tensor.device}: expected it on the host")
    return int(tensor)


def adam_spec(
    eta: Tensor, step: int, alpha: float, beta: float, epsilon: float, decay: float, mode_1: bool
) -> AdamSpec:
    return AdamSpec(
        lr=eta.float(),
        beta1=as_float32("alpha", alpha),
        beta2=as_float32("beta", beta),
        eps=as_float32("epsilon", epsilon),
        weight_decay=decay,
        raw_eps=mode_1,
        decay_after=mode_1,
        step=step,
    )


def update_in_place(
    groups: Sequence[dict[str, Array]],
    names: Sequence[dict[str, str]],
    spec: AdamSpec,
    grad_factor: Tensor | None = None,
    wanted: bool = True,
) -> None:
    """The groups have the same fields of `UpdateTensors`. They are checked, `wanted` or not."""
    if is_capturing():
        raise RuntimeError(
            "ONNX Runtime's Adam counts its steps on the host, so a CUDA graph would repeat this "
            "one at every replay: step outside the capture"
        )
    if not groups:
        return
    only_read = set() if spec.write_weight else {"weight", "rounded"}
    only_read |= set() if spec.write_delta else {"grad"}
    written = {
        name[field]: array
        for group, name in zip(groups, names, strict=True)
        for field, array in group.items()
        if field not in only_read
    }
    with writable_tensors(written) as views:
        tensors = [
            {
                f: views[name[f]] if name[f] in views else as_tensor(name[f], a)
                for f, a in group.items()
            }
            for group, name in zip(groups, names, strict=True)
        ]
        for group, name in zip(tensors, names, strict=True):
            _check_dtypes(group, name)
            if spec.write_delta:
                memory.require_writable(name["grad"], group["grad"])
        memory.require_disjoint(
            (name[field], tensor)
            for group, name in zip(tensors, names, strict=True)
            for field, tensor in group.items()
        )
        columns = {role: Column.of([group[role] for group in tensors]) for role in groups[0]}
        checked = checked_updates(columns, lambda role, row: names[row][role])
        only_reads = () if spec.write_delta else ("grad",)
        for updates in checked if wanted else ():
            for launch in launches(updates, grad_factor, only_reads=only_reads):
                launch.backend.adam(launch.batch, spec, launch.grad_factor, launch.skip)


def _check_dtypes(group: dict[str, Tensor], name: dict[str, str]) -> None:
    allowed = {
        "weight": (torch.float32, torch.float64),
        "second_moment": (group["first_moment"].dtype,),
        "rounded": HALF_DTYPES,
    }
    for field, dtypes in allowed.items():
        if field in group and group[field].dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise TypeError(f"{name[field]} has dtype {group[field].dtype}: expected {expected}")


def _grad_factor(loss_scale: Any, grad_norm: Any, max_norm_clip: float) -> Tensor | None:
    if loss_scale is None and grad_norm is None:
        return None
    divisor = as_scalar("loss_scale", 1.0 if loss_scale is None else loss_scale).float()
    if grad_norm is not None:
        norm = as_scalar("grad_norm", grad_norm).float()
        divisor = torch.where(norm > divisor * max_norm_clip, norm / max_norm_clip, divisor)
    return divisor.double().reciprocal()


def adam_optimizer(
    eta: Array | float,
    step: Array | int,
    weights: Array,
    gradients: Array,
    moment_1: Array,
    moment_2: Array,
    mixed_precision_weights: Array | None = None,
    loss_scale: Array | float | None = None,
    grad_norm: Array | float | None = None,
    do_update: Array | bool | None = None,
    *,
    alpha: float = 0.9,
    beta: float = 0.999,
    lambda_: float = 0.0,
    epsilon: float = 1e-8,
    max_norm_clip: float = 1.0,
    do_bias_correction: int = 1,
    weight_decay_mode: int = 0,
    write_weights: bool = True,
    write_delta: bool = False,
) -> AdamOutputs:
    """One step, in place and in one pass. docs/onnxruntime_operators.md has the formulas.

    Args:
        step: The number of this step; the first is 1. An int64 array on the host is advanced in
            place. For a plain number, the next is in the result.
        grad_norm: The norm of the gradients, still scaled. Nothing is clipped without it.
        do_update: If false, nothing changes. Overflow is not detected here: this is how to skip.
        write_weights: Update `weights`, and `mixed_precision_weights` if given.
        write_delta: Store the change of the weights over `gradients`.

    Examples:
        >>> w, m, v = np.ones(2, "f"), np.zeros(2, "f"), np.zeros(2, "f")
        >>> adam_optimizer(0.5, 1, w, np.array([3, -4], "f"), m, v).step_new, w.round(4).tolist()
        (2, [0.5, 1.5])
    """
    t = step_number("step", step)
    counts_in_place = isinstance(step, np.ndarray | Tensor)
    if counts_in_place:
        require_writable("step", step)
    if as_float32("max_norm_clip", max_norm_clip) == 0:
        raise ValueError(f"max_norm_clip is {max_norm_clip}: expected a number above 0")
    decay = as_float32("lambda", lambda_)
    mode_1 = as_flag("weight_decay_mode", weight_decay_mode)
    spec = adam_spec(as_scalar("eta", eta), t, alpha, beta, epsilon, decay, mode_1)._replace(
        bias_correction=as_flag("do_bias_correction", do_bias_correction) and t > 0,
        write_weight=write_weights,
        write_delta=write_delta,
    )
    wanted = do_update is None or bool(as_scalar("do_update", do_update))
    group = {
        "weight": weights,
        "grad": gradients,
        "first_moment": moment_1,
        "second_moment": moment_2,
    }
    if mixed_precision_weights is not None:
        group["rounded"] = mixed_precision_weights
    factor = _grad_factor(loss_scale, grad_norm, as_float32("max_norm_clip", max_norm_clip))
    update_in_place([group], [_NAMES], spec, factor, wanted)
    if wanted:
        step += 1  # in place, for an array
    return AdamOutputs(
        step,
        moment_1,
        moment_2,
        weights if write_weights else None,
        gradients if write_delta else None,
        mixed_precision_weights if write_weights else None,
    )
