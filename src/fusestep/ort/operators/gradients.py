"""Operators that accumulate, check, scale and clip gradients."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray

from ..._kernels.updates.norm import sum_of_squares
from ...loss.calls.arguments import check_floating
from ..arrays import as_numpy, as_scalar, as_tensor
from .registry import Node, Outputs, cast_to, is_set, operator, require_shape


def _accumulate(total: ndarray, value: ndarray, keep: bool = True) -> None:
    require_shape("value", value, total)
    wide = np.float64 if total.dtype == np.float64 else np.float32
    if keep:
        np.add(total, value, out=total, dtype=wide, casting="unsafe")
    else:
        total[...] = value


@operator("InPlaceAccumulator", on_numpy=True)
def _accumulator(
    node: Node, old_sum: ndarray, value: ndarray, update_signal: Any = None
) -> Outputs:
    total = node.reuse(old_sum)
    if is_set("update_signal", update_signal, default=True):
        _accumulate(total, value)
    return (total,)


@operator("InPlaceAccumulatorV2", on_numpy=True)
def _accumulator_v2(node: Node, buffer: ndarray, value: ndarray, overwrite: Any = None) -> Outputs:
    total = node.overwrite("buffer", buffer)
    _accumulate(total, value, keep=not is_set("overwrite", overwrite, default=False))
    return np.array([True]), buffer


@operator("ZeroGradient", on_numpy=True)
def _zero_gradient(node: Node, old_gradient: ndarray, reset_signal: Any) -> Outputs:
    zeroed = node.reuse(old_gradient)
    zeroed[...] = 0
    return (zeroed,)


@operator("Group", on_numpy=True)
def _group(node: Node, *awaited: Any) -> Outputs:
    """It only puts nodes in order."""
    return (np.array([True]),)


@operator("PassThrough", on_numpy=True)
def _pass_through(node: Node, *arrays: ndarray) -> Outputs:
    return arrays


def _norm(arrays: list[ndarray]) -> torch.Tensor:
    tensors = [as_tensor(f"x{index}", array) for index, array in enumerate(arrays)]
    for index, tensor in enumerate(tensors):
        check_floating(f"x{index}", tensor)
    return sum_of_squares(tensors).sqrt() if tensors else torch.zeros(())


@operator("ReduceAllL2", on_numpy=True)
def _reduce_all_l2(node: Node, x0: ndarray, *others: ndarray) -> Outputs:
    # float16's range is too small for the norm of scaled gradients.
    wide = np.float64 if x0.dtype == np.float64 else np.float32
    return (_norm([x0, *others]).numpy().astype(wide),)


@operator("InplaceClipGradNorm", on_numpy=True)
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


@operator("IsAllFinite", on_numpy=True)
def _is_all_finite(
    node: Node, *arrays: ndarray, isinf_only: int = 0, isnan_only: int = 0
) -> Outputs:
    if isinf_only and isnan_only:
        raise ValueError("isinf_only and isnan_only are both set: expected one at most")
    if isinf_only:
        is_good = not any(np.isinf(array).any() for array in arrays)
    elif isnan_only:
        is_good = not any(np.isnan(array).any() for array in arrays)
    else:
        is_good = all(np.isfinite(array).all() for array in arrays)
    return (np.array(is_good),)


@operator("MixedPrecisionScale", on_numpy=True)
def _mixed_precision_scale(
    node: Node, scale: ndarray, *arrays: ndarray, to: int, fuse_outputs: int = 0
) -> Outputs:
    factor = as_scalar("scale", scale).float()
    scaled = [cast_to(as_numpy(as_tensor("x", x).float() * factor), to) for x in arrays]
    return (np.concatenate([x.ravel() for x in scaled]),) if fuse_outputs else tuple(scaled)
