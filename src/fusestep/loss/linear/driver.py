"""Runs a row loss on chunks of logits, which their gradient then overwrites.

For a mean or a sum, the gradients are known up to one factor as soon as a chunk's logits are, so
forward computes them: three GEMMs in all. Unreduced losses must wait for their upstream gradients,
and compute the logits a second time.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..._kernels.contract import working_dtype
from ..._kernels.tensors.memory import readable
from ..._torch import process_group
from ..autograd import Flags, Loss, scaled_gradients
from ..modes import Tensors, any_requires_grad
from ..row_weights import reduced
from .gemms import rounds_products
from .projection import Projection, gradient_dtype, rows_a_chunk, scratch_budget


class RowLoss(Loss):
    """A loss whose first tensors are logits, classes last. Only the first has a gradient.

    Outputs have the rows' axes first, and are 0 in rows that are not live.
    """

    heads = 1  # how many tensors of logits it takes
    per_row: tuple[bool, ...]  # for each of its other tensors: whether it has the rows' axes first
    wide_logits = False  # whether 16-bit GEMMs should give float32 logits, where they can

    @property
    def covers_all_rows(self) -> bool:
        """Whether some detached output is defined in the rows that are not live."""
        return False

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

    def divisor(self, tensors: Tensors) -> Tensor:
        """Of the mean, for a loss that has one."""
        raise NotImplementedError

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
    dtype: torch.dtype  # of the GEMMs' operands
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
        early = compress(tensors, self.early)
        grads = [t.new_empty(t.shape, dtype=gradient_dtype(t, self.dtype)) for t in early]
        return [*outputs, outputs[0].new_empty(()), *grads] if grads else outputs

    def backward(
        self, tensors: Tensors, kept: Tensors, upstreams: Tensors, wanted: Flags, inplace: bool
    ) -> list[Tensor]:
        _, factor, grads = self._run(tensors, upstreams, wanted)
        return scaled_gradients(grads, factor, tensors, wanted)

    def reference(self, tensors: Tensors) -> list[Tensor]:
        heads, others = self._split(tensors)
        others = [None if t is None else t.to(tensors[0].device) for t in others]
        live = self.rows.live_rows([*self._shapes_only(tensors)[: len(heads)], *others])
        logits, wide = [], self._logits_dtype(tensors[0].device)
        for operands in heads:
            x, weight, bias = (t if t is None else t.to(self.dtype).to(wide) for t in operands)
            with torch.autocast(tensors[0].device.type, enabled=False):
                logits.append(
                    _linear_of_live_rows(x, weight, bias, live, self.rows.covers_all_rows)
                )
        return self.rows.reference([*logits, *others])

    def _logits_dtype(self, device: torch.device) -> torch.dtype:
        wide = self.rows.wide_logits and not rounds_products(self.dtype, device)
        return working_dtype(self.dtype) if wide else self.dtype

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
        device, shape, loss = tensors[0].device, tensors[0].shape[:-1], self.rows
        inputs = self._shapes_only(tensors)
        inputs[loss.heads :] = map(_readable, inputs[loss.heads :])
        loss.check_rows(inputs)
        work = _work(loss.live_rows(inputs), shape.numel(), device, not loss.covers_all_rows)
        factor, divisor = torch.ones((), dtype=working_dtype(self.dtype), device=device), None
        if loss.reduction == "mean":
            divisor = loss.divisor(inputs).to(factor.dtype)
            # With no live rows the mean is NaN, but its gradient is 0.
            any_live = factor * work.rows > 0 if work.live is None else work.live.any()
            factor = torch.where(any_live, 1 / divisor, 0)
        if loss.reduction != "none":
            upstreams = [upstream.expand(shape) for upstream in upstreams]

        inputs = list(
            map(partial(_flat, shape, device), inputs, (True,) * loss.heads + loss.per_row)
        )
        upstreams = [_flat(shape, device, _readable(upstream), True) for upstream in upstreams]
        scale = self._scale(inputs, upstreams, work, factor) if any(wanted) else None
        if scale is not None:
            upstreams = [None if upstream is None else upstream * scale for upstream in upstreams]
            factor = torch.where(scale == 0, 0, factor / scale)
        with torch.autocast(device.type, enabled=False):
            outputs, head = self._run_chunks(tensors, inputs, upstreams, wanted, work)
        grads = head.gradients()

        if self.group and wanted[0]:
            total = grads[0].to(factor.dtype) * factor  # each rank has its own factor
            dist.all_reduce(total, group=process_group(self.group))
            grads[0].copy_(torch.where(factor == 0, 0, total / factor))
        # Detached, since autograd would not let the caller change a view in place.
        outputs = [output.view((*shape, *output.shape[1:])).detach() for output in outputs]
        outputs[0] = reduced(outputs[0], loss.reduction, divisor)
        return outputs, factor, grads

    def _scale(self, inputs: Tensors, upstreams: Tensors, work: "_Work", factor: Tensor) -> Any:
        """What to multiply the logits' gradient by before it is rounded to 16 bits, if anything."""
        if rounds_products(self.dtype, factor.device):
            return factor  # applied later, it would round the results a second time
        if self.dtype is not torch.float16 or not (work.rows and inputs[0].shape[1]):
            return None
        # A power of two that lifts it near the top of float16's range. Without that, small
        # probabilities underflow before a loss scale can reach them.
        bounds = self.rows.gradient_bound(inputs, upstreams)
        bounds = bounds if work.live is None else bounds.where(work.live, 0)
        bound = (bounds if work.picked is None else bounds[work.picked]).max()
        return (13 - bound.log2().ceil().clamp(-100, 100)).exp2()

    def _run_chunks(
        self, tensors: Tensors, inputs: Tensors, upstreams: Tensors, wanted: Flags, work: "_Work"
    ) -> tuple[list[Tensor], Projection]:
        """The unreduced outputs, and the first head. `inputs` are the row loss's, rows flat."""
        loss = self.rows.unreduced()
        budget = scratch_budget(self.max_scratch_bytes, inputs[0].device)
        dtypes = self.dtype, self._logits_dtype(inputs[0].device)
        heads = [Projection(operands, *dtypes, budget) for operands in self._split(tensors)[0]]
        needs = [h.scratch(self.widest_shard or h.classes, h is heads[0]) for h in heads]
        step = rows_a_chunk(work.rows, needs, budget, strict=self.max_scratch_bytes is not None)
        starts = range(0, work.rows, step)
        for head in heads:
            head.allocate(
                min(step, work.rows), len(starts), wanted if head is heads[0] else [False] * 3
            )
        outputs = [output.zero_() for output in loss.empty_results(inputs)[: len(loss.outputs)]]

        for start in starts:
            rows: Any = slice(start, start + step)
            rows = rows if work.picked is None else work.picked[rows]
            chunk = [head.logits(rows) for head in heads]
            chunk += _take(inputs[len(heads) :], rows, loss.per_row)
            results = loss.forward(chunk)
            for output, part in zip(outputs, results, strict=False):
                output[rows] = part
            if any(wanted):
                kept, parts = results[len(outputs) :], _take(upstreams, rows)
                (grad,) = loss.backward(chunk, kept, parts, [True], True)
                heads[0].add_gradient(rows, grad, *_take([work.live], rows))
        return outputs, heads[0]


class _Work(NamedTuple):
    """The rows to compute."""

    rows: int
    picked: Tensor | None = None  # their numbers, unless it is all the rows
    live: Tensor | None = None  # which of them count, unless all do


def _work(live: Tensor | None, rows: int, device: torch.device, may_skip: bool) -> _Work:
    if live is None or (live.is_cpu and live.all()):
        return _Work(rows)
    if may_skip and live.is_cpu:  # elsewhere, finding them would stall the device
        picked = live.reshape(-1).nonzero().squeeze(1)
        return _Work(len(picked), _sent(picked, device))
    return _Work(rows, None, _sent(live.reshape(-1), device))


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()  # or a large copy would wait for the device
    return tensor.to(device, non_blocking=True)


def _flat(shape: torch.Size, device: torch.device, tensor: Any, has_rows: bool) -> Any:
    if tensor is not None and has_rows:
        tensor = tensor.reshape(shape.numel(), *tensor.shape[len(shape) :])
    return None if tensor is None else _sent(tensor, device)


def _readable(tensor: Tensor | None) -> Any:
    return None if tensor is None else readable("an input of the loss", tensor, strided=True)


def _take(tensors: Tensors, rows: slice | Tensor, has_rows: Flags = ()) -> list[Any]:
    pairs = zip(tensors, has_rows or [True] * len(tensors), strict=True)
    return [tensor[rows] if tensor is not None and has else tensor for tensor, has in pairs]


def _linear_of_live_rows(x: Any, weight: Any, bias: Any, live: Any, all_values: bool) -> Tensor:
    """Only live rows are differentiated, since another's NaN would reach the weight as 0 * NaN."""
    if live is None:
        return F.linear(x, weight, bias)
    live = live.reshape((*x.shape[:-1], 1))
    logits = F.linear(torch.where(live, x, 0), weight, bias)
    return torch.where(live, logits, F.linear(x, weight, bias).detach()) if all_values else logits
