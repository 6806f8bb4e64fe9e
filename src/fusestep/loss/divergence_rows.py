"""The divergence as autograd and the chunk driver see it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._kernels import backend_for, reference
from .._kernels.contract import (
    DivergenceOutputs,
    DivergenceRow,
    DivergenceSpec,
    LossInputs,
    working_dtype,
)
from .._kernels.tensors.loss_inputs import checked_numbers, paired_inputs
from .autograd import Flags, released
from .linear.driver import RowLoss
from .modes import Tensors
from .row_weights import reduced


@dataclass
class Divergence(RowLoss):
    """Takes (logits, the teacher's, mask, normalizer). Gives the loss and the student's entropy."""

    spec: DivergenceSpec
    reduce: str

    heads, per_row = 2, (True, False)
    wide_logits = True  # it is made of the logits' differences, which rounding would swamp

    @property
    def outputs(self) -> tuple[bool, ...]:
        return True, False

    @property
    def reduction(self) -> str:
        return self.reduce

    def _with_weights(self, tensors: Tensors) -> LossInputs:
        logits, teacher, mask, _ = tensors
        weights = None if mask is None else mask.to(working_dtype(logits.dtype))
        return LossInputs(logits, teacher, None, weights)

    def _outputs(self, out: DivergenceOutputs, tensors: Tensors) -> list[Tensor]:
        divisor = self.divisor(tensors) if self.reduce == "mean" else None
        return [reduced(out.divergence, self.reduce, divisor), out.entropy]

    def forward(self, tensors: Tensors) -> list[Tensor]:
        inputs = paired_inputs(self._with_weights(tensors))
        out = backend_for(inputs.logits.device).divergence_forward(inputs, self.spec)
        return [*self._outputs(out, tensors), out.saved]

    def empty_results(self, tensors: Tensors) -> list[Tensor]:
        logits, rows = tensors[0], tensors[0].shape[:-1]
        saved = (len(DivergenceRow._fields), math.prod(rows))
        shapes = [rows if self.reduce == "none" else (), rows, saved]
        return [logits.new_empty(shape, dtype=working_dtype(logits.dtype)) for shape in shapes]

    def backward(
        self, tensors: Tensors, kept: Tensors, upstreams: Tensors, wanted: Flags, inplace: bool
    ) -> list[Tensor]:
        inputs = paired_inputs(self._with_weights(tensors))
        logits, rows = inputs.logits, inputs.logits.shape[:-1]
        saved, count = (kept or self.forward(tensors))[-1], rows.numel()
        saved = checked_numbers("a saved tensor", saved, len(DivergenceRow._fields) * count, logits)
        upstream = upstreams[0] / self.divisor(tensors) if self.reduce == "mean" else upstreams[0]
        upstream = checked_numbers("the upstream gradient", upstream.expand(rows), count, logits)
        backend = backend_for(logits.device)
        grad = backend.divergence_backward(inputs, self.spec, saved, upstream, inplace=inplace)
        return [released(grad, logits)]

    def reference(self, tensors: Tensors) -> list[Tensor]:
        out = reference.divergence_forward(self._with_weights(tensors), self.spec)
        return self._outputs(out, tensors)

    def unreduced(self) -> "Divergence":
        return replace(self, reduce="none")

    def live_rows(self, tensors: Tensors) -> Tensor | None:
        return tensors[2]

    def divisor(self, tensors: Tensors) -> Tensor:
        """1 if no row counts, so that the mean is then 0."""
        logits, _, mask, normalizer = tensors
        real = working_dtype(logits.dtype)
        if mask is None:
            count = logits.new_full((), math.prod(logits.shape[:-1]), dtype=real)
        else:
            count = mask.sum().to(logits.device, real, non_blocking=mask.is_cpu)
        return torch.where(count == 0, 1, count if normalizer is None else normalizer)

    def gradient_bound(self, tensors: Tensors, upstreams: Tensors) -> Tensor:
        # log(S / T) has no bound. float16 has room for 8 times this, so for e^1000.
        pull = 128 if self.spec.kind == "reverse" else 1
        return (
            upstreams[0].abs() * pull * abs(self.spec.student.logit_scale) / self.spec.temperature
        )
