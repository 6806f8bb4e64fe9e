"""The last check of a loss's tensors, made at every call of a kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..contract import FLOAT_DTYPES, LossInputs, LossSpec, row_shape, working_dtype
from .memory import readable


def kernel_inputs(tensors: Sequence[Any], spec: LossSpec) -> LossInputs:
    """Safe to read by address. A trace or a backward pass may get others than were checked."""
    logits, target, class_weight, row_weight = tensors[:4]
    shape, dense = logits.shape, target.dtype in FLOAT_DTYPES
    if len(shape) <= spec.dim or logits.dtype not in FLOAT_DTYPES:
        raise _changed("input")
    rows = row_count(logits, spec)
    fits = (
        target.shape == shape if dense else target.numel() == rows and target.dtype is torch.int64
    )
    if not fits or target.device != logits.device:
        raise _changed("input or target")
    if class_weight is not None:
        class_weight = checked_numbers(
            "weight", class_weight, spec.total_classes or shape[spec.dim], logits
        )
    return LossInputs(
        readable("input", logits, strided=True),
        readable("target", target, strided=dense),
        class_weight,
        None if row_weight is None else checked_numbers("sample_weight", row_weight, rows, logits),
    )


def paired_inputs(inputs: LossInputs) -> LossInputs:
    """The same for a divergence, whose target is the teacher's logits."""
    if not inputs.target.is_floating_point():
        raise _changed("teacher_input")
    return kernel_inputs(inputs, LossSpec(max(inputs.logits.ndim - 1, 0)))


def row_count(logits: Tensor, spec: LossSpec) -> int:
    classes = logits.shape[spec.dim]
    return logits.numel() // classes if classes else math.prod(row_shape(logits.shape, spec.dim))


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
