"""The loss on plain tensors, as an `autograd.Function`: half the cost of a custom op."""

from typing import Any

import torch
from torch import Tensor

from .._kernels import backend_for
from .._kernels.contract import LossInputs, LossOutputs, LossSpec, Plans
from .._kernels.watch import InputsWatch
from . import ops
from .gradient import backward_by_autograd, backward_by_kernel, needs_autograd, overwritten
from .modes import intercepted, tracing


class EagerLoss:
    """Made from inputs that are ready for the kernels, and good for any that its watch admits."""

    def __init__(self, inputs: LossInputs, spec: LossSpec, stats: bool, inplace: bool) -> None:
        self.spec, self.stats, self.inplace = spec, stats, inplace
        self.device = inputs.logits.device
        self.watch = InputsWatch(inputs)
        self.plans: Plans = {}

    def __call__(self, inputs: LossInputs, normalizer: Tensor | None) -> LossOutputs:
        if not (inputs.logits.requires_grad and torch.is_grad_enabled()):
            return self.forward(inputs, normalizer)
        results: list[LossOutputs] = []
        _apply(inputs.logits, (self, inputs, normalizer, results))
        return results[0]

    def forward(self, inputs: LossInputs, normalizer: Tensor | None) -> LossOutputs:
        return backend_for(self.device).loss_forward(
            inputs, self.spec, normalizer, stats=self.stats, plans=self.plans
        )


class _FusedLoss(torch.autograd.Function):
    """All but the logits and the loss travel in a tuple, since `apply` charges for each tensor."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: tuple[Any, ...]) -> Tensor:
        loss, inputs, normalizer, results = call
        outputs = loss.forward(inputs, normalizer)
        ctx.loss = loss
        ctx.save_for_backward(outputs.saved, outputs.divisor, *inputs)
        results.append(outputs)
        return outputs.loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        loss, (saved, divisor, *inputs) = ctx.loss, ctx.saved_tensors
        if needs_autograd(upstream):
            return backward_by_autograd(LossInputs(*inputs), loss.spec, divisor, upstream), None
        if (
            not tracing()
            and loss.watch.admits(inputs)
            and type(upstream) is Tensor
            and upstream.is_contiguous()
            and upstream.data_ptr()  # a lazy zero has none
            and not upstream.is_neg()
            and saved.is_contiguous()
        ):
            grad = backend_for(loss.device).loss_backward(
                LossInputs(*inputs),
                loss.spec,
                saved,
                upstream,
                divisor,
                inplace=loss.inplace,
                plans=loss.plans,
            )
            return overwritten(grad) if grad is inputs[0] else grad, None
        if intercepted(upstream):
            return ops.backward_op(*inputs, saved, upstream, divisor, *loss.spec), None
        arguments = LossInputs(*inputs), loss.spec, saved, upstream, divisor
        return backward_by_kernel(*arguments, loss.inplace), None


# torch wraps both passes in Python, for transforms and options that never come this way.
_apply = super(torch.autograd.Function, _FusedLoss).apply
_FusedLoss._backward_cls.apply = _FusedLoss.backward
