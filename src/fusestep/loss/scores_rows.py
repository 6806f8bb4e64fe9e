"""Token scores as a row loss: cross-entropy's kernels, with gradients for their statistics."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._kernels import backend_for
from .._kernels.contract import ExtraGradient, LossInputs, LossOutputs, LossSpec, working_dtype
from .._kernels.labels import check_ids, label_error
from .._kernels.reference import differentiable_scores
from .._kernels.tensors.loss_inputs import checked_numbers, kernel_inputs
from .autograd import Flags, released
from .linear.driver import RowLoss
from .modes import Tensors
from .row_weights import live_rows
from .selection import Kept, Selection, Upstreams
from .sharded.vocabulary import forward_over_shards, require_whole_classes


@dataclass
class TokenScores(RowLoss):
    """Takes (logits, target, ids). Gives those fields of `Scores` that are not None."""

    spec: LossSpec
    selects: bool
    moments: bool
    group: str = ""  # the process group over which the classes are split

    per_row = (True, True)

    @property
    def outputs(self) -> tuple[bool, ...]:
        return (True,) * (3 + self.selects) + (False,) * (1 + 2 * self.moments)

    @property
    def reduction(self) -> str:
        return "none"

    def _softmax(self, inputs: LossInputs, spec: LossSpec, stats: bool) -> LossOutputs:
        if self.group:
            return forward_over_shards(inputs, spec, None, stats, self.group)
        return backend_for(inputs.logits.device).loss_forward(inputs, spec, stats=stats)

    def forward(self, tensors: Tensors) -> list[Tensor]:
        (logits, target, ids), spec = tensors, self.spec
        inputs = kernel_inputs((logits, target, None, None), spec)
        out, live = self._softmax(inputs, spec, stats=True), live_rows(inputs.target, spec)
        assert out.entropy is not None and out.argmax is not None
        top, rest, _ = out.saved.view(3, *target.shape)
        log_sum = rest.log1p()
        outputs = [torch.where(live, x, 0) for x in (-out.loss, out.entropy, top + log_sum)]
        kept = [out.saved, log_sum - out.entropy]
        if self.selects:
            selection = Selection(inputs.logits, inputs.target, ids, spec)
            selected, top_logit = selection.forward(out.argmax, rest, self.group)
            outputs, kept = [*outputs, selected], [*kept, top_logit]
        detached = [out.argmax, *self._moments(inputs, log_sum)] if self.moments else [out.argmax]
        return [*outputs, *(torch.where(live, x, 0) for x in detached), *kept]

    def _moments(self, inputs: LossInputs, log_sum: Tensor) -> tuple[Tensor, Tensor]:
        """Both follow from the cross-entropy of 2 z with a uniform target."""
        scale, softcap = self.spec.logit_scale, self.spec.softcap
        doubled = self.spec._replace(
            target_scale=0.0, smoothing=1.0, logit_scale=2 * scale, softcap=softcap and 2 * softcap
        )
        out = self._softmax(inputs, doubled, stats=False)
        top, rest, _ = out.saved.view(3, *log_sum.shape)
        return (top + (rest.log1p() - out.loss)) / 2, rest.log1p() - 2 * log_sum

    def empty_results(self, tensors: Tensors) -> list[Tensor]:
        logits, _, ids = tensors
        rows, real = logits.shape[:-1], working_dtype(logits.dtype)
        forms = [(rows, real)] * 3 + ([(ids.shape, real)] if self.selects else [])
        forms += [(rows, torch.int64)] + [(rows, real)] * (2 * self.moments)
        forms += [((3, math.prod(rows)), real)] + [(rows, real)] * (1 + self.selects)
        return [logits.new_empty(shape, dtype=dtype) for shape, dtype in forms]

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
        tilt = None if given.entropy is None else -given.entropy
        extra = ExtraGradient(per_row(sum(terms[1:], terms[0])), per_row(tilt)) if terms else None

        upstream = torch.zeros_like(kept.mean_depth) if given.log_prob is None else -given.log_prob
        saved = checked_numbers("a saved tensor", kept.saved, 3 * rows, logits)
        grad = backend_for(logits.device).loss_backward(
            inputs, spec, saved, per_row(upstream), None, inplace=inplace, extra=extra
        )
        grad = released(grad, logits)
        return [grad if corrections is None else grad.scatter_(-1, *corrections)]

    def reference(self, tensors: Tensors) -> list[Tensor]:
        require_whole_classes(self.group)
        return differentiable_scores(tensors[0], tensors[1], tensors[2], self.spec, self.moments)

    def unreduced(self) -> "TokenScores":
        return replace(self, spec=self.spec._replace(dim=1))

    def live_rows(self, tensors: Tensors) -> Tensor:
        return live_rows(tensors[1], self.spec)

    def check_rows(self, tensors: Tensors) -> None:
        (logits, target, ids), spec = tensors, self.spec
        classes = spec.total_classes or logits.shape[-1]
        if target.is_cpu and (error := label_error(target, classes, spec.ignore_index)):
            raise error
        if self.selects and target.is_cpu and ids.is_cpu:
            check_ids(ids, live_rows(target, spec), classes)

    def gradient_bound(self, tensors: Tensors, upstreams: Tensors) -> Tensor:
        log_prob, entropy, logsumexp, selected = Upstreams(*upstreams)
        bounds = [upstream.abs() for upstream in (log_prob, logsumexp) if upstream is not None]
        if entropy is not None:
            bounds.append(entropy.abs() * 8)  # |p * (L + entropy)| is under this for 2^40 classes
        if selected is not None:
            bounds.append(selected.where(tensors[2] >= 0, 0).abs().sum(-1))
        return torch.stack(bounds).sum(0) * abs(self.spec.logit_scale)
