"""What follows from the options, shapes, strides and dtypes of a loss call, worked out once."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .contract import LossInputs
from .tensors.layout import Layout, merged_layout


class Task(NamedTuple):
    """Which of a loss's kernels is to run, and what it reads and writes beside the logits."""

    backward: bool
    per_row: bool = True  # the loss, or its upstream gradient, has a number for each row
    class_weight: bool = False
    stats: bool = False
    log_prob: bool = False  # forward writes it, and backward starts from it
    extra_intercept: bool = False  # backward has these parts of an `ExtraGradient`
    extra_slope: bool = False
    temperature: bool = False

    @property
    def writes(self) -> bool:
        """Whether it writes something of the logits' shape."""
        return self.backward or self.log_prob


class Call(NamedTuple):
    """A call of a kernel, without its values."""

    task: Task
    spec: Any  # a `LossSpec`, or a `DivergenceSpec` whose dense target is the teacher
    layout: Layout
    logits_dtype: torch.dtype
    target_dtype: torch.dtype
    placement: Any  # what the back end wants to know of the addresses

    @property
    def dense(self) -> bool:
        return self.target_dtype is not torch.int64


class Operands(NamedTuple):
    """Every tensor that a loss's kernel may take. The first five are `LossInputs`."""

    logits: Tensor
    target: Tensor
    class_weight: Tensor | None
    row_weight: Tensor | None
    temperature: Tensor | None
    # Which of the rest are there, and which are None, follows from the `Call`.
    out: Any  # the gradient, or log_prob
    saved: Any
    loss: Any  # forward's result, or backward's upstream gradient
    divisor: Any = None
    entropy: Any = None
    argmax: Any = None
    normalizer: Any = None
    extra_intercept: Any = None
    extra_slope: Any = None

    @property
    def inputs(self) -> LossInputs:
        return LossInputs._make(self[: len(LossInputs._fields)])


Launcher = Callable[[Operands], None]
Prepare = Callable[[Call], Launcher]  # a back end's choice of kernel, and of that one's settings
Form = tuple[torch.dtype, tuple[int, ...]]  # a tensor's dtype and strides


class Plan(NamedTuple):
    layout: Layout
    launch: Launcher


@functools.lru_cache(maxsize=1024)
def plan(
    prepare: Prepare,
    task: Task,
    spec: Any,
    shape: torch.Size,
    dim: int,
    logits: Form,
    target: Form,
    out_strides: tuple[int, ...] | None,
    placement: Hashable,
) -> Plan | None:
    """None if the strides leave more row axes than a kernel walks."""
    logits_dtype, logits_strides = logits
    target_dtype, target_strides = target
    dense_strides = None if target_dtype is torch.int64 else target_strides
    layout = merged_layout(shape, dim, logits_strides, dense_strides, out_strides)
    if layout is None:
        return None
    return Plan(layout, prepare(Call(task, spec, layout, logits_dtype, target_dtype, placement)))
