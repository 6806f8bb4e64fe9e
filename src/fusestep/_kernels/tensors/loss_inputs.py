"""The last check of a loss's tensors, made at every call of a kernel."""

import functools
import math

import torch
from torch import Tensor

from ..contract import FLOAT_DTYPES, LossInputs, LossSpec, row_shape, working_dtype
from .memory import readable


def kernel_inputs(inputs: LossInputs, spec: LossSpec) -> LossInputs:
    """Safe to read by address. A trace or a backward pass may get others than were checked."""
    logits, target, class_weight, row_weight, temperature = inputs
    shape = logits.shape
    target_dtype = target.dtype
    rows = _rows_of_fitting(spec.dim, shape, logits.dtype, target.shape, target_dtype)
    if target.device != logits.device:
        raise _changed("input or target")
    if class_weight is not None:
        classes = spec.total_classes or shape[spec.dim]
        class_weight = checked_numbers("weight", class_weight, classes, logits)
    if row_weight is not None:
        row_weight = checked_numbers("sample_weight", row_weight, rows, logits)
    if temperature is not None:
        temperature = checked_numbers("temperature", temperature, rows, logits)
    return LossInputs(
        readable("input", logits, strided=True),
        readable("target", target, strided=target_dtype is not torch.int64),
        class_weight,
        row_weight,
        temperature,
    )


@functools.lru_cache(maxsize=1024)
def _rows_of_fitting(
    dim: int,
    shape: torch.Size,
    dtype: torch.dtype,
    target_shape: torch.Size,
    target_dtype: torch.dtype,
) -> int:
    """The number of rows of the logits, if the target fits them."""
    if len(shape) <= dim or dtype not in FLOAT_DTYPES:
        raise _changed("input")
    rows = math.prod(row_shape(shape, dim))
    are_labels = target_dtype is torch.int64 and target_shape.numel() == rows
    if not are_labels and not (target_dtype in FLOAT_DTYPES and target_shape == shape):
        raise _changed("input or target")
    return rows


def paired_inputs(inputs: LossInputs) -> LossInputs:
    """The same for a divergence, whose target is the teacher's logits."""
    if not inputs.target.is_floating_point():
        raise _changed("teacher_input")
    return kernel_inputs(inputs, LossSpec(max(inputs.logits.ndim - 1, 0)))


def row_count(inputs: LossInputs, spec: LossSpec) -> int:
    if inputs.target.dtype is torch.int64:
        return inputs.target.numel()
    return math.prod(row_shape(inputs.logits.shape, spec.dim))


def holds_numbers(tensor: Tensor, count: int, logits: Tensor) -> bool:
    real = working_dtype(logits.dtype)
    return tensor.numel() == count and tensor.dtype is real and tensor.device == logits.device


def checked_numbers(name: str, tensor: Tensor, count: int, logits: Tensor) -> Tensor:
    """Contiguous, and in the logits' working dtype."""
    if not holds_numbers(tensor, count, logits):
        raise _changed(f"input or {name}")
    return readable(name, tensor)


def _changed(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} has changed its shape, dtype or device since the loss checked it: "
        "through `.data`, a saved-tensor hook or a trace"
    )
