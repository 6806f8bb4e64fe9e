"""The divergence from a teacher's logits, as a row loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..._kernels import backend_for, reference
from ..._kernels.contract import DivergenceRow, DivergenceSpec, LossInputs, working_dtype
from ..._kernels.tensors.loss_inputs import checked_numbers, paired_inputs
from ..base import Flags, Tensors
from .base import RowLoss


@dataclass
class Divergence(RowLoss):
    """Gives the loss and the student's entropy, and keeps the kernel's `saved`."""

    spec: DivergenceSpec
    reduction: str = "mean"

    tensor_names: ClassVar[Sequence[str]] = ("logits", "teacher", "mask", "normalizer")
    per_row: ClassVar[Flags] = (True, False)
    heads = 2
    wide_logits = True  # it is made of the logits' differences, which rounding would swamp

    @property
    def outputs(self) -> tuple[bool, ...]:
        return True, False

    def _with_weights(self, tensors: Tensors) -> LossInputs:
        logits, teacher, mask, _ = tensors
        weights = None if mask is None else mask.to(working_dtype(logits.dtype))
        return LossInputs(logits, teacher, None, weights)

    def forward(self, tensors: Tensors) -> list[Tensor]:
        inputs = paired_inputs(self._with_weights(tensors))
        out = backend_for(inputs.logits.device).divergence_forward(inputs, self.spec)
        return [self.reduce(out.divergence, tensors), out.entropy, out.saved]

    def empty_results(self, tensors: Tensors) -> list[Tensor]:
        (loss,), rows = super().empty_results(tensors), tensors[0].shape[:-1]
        saved = loss.new_empty((len(DivergenceRow._fields), math.prod(rows)))
        return [loss, loss.new_empty(rows), saved]

    def backward(
        self, tensors: Tensors, kept: Tensors, upstreams: Tensors, wanted: Flags, inplace: bool
    ) -> list[Tensor]:
        inputs = paired_inputs(self._with_weights(tensors))
        logits, rows = inputs.logits, inputs.logits.shape[:-1].numel()
        *_, saved = kept or self.forward(tensors)
        saved = checked_numbers("a saved tensor", saved, len(DivergenceRow._fields) * rows, logits)
        upstream = self.upstream_of_rows(upstreams[0], tensors)
        upstream = checked_numbers("the upstream gradient", upstream, rows, logits)
        backend = backend_for(logits.device)
        return [backend.divergence_backward(inputs, self.spec, saved, upstream, inplace=inplace)]

    def reference(self, tensors: Tensors) -> list[Tensor]:
        out = reference.differentiable_divergence(self._with_weights(tensors), self.spec)
        return [self.reduce(out.divergence, tensors), out.entropy]

    def live_rows(self, tensors: Tensors) -> Tensor | None:
        _, _, mask, _ = tensors
        return mask

    def divisor(self, tensors: Tensors) -> Tensor:
        *_, normalizer = tensors
        if normalizer is None:
            return super().divisor(tensors)
        return torch.where(self.live_row_count(tensors) == 0, 1, normalizer)

    def gradient_bound(self, tensors: Tensors, upstreams: Tensors) -> Tensor:
        # log(S / T) has no bound. float16 has room for 8 times this, so for e^1000.
        log_ratio = 128 if self.spec.kind == "reverse" else 1
        slope = abs(self.spec.student.logit_scale) / self.spec.temperature
        return upstreams[0].abs() * log_ratio * slope
