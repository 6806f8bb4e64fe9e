"""Cross-entropy as a row loss."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels import backend_for, reference
from ..._kernels.contract import LossInputs, LossOutputs, row_shape, working_dtype
from ..._kernels.tensors.loss_inputs import checked_numbers, holds_numbers, kernel_inputs, row_count
from ..autograd.base import Tensors
from .base import Room
from .labelled import LabelledLoss
from .weights import mean_divisor


class CrossEntropyTensors(NamedTuple):
    logits: Tensor
    target: Tensor
    class_weight: Tensor | None = None
    row_weight: Tensor | None = None
    normalizer: Tensor | None = None


def _inputs(tensors: CrossEntropyTensors) -> LossInputs:
    return LossInputs(tensors.logits, tensors.target, tensors.class_weight, tensors.row_weight)


@dataclass
class CrossEntropy(LabelledLoss):
    """Gives the loss, and with `stats` the fields of `LossStats`.

    It keeps the kernel's `saved` and, for a mean, its `divisor`.
    """

    stats: bool = False

    record = CrossEntropyTensors
    shared = ("class_weight", "normalizer")

    @property
    def outputs(self) -> tuple[bool, ...]:
        return (True, False, False, False) if self.stats else (True,)

    @property
    def covers_all_rows(self) -> bool:
        return self.stats

    def forward(self, tensors: CrossEntropyTensors) -> list[Tensor]:
        inputs = kernel_inputs(_inputs(tensors), self.spec)
        normalizer = tensors.normalizer
        if normalizer is not None:
            normalizer = checked_numbers("normalizer", normalizer, 1, inputs.logits)
        out = self.softmax(inputs, self.spec, normalizer, self.stats)
        outputs = [out.loss, *_stats_of(out)] if self.stats else [out.loss]
        kept = [out.saved] if out.divisor is None else [out.saved, out.divisor]
        return outputs + kept

    def empty_results(self, tensors: CrossEntropyTensors) -> list[Tensor]:
        logits = tensors.logits
        rows = row_shape(logits.shape, self.spec.dim)
        real = working_dtype(logits.dtype)
        results = [logits.new_empty(rows if self.reduction == "none" else (), dtype=real)]
        if self.stats:
            results += [logits.new_empty(rows, dtype=dtype) for dtype in (real, real, torch.int64)]
        results.append(logits.new_empty((3, math.prod(rows)), dtype=real))
        if self.reduction == "mean":
            results.append(logits.new_empty((), dtype=real))
        return results

    def gradient(
        self, tensors: CrossEntropyTensors, kept: Tensors, upstreams: Tensors, room: Room
    ) -> Tensor:
        spec = self.spec
        inputs = kernel_inputs(_inputs(tensors), spec)
        logits = inputs.logits
        rows = row_count(inputs, spec)
        if not (kept and holds_numbers(kept[0], 3 * rows, logits)):
            _, *kept = replace(self, stats=False).forward(tensors)
        saved, divisor = kept if spec.reduction == "mean" else (*kept, None)
        # The kernels take one number for all the rows, or one for each.
        (upstream,) = upstreams
        count = rows if spec.reduction == "none" and upstream.ndim else 1
        upstream = checked_numbers("the upstream gradient", upstream, count, logits)
        return backend_for(logits.device).loss_backward(
            inputs, spec, saved, upstream, divisor, inplace=room.inplace, narrow=room.narrow
        )

    def reference(self, tensors: CrossEntropyTensors) -> list[Tensor]:
        loss = reference.differentiable_loss(_inputs(tensors), self.spec, tensors.normalizer)
        if not self.stats:
            return [loss]
        with torch.no_grad():
            out = reference.loss_forward(_inputs(tensors), self.spec, stats=True)
            return [loss, *_stats_of(out)]

    def divisor(self, tensors: CrossEntropyTensors) -> Tensor:
        if tensors.normalizer is not None:
            return tensors.normalizer
        if tensors.class_weight is None and tensors.row_weight is None:
            return self.live_row_count(tensors)
        return mean_divisor(_inputs(tensors), self.spec)

    def gradient_bound(self, tensors: CrossEntropyTensors, upstreams: Tensors) -> Tensor:
        (upstream,) = upstreams
        factors = upstream if tensors.row_weight is None else upstream * tensors.row_weight
        mass: Any = 1.0 if tensors.class_weight is None else tensors.class_weight.abs().max()
        if tensors.target.is_floating_point():
            mass = mass * tensors.target.sum(-1, dtype=upstream.dtype).abs().clamp(min=1)
        return factors.abs() * abs(self.spec.logit_scale) * (mass + 128 * self.spec.z_loss)


def _stats_of(out: LossOutputs) -> list[Tensor]:
    assert out.entropy is not None and out.argmax is not None
    top, sumexp_m1, _ = out.saved
    logsumexp = (top + sumexp_m1.log1p()).view(out.entropy.shape)
    return [logsumexp.detach(), out.entropy.detach(), out.argmax]
