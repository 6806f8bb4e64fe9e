"""Token scores as a row loss: cross-entropy's kernels, with gradients for their statistics."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels import backend_for
from ..._kernels.contract import ExtraGradient, LossInputs, working_dtype
from ..._kernels.labels import check_ids
from ..._kernels.reference import differentiable_scores
from ..._kernels.tensors.loss_inputs import checked_numbers, kernel_inputs
from ..autograd.base import Tensors
from .base import Room
from .labelled import LabelledLoss
from .selection import Kept, Selection, Upstreams
from .weights import live_rows


class ScoreTensors(NamedTuple):
    logits: Tensor
    target: Tensor
    ids: Any = None
    temperature: Tensor | None = None  # It has the rows' shape, and is 1 in those that are ignored.


def _inputs(tensors: ScoreTensors) -> LossInputs:
    return LossInputs(tensors.logits, tensors.target, temperature=tensors.temperature)


@dataclass
class TokenScores(LabelledLoss):
    """Gives those fields of `Scores` that are not None, and keeps a `Kept`."""

    selects: bool
    moments: bool

    record = ScoreTensors

    @property
    def outputs(self) -> tuple[bool, ...]:
        differentiable = 4 if self.selects else 3
        detached = 3 if self.moments else 1
        return (True,) * differentiable + (False,) * detached

    def forward(self, tensors: ScoreTensors) -> list[Tensor]:
        inputs = kernel_inputs(_inputs(tensors), self.spec)
        out = self.softmax(inputs, self.spec, None, stats=True)
        assert out.entropy is not None and out.argmax is not None
        top, sumexp_m1, _ = out.saved.view(3, *inputs.target.shape)
        log_sum = sumexp_m1.log1p()
        scores = [-out.loss, out.entropy, top + log_sum]
        kept = [out.saved, log_sum - out.entropy]
        if self.selects:
            selection = Selection(inputs, tensors.ids, self.spec)
            selected, top_logit = selection.forward(out.argmax, sumexp_m1, self.add_other_shards)
            kept.append(top_logit)
        detached = [out.argmax]
        if self.moments:
            detached += self._moments(inputs, log_sum)
        ignored = ~live_rows(inputs.target, self.spec)
        for result in (*scores, *detached):
            result.masked_fill_(ignored, 0)
        return [*scores, *([selected] if self.selects else []), *detached, *kept]

    def forward_again(self, tensors: ScoreTensors, upstreams: Tensors) -> list[Any]:
        given = Upstreams(*upstreams)
        if given.entropy is not None or given.selected is not None:
            return self.forward(tensors)
        # Without its statistics, the kernel takes less than half the instructions.
        inputs = kernel_inputs(_inputs(tensors), self.spec)
        out = self.softmax(inputs, self.spec, None, stats=False)
        return [*[None] * len(self.outputs), out.saved]

    def _moments(self, inputs: LossInputs, log_sum: Tensor) -> tuple[Tensor, Tensor]:
        """Both follow from the cross-entropy of 2 z with a uniform target."""
        scale = 2 * self.spec.logit_scale
        softcap = None if self.spec.softcap is None else 2 * self.spec.softcap
        doubled = self.spec._replace(
            target_scale=0.0, smoothing=1.0, logit_scale=scale, softcap=softcap
        )
        out = self.softmax(inputs, doubled, None, stats=False)
        top, sumexp_m1, _ = out.saved.view(3, *log_sum.shape)
        return (top + (sumexp_m1.log1p() - out.loss)) / 2, sumexp_m1.log1p() - 2 * log_sum

    def empty_results(self, tensors: ScoreTensors) -> list[Tensor]:
        logits = tensors.logits
        rows = logits.shape[:-1]
        real = working_dtype(logits.dtype)

        def empty(shape: Any = rows, dtype: torch.dtype = real) -> Tensor:
            return logits.new_empty(shape, dtype=dtype)

        differentiable = [empty(), empty(), empty()]
        detached = [empty(dtype=torch.int64)]
        kept = [empty((3, math.prod(rows))), empty()]
        if self.selects:
            differentiable.append(empty(tensors.ids.shape))
            kept.append(empty())
        if self.moments:
            detached += [empty(), empty()]
        return differentiable + detached + kept

    def gradient(
        self, tensors: ScoreTensors, kept: Tensors, upstreams: Tensors, room: Room
    ) -> Tensor:
        inputs = kernel_inputs(_inputs(tensors), self.spec)
        logits = inputs.logits
        rows = inputs.target.numel()
        kept = Kept(*kept or self.forward_again(tensors, upstreams)[len(self.outputs) :])
        given = Upstreams(*upstreams)

        def per_row(values: Any) -> Any:
            if values is None:
                return None
            if values.ndim == 0:
                values = values.expand(inputs.target.shape)
            return checked_numbers("the upstream gradient", values, rows, logits)

        terms = [] if given.logsumexp is None else [given.logsumexp]
        if given.entropy is not None:
            terms.append(given.entropy * kept.mean_depth)
        # `selected` is z at its ids, less logsumexp. The kernel sees only to the second part.
        corrections = None
        if given.selected is not None:
            selection = Selection(inputs, tensors.ids, self.spec)
            corrections = selection.backward(given, kept)
            terms.append(-selection.padded(given.selected).sum(-1))
        extra = None
        if terms:
            extra_slope = None if given.entropy is None else -given.entropy
            extra = ExtraGradient(per_row(sum(terms[1:], terms[0])), per_row(extra_slope))

        upstream = kept.saved.new_zeros(()) if given.log_prob is None else -given.log_prob
        saved = checked_numbers("a saved tensor", kept.saved, 3 * rows, logits)
        grad = backend_for(logits.device).loss_backward(
            inputs, self.spec, saved, per_row(upstream), None, inplace=room.inplace, extra=extra
        )
        return grad if corrections is None else grad.scatter_(-1, *corrections)

    def reference(self, tensors: ScoreTensors) -> list[Tensor]:
        return differentiable_scores(_inputs(tensors), tensors.ids, self.spec, self.moments)

    def check_rows(self, tensors: ScoreTensors) -> None:
        super().check_rows(tensors)
        if self.selects and tensors.target.is_cpu and tensors.ids.is_cpu:
            classes = self.spec.total_classes or tensors.logits.shape[-1]
            check_ids(tensors.ids, live_rows(tensors.target, self.spec), classes)

    def gradient_bound(self, tensors: ScoreTensors, upstreams: Tensors) -> Tensor:
        log_prob, entropy, logsumexp, selected = Upstreams(*upstreams)
        bounds = [upstream.abs() for upstream in (log_prob, logsumexp) if upstream is not None]
        if entropy is not None:
            bounds.append(entropy.abs() * 8)  # |p * (L + entropy)| is under this for 2^40 classes
        if selected is not None:
            bounds.append(selected.where(tensors.ids >= 0, 0).abs().sum(-1))
        bound = sum(bounds[1:], bounds[0]) * abs(self.spec.logit_scale)
        return bound if tensors.temperature is None else bound / tensors.temperature
