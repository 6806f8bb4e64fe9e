"""Row losses for a teacher's top k: finding it, and the divergence from it.

The classes in `ids` are few, so they go through the divergence's kernels as one short row. All the
others make one more class, the tail, whose logit is their logsumexp from cross-entropy's kernels.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._kernels import backend_for
from ..._kernels.contract import (
    DivergenceSpec,
    ExtraGradient,
    LogitTransform,
    LossSpec,
    working_dtype,
)
from ..._kernels.reference.slices import row_boxes
from ..._kernels.reference.softmax import softmax_of, transform_slope, transformed
from ..._kernels.reference.sums import widest_dtype
from ..._kernels.tensors.loss_inputs import checked_numbers, kernel_inputs
from ..base import Flags, Tensors
from .base import RowLoss
from .divergence import Divergence

IGNORED = -1
GROUP = 32  # classes that compete as one, in the first round of the search for the top k


def _spec(logits: Tensor, transform: LogitTransform) -> LossSpec:
    scale, softcap = transform
    return LossSpec(logits.ndim - 1, "none", IGNORED, logit_scale=scale, softcap=softcap)


def _labels(logits: Tensor, live: Tensor | None) -> Tensor:
    """The kernels want some. Any class will do."""
    labels = logits.new_zeros(logits.shape[:-1], dtype=torch.int64)
    return labels if live is None else labels.where(live, IGNORED)


def _softmax(logits: Tensor, transform: LogitTransform, live: Any, stats: bool = False) -> Any:
    spec = _spec(logits, transform)
    inputs = kernel_inputs((logits, _labels(logits, live), None, None), spec)
    return backend_for(logits.device).loss_forward(inputs, spec, stats=stats)


@dataclass
class TopClasses(RowLoss):
    """Gives the log-probabilities and ids of the `k` likeliest classes. It has no gradient."""

    transform: LogitTransform
    k: int

    tensor_names = ("logits", "mask")
    wide_logits, temporaries = True, 4

    @property
    def outputs(self) -> tuple[bool, ...]:
        return False, False

    def forward(self, tensors: Tensors) -> list[Tensor]:
        (logits, mask), wide = tensors, widest_dtype(tensors[0].device)
        ids = _top_ids(logits, self.k, self.transform.logit_scale >= 0)
        saved = _softmax(logits, self.transform, mask).saved
        top, sumexp_m1, _ = saved.view(3, *ids.shape[:-1], 1).to(wide)
        z = transformed(logits.gather(-1, ids).to(wide), self.transform)
        # In a confident row the first is the top, and its depth must be exactly 0.
        depth = z - torch.where(sumexp_m1 < 1, z[..., :1], top)
        return [(depth - sumexp_m1.log1p()).to(saved.dtype), ids]

    def reference(self, tensors: Tensors) -> list[Tensor]:
        logits = tensors[0]
        ids = logits.topk(self.k, largest=self.transform.logit_scale >= 0).indices
        z = transformed(logits.to(working_dtype(logits.dtype)), self.transform)
        return [softmax_of(z).log_prob.gather(-1, ids), ids]

    def empty_results(self, tensors: Tensors) -> list[Tensor]:
        logits, shape = tensors[0], (*tensors[0].shape[:-1], self.k)
        return [
            logits.new_empty(shape, dtype=d) for d in (working_dtype(logits.dtype), torch.int64)
        ]

    def backward(self, *arguments: Any) -> list[Tensor]:
        raise AssertionError("no output is differentiable")

    def live_rows(self, tensors: Tensors) -> Tensor | None:
        return tensors[1]


def _top_ids(logits: Tensor, k: int, largest: bool) -> Tensor:
    """`topk` is slow on long rows. Its results all lie in the k groups with the best members."""
    classes = logits.shape[-1]
    groups = classes // GROUP
    if groups < k * GROUP // 2:
        ids = logits.new_empty((*logits.shape[:-1], k), dtype=torch.int64)
        for box in row_boxes(logits):
            ids[box] = logits[box].topk(k, largest=largest).indices
        return ids
    grouped = logits[..., : groups * GROUP].unflatten(-1, (GROUP, groups))
    chosen = (grouped.amax(-2) if largest else grouped.amin(-2)).topk(k, largest=largest).indices
    members = chosen.unsqueeze(-1) + groups * torch.arange(GROUP, device=logits.device)
    ungrouped = torch.arange(groups * GROUP, classes, device=logits.device)
    candidates = torch.cat([members.flatten(-2), ungrouped.expand(*logits.shape[:-1], -1)], -1)
    return candidates.gather(-1, logits.gather(-1, candidates).topk(k, largest=largest).indices)


class _FewClasses:
    """The short rows, in the widest dtype: a column for each id, and then any tail."""

    def __init__(self, tensors: Tensors, tail: bool) -> None:
        logits, ids, log_probs, mask, _ = tensors
        self.wide = widest_dtype(logits.device)
        self.listed = ids >= 0 if mask is None else (ids >= 0) & mask.unsqueeze(-1)
        ids = ids.where(self.listed, 0)
        # Padding repeats another of the row's ids, so that it hides no class of the tail.
        self.first_listed = ids.argmax(-1, keepdim=True)
        self.columns = ids.where(self.listed, ids.gather(-1, self.first_listed))
        self.teacher = log_probs.to(self.wide).where(self.listed, -math.inf)
        # With no ids, both sides have the same one class, or none.
        self.live = (self.listed if tail else self.teacher > -math.inf).any(-1)
        if tail:
            mass = self.teacher.logsumexp(-1, keepdim=True).clamp(max=0)
            has_others = self.listed.sum(-1, keepdim=True) < logits.shape[-1]
            log_tail = (-mass.expm1()).log().where(has_others, -math.inf)
            self.teacher = torch.cat([self.teacher, log_tail], -1)

    def inputs(self, at_ids: Tensor, tail_logit: Tensor | None) -> Tensors:
        """Of `Divergence`, from the student's transformed logits."""
        student = at_ids.to(self.wide).where(self.listed, -math.inf)
        if tail_logit is not None:
            student = torch.cat([student, tail_logit.to(self.wide).unsqueeze(-1)], -1)
        return student, self.teacher, self.live, None


@dataclass
class TopKDivergence(Divergence):
    """Gives the loss and any entropy. It keeps the tail's `saved`, as cross-entropy has it.

    The student's transform includes the temperature, which is not the teacher's.
    """

    tail: bool = True
    entropy: bool = False

    tensor_names = ("logits", "ids", "log_probs", "mask", "normalizer")
    heads, per_row, temporaries = 1, (True, True, True, False), 4

    @property
    def _of_few(self) -> Divergence:
        return Divergence(DivergenceSpec(self.spec.beta), "none")

    def _tail_softmax(self, logits: Tensor, few: _FewClasses) -> Tensor:
        """The logits are the caller's, so the ids are hidden in a copy, a slice at a time."""
        real, parts = working_dtype(logits.dtype), []
        if not self.tail:
            return logits.new_zeros((3, few.live.numel()), dtype=real)
        for box in row_boxes(logits):
            z = transformed(logits[box].to(real), self.spec.student)
            z.scatter_(-1, few.columns[box], -math.inf)
            parts.append(_softmax(z, LogitTransform(), None).saved[:2])
        top, sumexp_m1 = torch.cat(parts, 1)
        return torch.stack([top, sumexp_m1, torch.zeros_like(top)])

    def _short_rows(self, logits: Tensor, few: _FewClasses, saved: Tensor) -> Tensors:
        top, sumexp_m1, _ = saved.view(3, *few.live.shape).to(few.wide)
        tail_logit = top.where(top == -math.inf, top + sumexp_m1.log1p()) if self.tail else None
        at_ids = logits.gather(-1, few.columns).to(few.wide)
        return few.inputs(transformed(at_ids, self.spec.student), tail_logit)

    def forward(self, tensors: Tensors) -> list[Tensor]:
        logits, mask, few = tensors[0], self.live_rows(tensors), _FewClasses(tensors, self.tail)
        saved = self._tail_softmax(logits, few)
        losses = self._of_few.forward(self._short_rows(logits, few, saved))[0].to(saved.dtype)
        entropy = torch.zeros_like(losses)
        if self.entropy:
            entropy = _softmax(logits, self.spec.student, mask, stats=True).entropy
            entropy = entropy if mask is None else entropy.where(mask, 0)
        return [self.reduce(losses, tensors), entropy, saved]

    def empty_results(self, tensors: Tensors) -> list[Tensor]:
        loss, entropy, saved = super().empty_results(tensors)
        return [loss, entropy, saved.new_empty((3, saved.shape[1]))]

    def backward(
        self, tensors: Tensors, kept: Tensors, upstreams: Tensors, wanted: Flags, inplace: bool
    ) -> list[Tensor]:
        logits, few = tensors[0], _FewClasses(tensors, self.tail)
        saved = kept[-1] if kept else self._tail_softmax(logits, few)
        upstream = self.upstream_of_rows(upstreams[0], tensors).to(few.wide)
        short_rows = self._short_rows(logits, few, saved)
        (short,) = self._of_few.backward(short_rows, [], [upstream], wanted, False)

        slope = transform_slope(logits.gather(-1, few.columns).to(few.wide), self.spec.student)
        at_ids = (short[..., : few.columns.shape[-1]] * slope).where(few.listed, 0)
        at_ids = at_ids.where(few.listed, at_ids.gather(-1, few.first_listed))
        at_ids = at_ids.where(few.live.unsqueeze(-1), 0).to(logits.dtype)
        if self.tail:
            has_tail = few.live & (short_rows[0][..., -1] != -math.inf)
            grad = self._tail_gradient(logits, has_tail, saved, short[..., -1], inplace)
        else:
            grad = logits.zero_() if inplace else torch.zeros_like(logits)
        return [grad.scatter_(-1, few.columns, at_ids)]

    def _tail_gradient(
        self, logits: Tensor, live: Tensor, saved: Tensor, of_tail_logit: Tensor, inplace: bool
    ) -> Tensor:
        """That logit's gradient, shared out by the tail's own softmax. At the ids it is rubbish."""
        spec, rows = _spec(logits, self.spec.student), live.numel()
        inputs = kernel_inputs((logits, _labels(logits, live), None, None), spec)
        saved = checked_numbers("a saved tensor", saved, 3 * rows, logits)
        extra_intercept = checked_numbers(
            "the upstream gradient", of_tail_logit.to(saved.dtype), rows, logits
        )
        return backend_for(logits.device).loss_backward(
            inputs,
            spec,
            saved,
            torch.zeros_like(extra_intercept),
            None,
            inplace=inplace,
            extra=ExtraGradient(extra_intercept),
        )

    def reference(self, tensors: Tensors) -> list[Tensor]:
        logits, mask, few = tensors[0], self.live_rows(tensors), _FewClasses(tensors, self.tail)
        real, tail_logit = working_dtype(logits.dtype), None
        x = logits.to(real) if mask is None else logits.to(real).where(mask.unsqueeze(-1), 0)
        z = transformed(x, self.spec.student)
        if self.tail:
            others = z.scatter(-1, few.columns, -math.inf)
            is_empty = (others == -math.inf).all(-1, keepdim=True)
            softmax = softmax_of(others.masked_fill(is_empty, 0))
            tail_logit = softmax.top.to(few.wide) + softmax.sumexp_m1.to(few.wide).log1p()
            tail_logit = tail_logit.masked_fill(is_empty, -math.inf).squeeze(-1)
        losses = self._of_few.reference(few.inputs(z.gather(-1, few.columns), tail_logit))[0]
        entropy = softmax_of(z.detach()).entropy.squeeze(-1)
        return [
            self.reduce(losses.to(real), tensors),
            entropy if mask is None else entropy.where(mask, 0),
        ]

    def live_rows(self, tensors: Tensors) -> Tensor | None:
        return tensors[3]
