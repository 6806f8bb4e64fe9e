"""Cross-entropy as autograd and the chunk driver see it: a row loss on the contract's kernels."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._kernels import backend_for, reference
from .._kernels.contract import LossInputs, LossOutputs, LossSpec, row_shape, working_dtype
from .._kernels.labels import label_error
from .._kernels.tensors.loss_inputs import checked_numbers, holds_numbers, kernel_inputs, row_count
from .autograd import Flags, released, with_autograd
from .linear.driver import RowLoss
from .modes import Tensors
from .row_weights import live_rows, mean_divisor
from .sharded.vocabulary import forward_over_shards, require_whole_classes

TENSORS = (*LossInputs._fields, "normalizer")


@dataclass
class CrossEntropy(RowLoss):
    """Takes `TENSORS`. Gives the loss, and with `stats` the fields of `LossStats`."""

    spec: LossSpec
    stats: bool = False
    group: str = ""  # the process group over which the classes are split

    per_row = (True, False, True, False)

    @property
    def outputs(self) -> tuple[bool, ...]:
        return (True, False, False, False) if self.stats else (True,)

    @property
    def reduction(self) -> str:
        return self.spec.reduction

    @property
    def covers_all_rows(self) -> bool:
        return self.stats

    def forward(self, tensors: Tensors) -> list[Tensor]:
        spec, stats, group = self.spec, self.stats, self.group
        inputs = kernel_inputs(tensors, spec)
        if (normalizer := tensors[4]) is not None:
            normalizer = checked_numbers("normalizer", normalizer, 1, inputs.logits)
        if group:
            out = forward_over_shards(inputs, spec, normalizer, stats, group)
        else:
            backend = backend_for(inputs.logits.device)
            out = backend.loss_forward(inputs, spec, normalizer, stats=stats)
        results = [out.loss, *_stats_of(out), out.saved] if stats else [out.loss, out.saved]
        return results if out.divisor is None else [*results, out.divisor]

    def empty_results(self, tensors: Tensors) -> list[Tensor]:
        logits, reduction = tensors[0], self.spec.reduction
        rows, real = row_shape(logits.shape, self.spec.dim), working_dtype(logits.dtype)
        forms = [(rows if reduction == "none" else (), real)]
        forms += [(rows, dtype) for dtype in (real, real, torch.int64) if self.stats]
        forms += [((3, math.prod(rows)), real)] + [((), real)] * (reduction == "mean")
        return [logits.new_empty(shape, dtype=dtype) for shape, dtype in forms]

    def backward(
        self, tensors: Tensors, kept: Tensors, upstreams: Tensors, wanted: Flags, inplace: bool
    ) -> list[Tensor]:
        spec = self.spec
        inputs = kernel_inputs(tensors, spec)
        logits, rows = inputs.logits, row_count(inputs.logits, spec)
        if not (kept and holds_numbers(kept[0], 3 * rows, logits)):
            kept = replace(self, stats=False).forward(tensors)[1:]
        saved, divisor = kept[0], kept[1] if spec.reduction == "mean" else None
        count = rows if spec.reduction == "none" else 1
        upstream = checked_numbers("the upstream gradient", upstreams[0], count, logits)
        backend = backend_for(logits.device)
        grad = backend.loss_backward(inputs, spec, saved, upstream, divisor, inplace=inplace)
        return [released(grad, logits)]

    def reference(self, tensors: Tensors) -> list[Tensor]:
        require_whole_classes(self.group)
        inputs, normalizer = LossInputs(*tensors[:4]), tensors[4]
        loss = reference.differentiable_loss(inputs, self.spec, normalizer)
        if not self.stats:
            return [loss]
        with torch.no_grad():
            return [loss, *_stats_of(reference.loss_forward(inputs, self.spec, stats=True))]

    def unreduced(self) -> "CrossEntropy":
        return replace(self, spec=self.spec._replace(dim=1, reduction="none"))

    def live_rows(self, tensors: Tensors) -> Tensor | None:
        return None if tensors[1].is_floating_point() else live_rows(tensors[1], self.spec)

    def check_rows(self, tensors: Tensors) -> None:
        (logits, target), spec = tensors[:2], self.spec
        classes = spec.total_classes or logits.shape[-1]
        readable_labels = target.is_cpu and not target.is_floating_point()
        if readable_labels and (error := label_error(target, classes, spec.ignore_index)):
            raise error

    def divisor(self, tensors: Tensors) -> Tensor:
        normalizer = tensors[4]
        return (
            mean_divisor(LossInputs(*tensors[:4]), self.spec) if normalizer is None else normalizer
        )

    def gradient_bound(self, tensors: Tensors, upstreams: Tensors) -> Tensor:
        (_, target, class_weight, row_weight, _), upstream = tensors, upstreams[0]
        factors = upstream if row_weight is None else upstream * row_weight
        mass: Any = 1.0 if class_weight is None else class_weight.abs().max()
        if target.is_floating_point():
            mass = mass * target.sum(-1, dtype=upstream.dtype).abs().clamp(min=1)
        return factors.abs() * abs(self.spec.logit_scale) * (mass + 128 * self.spec.z_loss)


fused_cross_entropy = with_autograd("cross_entropy", CrossEntropy, TENSORS)


def _stats_of(out: LossOutputs) -> list[Tensor]:
    assert out.entropy is not None and out.argmax is not None
    logsumexp = (out.saved[0] + out.saved[1].log1p()).view(out.entropy.shape)
    return [logsumexp.detach(), out.entropy.detach(), out.argmax]
