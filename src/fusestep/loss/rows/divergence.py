"""The divergence from a teacher's logits, as a row loss."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels import backend_for, reference
from ..._kernels.contract import DivergenceRow, DivergenceSpec, LossInputs, working_dtype
from ..._kernels.tensors.loss_inputs import checked_numbers, paired_inputs
from ..autograd.base import Tensors
from .base import Room, RowLoss


class DivergenceTensors(NamedTuple):
    logits: Tensor
    teacher: Tensor
    live: Tensor | None = None
    normalizer: Tensor | None = None
    target: Tensor | None = None  # For `Mixed`. It ignores the rows that are not live.


def _inputs(tensors: DivergenceTensors) -> LossInputs:
    live = tensors.live
    weights = None if live is None else live.to(working_dtype(tensors.logits.dtype))
    return LossInputs(tensors.logits, tensors.teacher, row_weight=weights)


@dataclass
class Divergence(RowLoss):
    """Gives the loss and the student's entropy, and keeps the kernel's `saved`."""

    spec: DivergenceSpec
    reduction: str = "mean"

    record = DivergenceTensors
    shared = ("normalizer",)
    heads = 2
    wide_logits = True  # It is made of the logits' differences, which rounding would swamp.

    @property
    def outputs(self) -> tuple[bool, ...]:
        return True, False

    def forward(self, tensors: Any) -> list[Tensor]:
        inputs = paired_inputs(_inputs(tensors))
        out = backend_for(inputs.logits.device).divergence_forward(inputs, self.spec)
        return [self.reduce(out.divergence, tensors), out.entropy, out.saved]

    def empty_results(self, tensors: Any) -> list[Tensor]:
        (loss,) = super().empty_results(tensors)
        rows = tensors.logits.shape[:-1]
        saved = loss.new_empty((len(DivergenceRow._fields), math.prod(rows)))
        return [loss, loss.new_empty(rows), saved]

    def gradient(self, tensors: Any, kept: Tensors, upstreams: Tensors, room: Room) -> Tensor:
        inputs = paired_inputs(_inputs(tensors))
        logits = inputs.logits
        rows = logits.shape[:-1].numel()
        *_, saved = kept or self.forward(tensors)
        saved = checked_numbers("a saved tensor", saved, len(DivergenceRow._fields) * rows, logits)
        upstream = self.upstream_of_rows(upstreams[0], tensors)
        upstream = checked_numbers("the upstream gradient", upstream, rows, logits)
        return backend_for(logits.device).divergence_backward(
            inputs, self.spec, saved, upstream, inplace=room.inplace, narrow=room.narrow
        )

    def reference(self, tensors: Any) -> list[Tensor]:
        out = reference.differentiable_divergence(_inputs(tensors), self.spec)
        return [self.reduce(out.divergence, tensors), out.entropy]

    def live_rows(self, tensors: Any) -> Tensor | None:
        return tensors.live

    def divisor(self, tensors: Any) -> Tensor:
        if tensors.normalizer is None:
            return super().divisor(tensors)
        return torch.where(self.live_row_count(tensors) == 0, 1, tensors.normalizer)

    def gradient_bound(self, tensors: Any, upstreams: Tensors) -> Tensor:
        slope = abs(self.spec.student.logit_scale) / self.spec.temperature
        return upstreams[0].abs() * slope

    def found_bound(self, results: Tensors, upstreams: Tensors) -> Tensor | None:
        """log(S / T) has no bound, but the sum of S |log(S / T)| is under KL(S, T) + 1."""
        if self.spec.kind != "reverse":
            return None
        return self.gradient_bound(None, upstreams) * (2 * results[0] + 1)
