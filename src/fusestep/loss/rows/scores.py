"""Token scores as a row loss: cross-entropy's kernels, with gradients for their statistics."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._kernels import backend_for
from ..._kernels.contract import ExtraGradient, LossInputs, working_dtype
from ..._kernels.labels import check_ids
from ..._kernels.reference import differentiable_scores
from ..._kernels.tensors.loss_inputs import checked_numbers, kernel_inputs
from ..base import Flags, Tensors
from .labelled import LabelledLoss
from .selection import Kept, Selection, Upstreams
from .weights import live_rows


@dataclass
class TokenScores(LabelledLoss):
    """Gives those fields of `Scores` that are not None, and keeps a `Kept`."""

    selects: bool
    moments: bool

    tensor_names = ("logits", "target", "ids")

    @property
    def outputs(self) -> tuple[bool, ...]:
        differentiable, detached = 4 if self.selects else 3, 3 if self.moments else 1
        return (True,) * differentiable + (False,) * detached

    def forward(self, tensors: Tensors) -> list[Tensor]:
        (logits, target, ids), spec = tensors, self.spec
        inputs = kernel_inputs((logits, target, None, None), spec)
        out, live = self.softmax(inputs, spec, None, stats=True), live_rows(inputs.target, spec)
        assert out.entropy is not None and out.argmax is not None
        top, sumexp_m1, _ = out.saved.view(3, *target.shape)
        log_sum = sumexp_m1.log1p()
        outputs = [torch.where(live, x, 0) for x in (-out.loss, out.entropy, top + log_sum)]
        kept = [out.saved, log_sum - out.entropy]
        if self.selects:
            selection = Selection(inputs.logits, inputs.target, ids, spec)
            selected, top_logit = selection.forward(out.argmax, sumexp_m1, self.add_other_shards)
            outputs, kept = [*outputs, selected], [*kept, top_logit]
        detached = [out.argmax, *self._moments(inputs, log_sum)] if self.moments else [out.argmax]
        return [*outputs, *(torch.where(live, x, 0) for x in detached), *kept]

    def _moments(self, inputs: LossInputs, log_sum: Tensor) -> tuple[Tensor, Tensor]:
        """Both follow from the cross-entropy of 2 z with a uniform target."""
        scale, softcap = self.spec.logit_scale, self.spec.softcap
        doubled = self.spec._replace(
            target_scale=0.0, smoothing=1.0, logit_scale=2 * scale, softcap=softcap and 2 * softcap
        )
        out = self.softmax(inputs, doubled, None, stats=False)
        top, sumexp_m1, _ = out.saved.view(3, *log_sum.shape)
        return (top + (sumexp_m1.log1p() - out.loss)) / 2, sumexp_m1.log1p() - 2 * log_sum

    def empty_results(self, tensors: Tensors) -> list[Tensor]:
        logits, _, ids = tensors
        rows, real = logits.shape[:-1], working_dtype(logits.dtype)

        def empty(shape: Any = rows, dtype: torch.dtype = real) -> Tensor:
            return logits.new_empty(shape, dtype=dtype)

        differentiable = [empty(), empty(), empty()]
        detached, kept = [empty(dtype=torch.int64)], [empty((3, math.prod(rows))), empty()]
        if self.selects:
            differentiable.append(empty(ids.shape))
            kept.append(empty())
        if self.moments:
            detached += [empty(), empty()]
        return differentiable + detached + kept

    def backward(
        self, tensors: Tensors, kept: Tensors, upstreams: Tensors, wanted: Flags, inplace: bool
    ) -> list[Tensor]:
        (logits, target, ids), spec = tensors, self.spec
        inputs, rows = kernel_inputs((logits, target, None, None), spec), target.numel()
        logits, kept = inputs.logits, Kept(*kept or self.forward(tensors)[len(self.outputs) :])
        given = Upstreams(*upstreams)

        def per_row(values: Any) -> Any:
            name = "the upstream gradient"
            return None if values is None else checked_numbers(name, values, rows, logits)

        terms = [] if given.logsumexp is None else [given.logsumexp]
        if given.entropy is not None:
            terms.append(given.entropy * kept.mean_depth)
        # `selected` is z at its ids, less logsumexp. The kernel sees only to the second part.
        corrections = None
        if given.selected is not None:
            selection = Selection(logits, target, ids, spec)
            corrections = selection.backward(given, kept)
            terms.append(-selection.padded(given.selected).sum(-1))
        extra_slope = None if given.entropy is None else -given.entropy
        extra = (
            ExtraGradient(per_row(sum(terms[1:], terms[0])), per_row(extra_slope))
            if terms
            else None
        )

        upstream = torch.zeros_like(kept.mean_depth) if given.log_prob is None else -given.log_prob
        saved = checked_numbers("a saved tensor", kept.saved, 3 * rows, logits)
        grad = backend_for(logits.device).loss_backward(
            inputs, spec, saved, per_row(upstream), None, inplace=inplace, extra=extra
        )
        return [grad if corrections is None else grad.scatter_(-1, *corrections)]

    def reference(self, tensors: Tensors) -> list[Tensor]:
        logits, target, ids = tensors
        return differentiable_scores(logits, target, ids, self.spec, self.moments)

    def check_rows(self, tensors: Tensors) -> None:
        super().check_rows(tensors)
        logits, target, ids = tensors
        if self.selects and target.is_cpu and ids.is_cpu:
            classes = self.spec.total_classes or logits.shape[-1]
            check_ids(ids, live_rows(target, self.spec), classes)

    def gradient_bound(self, tensors: Tensors, upstreams: Tensors) -> Tensor:
        log_prob, entropy, logsumexp, selected = Upstreams(*upstreams)
        bounds = [upstream.abs() for upstream in (log_prob, logsumexp) if upstream is not None]
        if entropy is not None:
            bounds.append(entropy.abs() * 8)  # |p * (L + entropy)| is under this for 2^40 classes
        if selected is not None:
            bounds.append(selected.where(tensors[2] >= 0, 0).abs().sum(-1))
        return torch.stack(bounds).sum(0) * abs(self.spec.logit_scale)
