"""Runs a row loss on chunks of logits, which their gradient then overwrites.

For a mean or a sum, the gradients are known up to one factor as soon as a chunk's logits are, so
forward computes them: three GEMMs in all. Unreduced losses must wait for their upstream gradients,
and compute the logits a second time.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..._kernels.contract import working_dtype
from ..._kernels.reference.sums import sum_all
from ..._kernels.tensors.memory import readable
from ..._torch import process_group
from ..autograd import Flags, Loss
from ..modes import Tensors, any_requires_grad
from .head import Head, rows_a_chunk, scratch_budget


class RowLoss(Loss):
    """A loss whose first tensors are logits, classes last. Only the first has a gradient.

    Outputs have the rows' axes first. The differentiable ones are 0 in rows that are not live.
    """

    heads = 1  # how many tensors of logits it takes
    per_row: tuple[bool, ...]  # for each of its other tensors: whether it has the rows' axes first

    @property
    @abstractmethod
    def reduction(self) -> str:
        """Of its first output. If that is reduced, no other is differentiable."""

    @abstractmethod
    def unreduced(self) -> "RowLoss":
        """The same loss without the reduction, for logits with one axis of rows."""

    # The rest get logits that have a shape and a dtype, but no values.

    def check_rows(self, tensors: Tensors) -> None:
        """Raise for bad values, where that is cheap, while their positions are the caller's."""

    @abstractmethod
    def live_rows(self, tensors: Tensors) -> Tensor | None:
        """Which rows count. None: all of them."""

    @abstractmethod
    def divisor(self, tensors: Tensors) -> Tensor:
        """Of the mean."""

    @abstractmethod
    def gradient_bound(self, tensors: Tensors, upstreams: Tensors) -> Tensor:
        """For each row, a bound on the size of its logits' gradients."""


Rows = TypeVar("Rows", bound=RowLoss)


def early_gradients(loss: RowLoss, tensors: Tensors) -> list[bool]:
    return [loss.reduction != "none" and any_requires_grad([tensor]) for tensor in tensors[:3]]


@dataclass
class Chunked(Loss, Generic[Rows]):
    """Takes (hidden, weight, bias) in place of each tensor of logits."""

    rows: Rows
    dtype: torch.dtype  # of the GEMMs' operands, and so of the logits
    max_scratch_bytes: int | None
    early: Flags
    group: str = ""  # the process group over which the classes are split,
    widest_shard: int = 0  # and the most that a rank has: all must cut the same chunks

    operands = 3

    @property
    def outputs(self) -> tuple[bool, ...]:
        return self.rows.outputs

    def forward(self, tensors: Tensors) -> list[Tensor]:
        if self.rows.reduction == "none":
            return self._run(tensors, [], self.early)[0]
        one = tensors[0].new_ones((), dtype=working_dtype(self.dtype))
        outputs, factor, grads = self._run(tensors, [one], self.early)
        return [*outputs, factor, *grads] if grads else outputs

    def empty_results(self, tensors: Tensors) -> list[Tensor]:
        outputs = self.rows.empty_results(self._shapes_only(tensors))[: len(self.outputs)]
        shapes = [t.shape for t, early in zip(tensors, self.early, strict=False) if early]
        return outputs + [outputs[0].new_empty(shape) for shape in [(), *shapes] if shapes]

    def backward(
        self, tensors: Tensors, kept: Tensors, upstreams: Tensors, wanted: Flags, inplace: bool
    ) -> list[Tensor]:
        _, factor, grads = self._run(tensors, upstreams, wanted)
        return [grad.mul_(factor) for grad in grads]

    def reference(self, tensors: Tensors) -> list[Tensor]:
        heads, others = self._split(tensors)
        others = [None if t is None else t.to(tensors[0].device) for t in others]
        live = self.rows.live_rows([*self._shapes_only(tensors)[: len(heads)], *others])
        logits = []
        for operands in heads:
            x, weight, bias = (None if t is None else t.to(self.dtype) for t in operands)
            with torch.autocast(tensors[0].device.type, enabled=False):
                logits.append(_linear_of_live_rows(x, weight, bias, live, not all(self.outputs)))
        return self.rows.reference([*logits, *others])

    def _split(self, tensors: Tensors) -> tuple[list[Tensors], Tensors]:
        end = 3 * self.rows.heads
        return [tensors[first : first + 3] for first in range(0, end, 3)], tensors[end:]

    def _shapes_only(self, tensors: Tensors) -> list[Any]:
        """The row loss's tensors, with logits that take no memory."""
        heads, others = self._split(tensors)
        blank = tensors[0].new_empty((), dtype=self.dtype)
        return [*(blank.expand(*x.shape[:-1], weight.shape[0]) for x, weight, _ in heads), *others]

    def _run(
        self, tensors: Tensors, upstreams: Tensors, wanted: Flags
    ) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """The outputs; and a factor, with the wanted gradients that it has yet to multiply."""
        device, shape, loss = tensors[0].device, tensors[0].shape[:-1], self.rows.unreduced()
        budget = scratch_budget(self.max_scratch_bytes, device)
        heads = [Head(operands, self.dtype, budget) for operands in self._split(tensors)[0]]
        whole = self._shapes_only(tensors)
        whole[len(heads) :] = [_readable(t) for t in whole[len(heads) :]]
        self.rows.check_rows(whole)
        live = self.rows.live_rows(whole)
        # Detached outputs cover every row.
        picked, live = _rows_to_compute(live, device, may_skip=all(self.outputs))

        def flat(tensor: Any, has_rows: bool = True) -> Any:
            tensor = None if tensor is None else tensor.to(device, non_blocking=True)
            if tensor is None or not has_rows:
                return tensor
            return tensor.reshape(shape.numel(), *tensor.shape[len(shape) :])

        has_rows = (True,) * len(heads) + loss.per_row
        inputs = list(map(flat, whole, has_rows))
        if self.rows.reduction != "none":
            upstreams = [upstream.expand(shape) for upstream in upstreams]
        upstreams = [flat(_readable(upstream)) for upstream in upstreams]
        outputs = [t.zero_() for t in loss.empty_results(inputs)[: len(loss.outputs)]]
        factor = outputs[0].new_ones(())
        count = shape.numel() if picked is None else len(picked)
        if self.dtype is torch.float16 and any(wanted) and count and heads[0].classes:
            bounds = loss.gradient_bound(inputs, upstreams)
            factor = _float16_scale(bounds if live is None else bounds.where(live, 0), picked)
            upstreams = [None if upstream is None else upstream / factor for upstream in upstreams]

        needs = [head.scratch(self.widest_shard or head.classes) for head in heads]
        step = rows_a_chunk(count, needs, budget, strict=self.max_scratch_bytes is not None)
        for head in heads:
            head.allocate(min(step, count), wanted if head is heads[0] else [False] * 3)
        with torch.autocast(device.type, enabled=False):
            for start in range(0, count, step):
                rows: Any = slice(start, start + step)
                rows = rows if picked is None else picked[rows]
                chunk = [head.logits(rows) for head in heads]
                chunk += _take(inputs[len(heads) :], rows, loss.per_row)
                results = loss.forward(chunk)
                for output, part in zip(outputs, results, strict=False):
                    output[rows] = part
                if any(wanted):
                    kept, parts = results[len(outputs) :], _take(upstreams, rows)
                    (grad,) = loss.backward(chunk, kept, parts, [True], True)
                    heads[0].add_gradient(rows, grad, *_take([live], rows))

        grads = heads[0].gradients()
        if self.group and wanted[0]:
            grads[0] *= factor  # each rank has its own
            dist.all_reduce(grads[0], group=process_group(self.group))
            grads[0] /= factor
        outputs = [output.view((*shape, *output.shape[1:])) for output in outputs]
        if self.rows.reduction != "none":
            total = sum_all(outputs[0])
            if self.rows.reduction == "mean":
                divisor = self.rows.divisor(whole).to(factor.dtype)
                # With no live rows the mean is NaN, but its gradient is 0.
                any_live = live.any() if live is not None else factor.new_full((), count) > 0
                total, factor = total / divisor, torch.where(any_live, factor / divisor, 0)
            outputs[0] = total.to(factor.dtype)
        return outputs, factor, grads


def _readable(tensor: Tensor | None) -> Any:
    return None if tensor is None else readable("an input of the loss", tensor, strided=True)


def _take(tensors: Tensors, rows: slice | Tensor, has_rows: Flags = ()) -> list[Any]:
    pairs = zip(tensors, has_rows or [True] * len(tensors), strict=True)
    return [tensor[rows] if tensor is not None and has else tensor for tensor, has in pairs]


def _rows_to_compute(
    live: Tensor | None, device: torch.device, may_skip: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Their numbers, unless it is all the rows; and `live`, unless all of them are."""
    if live is None or (live.is_cpu and live.all()):
        return None, None
    live = live.reshape(-1)
    if may_skip and live.is_cpu:  # elsewhere, finding them would stall the device
        return live.nonzero().squeeze(1).to(device, non_blocking=True), None
    return None, live.to(device, non_blocking=True)


def _float16_scale(bounds: Tensor, picked: Tensor | None) -> Tensor:
    """A power of two. Divided by it, the logits' gradient is near the top of float16's range.

    Without that, small probabilities underflow before a loss scale can reach them.
    """
    bound = (bounds if picked is None else bounds[picked]).max()
    return (bound.log2().ceil().clamp(-100, 100) - 13).exp2()


def _linear_of_live_rows(x: Any, weight: Any, bias: Any, live: Any, all_values: bool) -> Tensor:
    """Only live rows are differentiated, since another's NaN would reach the weight as 0 * NaN."""
    if live is None:
        return F.linear(x, weight, bias)
    live = live.reshape((*x.shape[:-1], 1))
    logits = F.linear(torch.where(live, x, 0), weight, bias)
    return torch.where(live, logits, F.linear(x, weight, bias).detach()) if all_values else logits
