"""Cross-entropy as a row loss."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._kernels import backend_for, reference
from ..._kernels.contract import LossInputs, LossOutputs, row_shape, working_dtype
from ..._kernels.tensors.loss_inputs import checked_numbers, holds_numbers, kernel_inputs, row_count
from ..base import Flags, Tensors
from .labelled import LabelledLoss
from .weights import mean_divisor


@dataclass
class CrossEntropy(LabelledLoss):
    """Gives the loss, and with `stats` the fields of `LossStats`.

    It keeps the kernel's `saved` and, for a mean, its `divisor`.
    """

    stats: bool = False

    tensor_names = (*LossInputs._fields, "normalizer")
    per_row = (True, False, True, False)

    @property
    def outputs(self) -> tuple[bool, ...]:
        return (True, False, False, False) if self.stats else (True,)

    @property
    def covers_all_rows(self) -> bool:
        return self.stats

    def forward(self, tensors: Tensors) -> list[Tensor]:
        inputs, normalizer = kernel_inputs(tensors, self.spec), tensors[-1]
        if normalizer is not None:
            normalizer = checked_numbers("normalizer", normalizer, 1, inputs.logits)
        out = self.softmax(inputs, self.spec, normalizer, self.stats)
        outputs = [out.loss, *_stats_of(out)] if self.stats else [out.loss]
        kept = [out.saved] if out.divisor is None else [out.saved, out.divisor]
        return outputs + kept

    def empty_results(self, tensors: Tensors) -> list[Tensor]:
        logits = tensors[0]
        rows, real = row_shape(logits.shape, self.spec.dim), working_dtype(logits.dtype)
        results = [logits.new_empty(rows if self.reduction == "none" else (), dtype=real)]
        if self.stats:
            results += [logits.new_empty(rows, dtype=dtype) for dtype in (real, real, torch.int64)]
        results.append(logits.new_empty((3, math.prod(rows)), dtype=real))
        if self.reduction == "mean":
            results.append(logits.new_empty((), dtype=real))
        return results

    def backward(
        self, tensors: Tensors, kept: Tensors, upstreams: Tensors, wanted: Flags, inplace: bool
    ) -> list[Tensor]:
        spec = self.spec
        inputs = kernel_inputs(tensors, spec)
        logits, rows = inputs.logits, row_count(inputs, spec)
        if not (kept and holds_numbers(kept[0], 3 * rows, logits)):
            _, *kept = replace(self, stats=False).forward(tensors)
        saved, divisor = kept if spec.reduction == "mean" else (*kept, None)
        count = rows if spec.reduction == "none" else 1
        upstream = checked_numbers("the upstream gradient", upstreams[0], count, logits)
        backend = backend_for(logits.device)
        return [backend.loss_backward(inputs, spec, saved, upstream, divisor, inplace=inplace)]

    def reference(self, tensors: Tensors) -> list[Tensor]:
        *inputs, normalizer = tensors
        loss = reference.differentiable_loss(LossInputs(*inputs), self.spec, normalizer)
        if not self.stats:
            return [loss]
        with torch.no_grad():
            out = reference.loss_forward(LossInputs(*inputs), self.spec, stats=True)
            return [loss, *_stats_of(out)]

    def divisor(self, tensors: Tensors) -> Tensor:
        *inputs, normalizer = tensors
        return mean_divisor(LossInputs(*inputs), self.spec) if normalizer is None else normalizer

    def gradient_bound(self, tensors: Tensors, upstreams: Tensors) -> Tensor:
        (_, target, class_weight, row_weight, _), upstream = tensors, upstreams[0]
        factors = upstream if row_weight is None else upstream * row_weight
        mass: Any = 1.0 if class_weight is None else class_weight.abs().max()
        if target.is_floating_point():
            mass = mass * target.sum(-1, dtype=upstream.dtype).abs().clamp(min=1)
        return factors.abs() * abs(self.spec.logit_scale) * (mass + 128 * self.spec.z_loss)


def _stats_of(out: LossOutputs) -> list[Tensor]:
    assert out.entropy is not None and out.argmax is not None
    top, sumexp_m1, _ = out.saved
    logsumexp = (top + sumexp_m1.log1p()).view(out.entropy.shape)
    return [logsumexp.detach(), out.entropy.detach(), out.argmax]
