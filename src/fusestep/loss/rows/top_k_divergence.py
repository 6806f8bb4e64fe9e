"""The divergence from a teacher's top k, as a row loss.

The listed classes are few, so they go through the divergence's kernels as one short row. All the
others make one more class, the tail. The student's logit for it is their logsumexp, which
cross-entropy's kernels give once the listed classes are hidden.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels.contract import DivergenceRow, DivergenceSpec, LogitTransform, working_dtype
from ..._kernels.reference.slices import row_boxes
from ..._kernels.reference.softmax import softmax_of, transform_slope, transformed
from ..autograd.base import Tensors
from .base import Room
from .divergence import Divergence, DivergenceTensors
from .unlabelled import logsumexp_gradient, softmax_by_kernel


class TopKTensors(NamedTuple):
    """Those after the logits have K numbers a row, unless it says otherwise."""

    logits: Tensor
    columns: Tensor  # The ids. Padding repeats one of the row's, so it hides no class of the tail.
    sources: Tensor  # The place of the id that each one is, or repeats.
    padding: Tensor
    teacher: Tensor  # Its short row, in the widest dtype: K log-probabilities, and any tail's.
    tail_is_noise: Tensor | None  # One a row: whether the teacher may have no tail at all.
    live: Tensor  # One a row.
    mask: Tensor | None  # The caller's, if that is on the host and the rest is not.
    normalizer: Tensor | None = None
    target: Tensor | None = None  # As in `DivergenceTensors`.


class _Kept(NamedTuple):
    student: Tensor  # The short rows.
    teacher: Tensor
    short_saved: Tensor
    tail_saved: Any = None


class _Filler(NamedTuple):
    """What hides a class: the logit with the least z."""

    logit: float
    z: float

    @staticmethod
    def of(transform: LogitTransform) -> "_Filler":
        if transform.logit_scale == 0:
            return _Filler(0.0, 0.0)
        logit = -math.copysign(math.inf, transform.logit_scale)
        return _Filler(logit, -math.inf if transform.softcap is None else -transform.softcap)


def _logsumexp(saved: Tensor, like: Tensor) -> Tensor:
    """With the rows' axes and dtype of `like`, and a last axis of length 1."""
    top, sumexp_m1, _ = saved.view(3, *like.shape[:-1], 1).to(like.dtype)
    # A row that is all -inf has no sum.
    return top + sumexp_m1.log1p().masked_fill_(top == -math.inf, 0)


@dataclass
class TopKDivergence(Divergence):
    """Gives the loss and any entropy, and keeps a `_Kept`.

    The student's transform includes the temperature, which is not the teacher's.
    """

    tail: bool = True
    entropy: bool = False
    owns_logits: bool = False  # so it may write to them, if it restores them

    record = TopKTensors  # type: ignore[assignment]
    heads = 1

    @property
    def _of_short_rows(self) -> Divergence:
        return Divergence(DivergenceSpec(self.spec.beta), "none")

    def for_chunks(self) -> "TopKDivergence":
        return replace(self, reduction="none", owns_logits=True)

    def _short_rows(self, tensors: TopKTensors, student: Tensor) -> DivergenceTensors:
        teacher = tensors.teacher.clone(memory_format=torch.contiguous_format)
        if tensors.tail_is_noise is not None:
            # Rounding is no reason to raise the student's tail. Otherwise a teacher and a student
            # that mask the same classes would differ without bound.
            own_tail = student.detach().log_softmax(-1)[..., -1]
            is_lower = tensors.tail_is_noise & (own_tail < teacher[..., -1])
            teacher[..., -1] = own_tail.where(is_lower, teacher[..., -1])
        return DivergenceTensors(student, teacher, tensors.live)

    def _tail_softmax(self, tensors: TopKTensors, at_ids: Tensor) -> Tensor:
        """The kernel's `saved`, for the logits with the listed classes hidden."""
        logits = tensors.logits
        columns = tensors.columns
        transform = self.spec.student
        filler = _Filler.of(transform).logit
        if self.owns_logits:
            saved = softmax_by_kernel(logits.scatter_(-1, columns, filler), transform).saved
            logits.scatter_(-1, columns, at_ids)
            return saved
        # The caller's are hidden in a copy. On a CPU that takes slices, which stay in its cache.
        boxes = row_boxes(logits) if logits.is_cpu else [()]
        copies = (logits[box].scatter(-1, columns[box], filler) for box in boxes)
        return torch.cat([softmax_by_kernel(copy, transform).saved for copy in copies], 1)

    def _tail_logit(self, tensors: TopKTensors, saved: Tensor) -> Tensor:
        total = _logsumexp(saved, tensors.teacher)
        least_z = _Filler.of(self.spec.student).z
        if least_z == -math.inf:
            return total
        # Under a softcap a hidden class still counts, but for no more than any other does.
        hidden = (~tensors.padding).sum(-1, keepdim=True)
        without_hidden = total + (-hidden * (least_z - total).exp()).log1p()
        return without_hidden.masked_fill_(hidden == tensors.logits.shape[-1], -math.inf)

    def forward(self, tensors: TopKTensors) -> list[Tensor]:
        logits = tensors.logits
        transform = self.spec.student
        at_ids = logits.gather(-1, tensors.columns)
        student = transformed(at_ids.to(tensors.teacher.dtype), transform)
        student.masked_fill_(tensors.padding, -math.inf)
        tail_saved = []
        if self.tail:
            tail_saved.append(self._tail_softmax(tensors, at_ids))
            student = torch.cat([student, self._tail_logit(tensors, *tail_saved)], -1)
        student = student.contiguous()
        short_rows = self._short_rows(tensors, student)
        losses, _, short_saved = self._of_short_rows.forward(short_rows)
        losses = losses.to(working_dtype(logits.dtype))
        entropy: Any = torch.zeros_like(losses)
        if self.entropy:
            entropy = softmax_by_kernel(logits, transform, tensors.live, stats=True).entropy
            entropy = entropy.where(tensors.live, 0)
        kept = [student, short_rows.teacher, short_saved, *tail_saved]
        return [self.reduce(losses, tensors), entropy, *kept]

    def empty_results(self, tensors: TopKTensors) -> list[Tensor]:
        loss, entropy, _ = super().empty_results(tensors)
        teacher = tensors.teacher
        rows = math.prod(teacher.shape[:-1])
        kept = [teacher.new_empty(teacher.shape), teacher.new_empty(teacher.shape)]
        kept.append(teacher.new_empty((len(DivergenceRow._fields), rows)))
        if self.tail:
            kept.append(loss.new_empty((3, rows)))
        return [loss, entropy, *kept]

    def gradient(
        self, tensors: TopKTensors, kept: Tensors, upstreams: Tensors, room: Room
    ) -> Tensor:
        logits = tensors.logits
        columns = tensors.columns
        transform = self.spec.student
        kept = _Kept(*kept or self.forward(tensors)[len(self.outputs) :])
        upstream = self.upstream_of_rows(upstreams[0], tensors).to(kept.student.dtype)
        short_rows = DivergenceTensors(kept.student, kept.teacher, tensors.live)
        short = self._of_short_rows.gradient(short_rows, [kept.short_saved], [upstream], Room())

        at_ids = short.gather(-1, tensors.sources)
        if transform.softcap is None:
            at_ids *= transform.logit_scale
        else:  # A row that is not live may hold NaN.
            slope = transform_slope(logits.gather(-1, columns).to(short.dtype), transform)
            at_ids = (at_ids * slope).where(tensors.live.unsqueeze(-1), 0)
        if self.tail:
            grad = self._tail_gradient(tensors, kept, short[..., -1], room)
        elif room.narrow is not None:
            grad = room.narrow.zero_()
        else:
            grad = logits.zero_() if room.inplace else torch.zeros_like(logits)
        return grad.scatter_(-1, columns, at_ids.to(grad.dtype))

    def _tail_gradient(
        self, tensors: TopKTensors, kept: _Kept, upstream: Tensor, room: Room
    ) -> Tensor:
        """Its logit's gradient, shared out by the tail's own softmax. At the ids it is rubbish."""
        transform = self.spec.student
        tail_logit = kept.student[..., -1]
        if _Filler.of(transform).z != -math.inf:  # That softmax includes the hidden classes.
            total = _logsumexp(kept.tail_saved, kept.student).squeeze(-1)
            upstream = upstream * (total - tail_logit).exp()
        has_tail = tensors.live & (tail_logit != -math.inf)
        upstream = upstream.to(kept.tail_saved.dtype)
        return logsumexp_gradient(
            tensors.logits, transform, has_tail, kept.tail_saved, upstream, room
        )

    def reference(self, tensors: TopKTensors) -> list[Tensor]:
        real = working_dtype(tensors.logits.dtype)
        wide = tensors.teacher.dtype
        x = tensors.logits.to(real).where(tensors.live.unsqueeze(-1), 0)
        z = transformed(x, self.spec.student)
        student = z.gather(-1, tensors.columns).to(wide).masked_fill(tensors.padding, -math.inf)
        if self.tail:
            others = z.scatter(-1, tensors.columns, -math.inf)
            is_empty = (others == -math.inf).all(-1, keepdim=True)
            softmax = softmax_of(others.masked_fill(is_empty, 0))
            tail_logit = softmax.top.to(wide) + softmax.sumexp_m1.to(wide).log1p()
            student = torch.cat([student, tail_logit.masked_fill(is_empty, -math.inf)], -1)
        losses, _ = self._of_short_rows.reference(self._short_rows(tensors, student))
        entropy = softmax_of(z.detach()).entropy.squeeze(-1)
        return [self.reduce(losses.to(real), tensors), entropy.where(tensors.live, 0)]

    def rows_known_on_host(self, tensors: TopKTensors) -> Tensor | None:
        return tensors.mask
