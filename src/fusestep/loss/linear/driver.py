"""Runs a row loss on chunks of logits, which their gradient then overwrites.

What forward keeps for backward is chosen in `keeping`. If it keeps gradients or logits, the loss
takes three GEMMs in all. If it keeps nothing, backward computes the logits a second time.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import compress, zip_longest
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..._kernels import backend_for, reference
from ..._kernels.contract import working_dtype
from ..._kernels.reference.slices import TEMPORARIES, rows_a_slice
from ..._kernels.tensors.memory import readable
from ..._kernels.transfers import to_device
from ..._torch import process_group
from ..autograd import scaled_gradients
from ..base import Flags, Loss, Tensors
from ..rows.base import RowLoss
from ..rows.weights import reduced
from .chosen_rows import ChosenRows, choose_rows, take_rows, with_flat_rows
from .gemms import rounds_products
from .keeping import what_to_keep
from .projection import (
    Projection,
    empty_logits,
    gradient_dtype,
    logits_dtype,
    rows_a_chunk,
    scratch_budget,
)

Row = TypeVar("Row", bound=RowLoss)
_NO_GRADIENTS = (False, False, False)


class _Pass(NamedTuple):
    """The results of one pass over the chunks."""

    outputs: list[Tensor]
    grads: list[Tensor]  # the wanted ones
    factor: Tensor  # which has yet to multiply them


def chunked(
    row_loss: Row, tensors: Tensors, dtype: torch.dtype, max_scratch_bytes: int | None
) -> "Chunked[Row]":
    """For a call with these tensors, of which the first three are the differentiable head's."""
    early, keeps_logits = what_to_keep(row_loss, tensors, dtype, max_scratch_bytes)
    return Chunked(row_loss, dtype, max_scratch_bytes, early, keeps_logits)


@dataclass
class Chunked(Loss, Generic[Row]):
    """Takes (hidden, weight, bias) in place of each tensor of logits."""

    row_loss: Row
    dtype: torch.dtype  # of the GEMMs' operands
    max_scratch_bytes: int | None
    early: Flags
    keeps_logits: bool = False
    group: str = ""  # the process group over which the classes are split,
    widest_shard: int = 0  # and the most that a rank has: all must cut the same chunks

    operands = 3

    @property
    def outputs(self) -> tuple[bool, ...]:
        return self.row_loss.outputs

    @property
    def keeps_under_hooks(self) -> bool:
        return self.row_loss.reduction != "none"

    def forward(self, tensors: Tensors) -> list[Tensor]:
        if not any(self.early):
            logits = self._empty_kept_logits(tensors)
            return [*self._run(tensors, [], _NO_GRADIENTS, logits).outputs, *logits]
        one = tensors[0].new_ones((), dtype=working_dtype(self.dtype))
        outputs, grads, factor = self._run(tensors, [one], self.early)
        return [*outputs, factor, *grads]

    def empty_results(self, tensors: Tensors) -> list[Tensor]:
        outputs = self.row_loss.empty_results(self._with_blank_logits(tensors))[: len(self.outputs)]
        if not any(self.early):
            return [*outputs, *self._empty_kept_logits(tensors)]
        early = compress(tensors, self.early)
        grads = [t.new_empty(t.shape, dtype=gradient_dtype(t, self.dtype)) for t in early]
        return [*outputs, outputs[0].new_empty(()), *grads]

    def backward(
        self, tensors: Tensors, kept: Tensors, upstreams: Tensors, wanted: Flags, inplace: bool
    ) -> list[Tensor]:
        # The factor goes into the logits' gradient, which spares a pass over the head's. In
        # float16, that would underflow.
        is_final = self.dtype is not torch.float16
        _, grads, factor = self._run(tensors, upstreams, wanted, kept, is_final)
        return grads if is_final else scaled_gradients(grads, factor, tensors, wanted)

    def reference(self, tensors: Tensors) -> list[Tensor]:
        (heads, others), device, loss = self._split(tensors), tensors[0].device, self.row_loss
        others = [None if tensor is None else to_device(tensor, device) for tensor in others]
        live = loss.live_rows([*self._with_blank_logits(tensors)[: loss.heads], *others])
        logits, wide = [], self._logits_dtype(device)
        for operands in heads:
            x, weight, bias = (t if t is None else t.to(self.dtype).to(wide) for t in operands)
            with torch.autocast(device.type, enabled=False):
                logits.append(_linear_of_live_rows(x, weight, bias, live, loss.covers_all_rows))
        return loss.reference([*logits, *others])

    def _logits_dtype(self, device: torch.device) -> torch.dtype:
        return logits_dtype(self.row_loss.wide_logits, self.dtype, device)

    def _empty_kept_logits(self, tensors: Tensors) -> list[Tensor]:
        """For each head, if they are kept."""
        heads = self._split(tensors)[0] if self.keeps_logits else []
        dtype = self._logits_dtype(tensors[0].device)
        return [
            empty_logits(x, math.prod(x.shape[:-1]), weight.shape[0], dtype)
            for x, weight, _ in heads
        ]

    def _split(self, tensors: Tensors) -> tuple[list[Tensors], Tensors]:
        """Each head's three operands, and the row loss's other tensors."""
        end = 3 * self.row_loss.heads
        return [tensors[first : first + 3] for first in range(0, end, 3)], tensors[end:]

    def _with_blank_logits(self, tensors: Tensors) -> list[Any]:
        """The row loss's tensors, with logits that take no memory."""
        heads, others = self._split(tensors)
        blank = tensors[0].new_empty((), dtype=self.dtype)
        return [*(blank.expand(*x.shape[:-1], weight.shape[0]) for x, weight, _ in heads), *others]

    def _run(
        self,
        tensors: Tensors,
        upstreams: Tensors,
        wanted: Flags,
        kept_logits: Tensors = (),
        is_final: bool = False,
    ) -> _Pass:
        """A pass that wants no gradient fills `kept_logits`. One that wants some uses them up.

        With `is_final`, the gradients lack no factor.
        """
        device, shape, loss = tensors[0].device, tensors[0].shape[:-1], self.row_loss
        inputs = self._with_blank_logits(tensors)
        inputs[loss.heads :] = map(_readable, inputs[loss.heads :])
        loss.check_rows(inputs)
        chosen = choose_rows(
            loss.live_rows(inputs), shape.numel(), device, not loss.covers_all_rows
        )

        factor, divisor = torch.ones((), dtype=working_dtype(self.dtype), device=device), None
        if loss.reduction == "mean":
            divisor = loss.divisor(inputs).to(factor.dtype)
            # With no live rows the mean may be NaN, but its gradient is 0.
            any_live = factor * chosen.total > 0 if chosen.live is None else chosen.live.any()
            factor = torch.where(any_live, 1 / divisor, 0)
        if loss.reduction != "none":
            upstreams = [upstream.expand(shape) for upstream in upstreams]

        blanks = with_flat_rows(inputs[: loss.heads], None, shape, device)
        inputs = blanks + with_flat_rows(inputs[loss.heads :], loss.per_row, shape, device)
        upstreams = with_flat_rows(list(map(_readable, upstreams)), None, shape, device)
        scale = None
        if any(wanted):
            scale = factor if is_final else self._scale(inputs, upstreams, chosen, factor)
        if scale is not None:
            upstreams = [None if upstream is None else upstream * scale for upstream in upstreams]
            factor = torch.where(scale == 0, 0, factor / scale)
        with torch.autocast(device.type, enabled=False):
            heads, chunk_rows = self._projections(tensors, chosen, wanted, kept_logits, is_final)
            outputs = self._run_chunks(heads, chunk_rows, chosen, inputs, upstreams, wanted)
        grads = heads[0].gradients()

        if self.group and wanted[0]:
            total = grads[0].to(factor.dtype) * factor  # each rank has its own factor
            dist.all_reduce(total, group=process_group(self.group))
            grads[0].copy_(torch.where(factor == 0, 0, total / factor))
        # Detached, since autograd would not let the caller change a view in place.
        outputs = [output.view((*shape, *output.shape[1:])).detach() for output in outputs]
        outputs[0] = reduced(outputs[0], loss.reduction, divisor)
        return _Pass(outputs, grads, factor)

    def _scale(
        self, inputs: Tensors, upstreams: Tensors, chosen: ChosenRows, factor: Tensor
    ) -> Tensor | None:
        """What to multiply the logits' gradient by before it is rounded to 16 bits, if anything."""
        if rounds_products(self.dtype, factor.device):
            return factor  # applied later, it would round the results a second time
        if self.dtype is not torch.float16 or not (chosen.total and inputs[0].shape[1]):
            return None
        # A power of two that lifts it near the top of float16's range. Without that, small
        # probabilities underflow before a loss scale can reach them.
        if (bounds := self.row_loss.gradient_bound(inputs, upstreams)) is None:
            return None
        bounds = bounds if chosen.live is None else bounds.where(chosen.live, 0)
        bound = (bounds if chosen.numbers is None else bounds[chosen.numbers]).max()
        return (13 - bound.log2().ceil().clamp(-100, 100)).exp2()

    def _projections(
        self,
        tensors: Tensors,
        chosen: ChosenRows,
        wanted: Flags,
        kept_logits: Tensors,
        is_final: bool,
    ) -> tuple[list[Projection], int]:
        """One for each head, with its memory; and the number of rows in a chunk."""
        device, (operands, _) = tensors[0].device, self._split(tensors)
        budget = scratch_budget(self.max_scratch_bytes, device)
        heads = [
            Projection(each, self.dtype, self._logits_dtype(device), budget) for each in operands
        ]
        if kept_logits:
            size = max(chosen.total, 1)
        else:
            needs = [h.scratch(self.widest_shard or h.classes, h is heads[0]) for h in heads]
            temporaries = partial(self._temporary_bytes, heads[0])
            is_strict = self.max_scratch_bytes is not None
            size = rows_a_chunk(chosen.total, needs, temporaries, budget, is_strict)
        chunks, is_filled = -(-chosen.total // size), bool(kept_logits) and any(wanted)
        for head, kept in zip_longest(heads, kept_logits):
            head_wanted = wanted if head is heads[0] else _NO_GRADIENTS
            head.allocate(min(size, chosen.total), chunks, head_wanted, kept, is_filled, is_final)
        return heads, size

    def _temporary_bytes(self, head: Projection, rows: int) -> int:
        classes, count = self.widest_shard or head.classes, self.row_loss.temporaries
        if backend_for(head.weight.device) is reference:
            count += self.row_loss.heads * TEMPORARIES
        return count * rows_a_slice(rows, classes) * classes * head.real.itemsize

    def _run_chunks(
        self,
        heads: list[Projection],
        chunk_rows: int,
        chosen: ChosenRows,
        inputs: Tensors,
        upstreams: Tensors,
        wanted: Flags,
    ) -> list[Tensor]:
        """The unreduced outputs. `inputs` are the row loss's, with one axis of rows."""
        loss = self.row_loss.unreduced()
        outputs = [output.zero_() for output in loss.empty_results(inputs)[: len(self.outputs)]]
        for start in range(0, chosen.total, chunk_rows):
            rows = chosen.chunk(start, chunk_rows)
            chunk = [head.logits(rows) for head in heads]
            chunk += take_rows(inputs[loss.heads :], loss.per_row, rows)
            results = loss.forward(chunk)
            for output, part in zip(outputs, results, strict=False):
                output[rows] = part
            if any(wanted):
                kept, parts = results[len(loss.outputs) :], take_rows(upstreams, None, rows)
                (grad,) = loss.backward(chunk, kept, parts, [True], True)
                heads[0].add_gradient(
                    rows, grad, None if chosen.live is None else chosen.live[rows]
                )
        return outputs


def _readable(tensor: Tensor | None) -> Any:
    return None if tensor is None else readable("an input of the loss", tensor, strided=True)


def _linear_of_live_rows(x: Any, weight: Any, bias: Any, live: Any, all_values: bool) -> Tensor:
    """Only live rows are differentiated, since another's NaN would reach the weight as 0 * NaN."""
    if live is None:
        return F.linear(x, weight, bias)
    live = live.reshape((*x.shape[:-1], 1))
    logits = F.linear(torch.where(live, x, 0), weight, bias)
    return torch.where(live, logits, F.linear(x, weight, bias).detach()) if all_values else logits
