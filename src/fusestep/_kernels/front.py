"""The losses' side of the contract, for the back ends that have kernels.

It sees to empty tensors, the layout and the results' memory. A back end only says which kernel
serves a `Call`, and launches it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import reference
from .contract import (
    DivergenceOutputs,
    DivergenceRow,
    DivergenceSpec,
    ExtraGradient,
    LossInputs,
    LossOutputs,
    LossSpec,
    working_dtype,
)
from .plan import Operands, Plan, Prepare, Task, plan
from .tensors.memory import may_overlap
from .tensors.pages import buffer_like, new_buffer

_DIVERGENCE_FORWARD = Task(backward=False)
_DIVERGENCE_BACKWARD = Task(backward=True)


@dataclass(frozen=True)
class Front:
    """Its methods are those of `Backend`."""

    prepare_cross_entropy: Prepare
    prepare_divergence: Prepare
    placement: Callable[[Tensor, Tensor, Tensor | None], Hashable]  # of logits, target and output
    narrows: bool = False  # whether its kernels can write another dtype than the logits'

    def _planned(
        self,
        prepare: Prepare,
        task: Task,
        spec: Any,
        dim: int,
        inputs: LossInputs,
        inplace: bool,
        narrow: Tensor | None = None,
    ) -> tuple[Plan, LossInputs, Any]:
        """The plan, the inputs that it describes, and any output of the logits' shape."""
        logits = inputs.logits
        target = inputs.target
        out = None
        if narrow is not None and self.narrows:
            out = narrow
        elif task.writes:
            out = logits if inplace and not may_overlap(logits) else buffer_like(logits)
        found = plan(
            prepare,
            task,
            spec,
            logits.shape,
            dim,
            (logits.dtype, logits.stride()),
            (target.dtype, target.stride()),
            None if out is None else out.stride(),
            self.placement(logits, target, out),
        )
        if found is not None:
            return found, inputs, out
        copies = inputs._replace(logits=logits.contiguous(), target=target.contiguous())
        return self._planned(prepare, task, spec, dim, copies, copies.logits is not logits)

    def loss_forward(
        self,
        inputs: LossInputs,
        spec: LossSpec,
        normalizer: Tensor | None = None,
        *,
        stats: bool = False,
        log_prob: bool = False,
    ) -> LossOutputs:
        if inputs.logits.numel() == 0:
            return reference.loss_forward(inputs, spec, normalizer, stats=stats, log_prob=log_prob)
        per_row = spec.reduction == "none"
        task = Task(
            backward=False,
            per_row=per_row,
            class_weight=inputs.class_weight is not None,
            stats=stats,
            log_prob=log_prob,
            temperature=inputs.temperature is not None,
        )
        (layout, launch), inputs, out = self._planned(
            self.prepare_cross_entropy, task, spec, spec.dim, inputs, inplace=False
        )
        saved = new_buffer(inputs.logits, (3, layout.rows), working_dtype(inputs.logits.dtype))
        loss = saved.new_empty(layout.row_shape if per_row else ())
        divisor = torch.empty_like(loss) if spec.reduction == "mean" else None
        entropy = saved.new_empty(layout.row_shape) if stats else None
        argmax = saved.new_empty(layout.row_shape, dtype=torch.int64) if stats else None
        launch(Operands(*inputs, out, saved, loss, divisor, entropy, argmax, normalizer))
        return LossOutputs(loss, saved, divisor, entropy, argmax, out)

    def loss_backward(
        self,
        inputs: LossInputs,
        spec: LossSpec,
        saved: Tensor | None,
        upstream: Tensor,
        divisor: Tensor | None,
        *,
        inplace: bool = False,
        narrow: Tensor | None = None,
        extra: ExtraGradient | None = None,
    ) -> Tensor:
        if inputs.logits.numel() == 0:
            return reference.loss_backward(inputs, spec, saved, upstream, divisor)
        extra_intercept, extra_slope = extra or (None, None)
        task = Task(
            backward=True,
            per_row=upstream.numel() > 1,
            class_weight=inputs.class_weight is not None,
            log_prob=saved is None,
            extra_intercept=extra_intercept is not None,
            extra_slope=extra_slope is not None,
            temperature=inputs.temperature is not None,
        )
        (_, launch), inputs, grad = self._planned(
            self.prepare_cross_entropy, task, spec, spec.dim, inputs, inplace, narrow
        )
        launch(
            Operands(
                *inputs,
                grad,
                saved,
                upstream,
                divisor,
                extra_intercept=extra_intercept,
                extra_slope=extra_slope,
            )
        )
        return grad

    def divergence_forward(self, inputs: LossInputs, spec: DivergenceSpec) -> DivergenceOutputs:
        logits = inputs.logits
        if logits.numel() == 0:
            return reference.divergence_forward(inputs, spec)
        (layout, launch), inputs, _ = self._planned(
            self.prepare_divergence,
            _DIVERGENCE_FORWARD,
            spec,
            logits.ndim - 1,
            inputs,
            inplace=False,
        )
        saved_shape = (len(DivergenceRow._fields), layout.rows)
        saved = new_buffer(logits, saved_shape, working_dtype(logits.dtype))
        divergence = saved.new_empty(layout.row_shape)
        entropy = saved.new_empty(layout.row_shape)
        launch(Operands(*inputs, None, saved, divergence, entropy=entropy))
        return DivergenceOutputs(divergence, entropy, saved)

    def divergence_backward(
        self,
        inputs: LossInputs,
        spec: DivergenceSpec,
        saved: Tensor,
        upstream: Tensor,
        *,
        inplace: bool = False,
        narrow: Tensor | None = None,
    ) -> Tensor:
        logits = inputs.logits
        if logits.numel() == 0:
            return torch.empty_like(logits)
        (_, launch), inputs, grad = self._planned(
            self.prepare_divergence,
            _DIVERGENCE_BACKWARD,
            spec,
            logits.ndim - 1,
            inputs,
            inplace,
            narrow,
        )
        launch(Operands(*inputs, grad, saved, upstream))
        return grad
