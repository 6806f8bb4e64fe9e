"""A row loss on linear heads, as autograd sees it.

Forward keeps what the plan chooses. Backward makes its gradients of that if it can, and otherwise
computes the logits again, so any upstream gradient is served whatever was kept.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._kernels.contract import working_dtype
from ..._kernels.transfers import is_capturing, to_device
from ..._torch import saved_tensor_hooks
from ..autograd import modes
from ..autograd.base import Flags, Loss, Tensors
from ..rows.base import RowLoss
from .chosen_rows import count_rows
from .driver import Job, Options, request_for, run_pass
from .gemms import Gemms, gemms_on
from .operands import LinearTensors, Operands, listed, with_blank_logits
from .plan import (
    GRADIENTS,
    LOGITS,
    ROW_GRADIENTS,
    gradient_dtype,
    logits_dtype,
    plan_for,
    what_to_keep,
)
from .projection import empty_logits, scaled_gradient

Row = TypeVar("Row", bound=RowLoss)


def chunked(
    row_loss: Row, tensors: LinearTensors, options: Options, upstream: str = "rows"
) -> tuple["Chunked[Row]", list[Any]]:
    """The loss, and its tensors as a list. `upstream` is as `what_to_keep` has it."""
    flat = [*(tensor for head in tensors.heads for tensor in listed(head)), *tensors.others]
    student = tensors.heads[0]
    learns = [modes.any_requires_grad([operand]) for operand in listed(student)]
    is_traced = modes.intercepted(flat) or modes.needs_torch_operations(flat)
    if row_loss.reduction != "none":
        upstream = "sum"
    elif upstream == "sum" and (is_traced or is_capturing() or not any(learns[1:])):
        upstream = "rows"  # A graph cannot check for a sum, and a frozen head has no need to.

    live_count = None
    if any(learns) and not is_traced:
        live_count = count_rows(row_loss, with_blank_logits(row_loss, tensors, options.dtype))
    rows = math.prod(student.hidden.shape[:-1]) if live_count is None else live_count
    sizes = [rows, *(size for head in tensors.heads for part in head.parts for size in part.shape)]
    request = request_for(row_loss, options, tensors, learns, rows)
    would_be_dropped = row_loss.reduction == "none" and not is_traced and saved_tensor_hooks()
    may_keep_logits = all(map(_is_known, sizes)) and not would_be_dropped
    keeps = what_to_keep(request, upstream, may_keep_logits)
    if options.max_scratch_bytes is not None and keeps != LOGITS and not is_traced:
        plan_for(request._replace(is_backward=True))  # Forward refuses what backward would.
    part_counts = [len(head.parts) for head in tensors.heads]
    return Chunked(
        row_loss, options, part_counts, _itemsizes(student), learns, keeps, live_count
    ), flat


def _itemsizes(head: Operands) -> list[int]:
    return [operand.dtype.itemsize for operand in (head.hidden, *head.parts)]


def _is_known(size: Any) -> bool:
    """False for a size that a compiled graph leaves open, since that must serve any."""
    if not torch.compiler.is_compiling() and isinstance(size, int):
        return True
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(size)


@dataclass
class Chunked(Loss, Generic[Row]):
    """Takes a head's `Operands` in place of each tensor of logits."""

    row_loss: Row
    options: Options
    part_counts: Sequence[int]  # of each head
    itemsizes: Sequence[int]  # at the call
    learns: Flags  # for each of the first head's operands
    keeps: str
    kept_rows: int | None  # Of logits. None is all of them, as an op's shapes must have it.

    @property
    def operands(self) -> int:
        return len(self.learns)

    @property
    def outputs(self) -> tuple[bool, ...]:
        return self.row_loss.outputs

    @property
    def keeps_gradients(self) -> bool:
        """They come after the factor that they lack."""
        return self.keeps in (GRADIENTS, ROW_GRADIENTS)

    @property
    def keeps_under_hooks(self) -> bool:
        return self.keeps_gradients or self.row_loss.reduction != "none"

    def named(self, tensors: Tensors) -> LinearTensors:
        rest = iter(tensors)
        heads = [
            Operands(next(rest), next(rest), tuple(islice(rest, count)))
            for count in self.part_counts
        ]
        return LinearTensors(heads, list(rest))

    def forward(self, tensors: LinearTensors) -> list[Tensor]:
        if self.keeps_gradients:
            one = tensors.heads[0].hidden.new_ones((), dtype=working_dtype(self.options.dtype))
            upstreams = [one, *[None] * (sum(self.outputs) - 1)]
            results = run_pass(self.row_loss, self.options, tensors, Job(self.learns, upstreams))
            factor = one if results.factor is None else results.factor
            return [*results.outputs, factor, *results.grads]
        logits = self._empty_logits(tensors)
        results = run_pass(self.row_loss, self.options, tensors, Job(kept_logits=logits))
        return [*results.outputs, *logits]

    def empty_results(self, tensors: LinearTensors) -> list[Tensor]:
        blank = with_blank_logits(self.row_loss, tensors, self.options.dtype)
        outputs = self.row_loss.empty_results(blank)[: len(self.outputs)]
        if not self.keeps_gradients:
            return [*outputs, *self._empty_logits(tensors)]
        gemms = self._gemms(tensors)
        grads = [
            operand.new_empty(operand.shape, dtype=gradient_dtype(gemms, operand.dtype))
            for operand in compress(listed(tensors.heads[0]), self.learns)
        ]
        return [*outputs, outputs[0].new_empty(()), *grads]

    def finish_gradients(
        self,
        tensors: LinearTensors,
        kept: Tensors,
        upstreams: Tensors,
        wanted: Flags,
        is_traced: bool,
    ) -> list[Tensor] | None:
        upstream, *of_other_outputs = upstreams
        if list(wanted) != list(self.learns) or any(u is not None for u in of_other_outputs):
            return None
        if self.keeps == ROW_GRADIENTS:
            live = self._live_rows(tensors)
            upstream = (upstream if live is None else upstream.where(live, 0)).unsqueeze(-1)
        elif self.row_loss.reduction == "none":
            upstream = None if is_traced else self._common_value(upstream, tensors)
            if upstream is None:
                return None
        missing_factor, *grads = kept
        factor = upstream * missing_factor
        if is_traced:
            return [grad * factor for grad in grads]
        if not self._may_narrow(tensors):
            return [grad.mul_(factor) for grad in grads]
        operands = compress(listed(tensors.heads[0]), wanted)
        return [
            scaled_gradient(grad, factor, operand.dtype)
            for grad, operand in zip(grads, operands, strict=True)
        ]

    def _may_narrow(self, tensors: LinearTensors) -> bool:
        """Not if a saved-tensor hook has narrowed an operand whose gradient is to stay wide."""
        return _itemsizes(tensors.heads[0]) == list(self.itemsizes)

    def _common_value(self, upstream: Tensor, tensors: LinearTensors) -> Tensor | None:
        """The upstream gradient of every live row, if they all have the same."""
        if any(upstream.stride()):  # That of a sum is one number, expanded.
            if is_capturing():
                return None
            live = self._live_rows(tensors)
            upstream = upstream.reshape(-1) if live is None else upstream[live]
            if not (upstream == upstream[:1]).all():
                return None
        return upstream.reshape(-1)[:1].sum()  # There may be no rows.

    def backward(
        self,
        tensors: LinearTensors,
        kept: Tensors,
        upstreams: Tensors,
        wanted: Flags,
        inplace: bool,
    ) -> list[Tensor]:
        logits = kept if self.keeps == LOGITS else ()
        job = Job(wanted, upstreams, logits, is_backward=True, may_narrow=self._may_narrow(tensors))
        return run_pass(self.row_loss, self.options, tensors, job).grads

    def reference(self, tensors: LinearTensors) -> list[Tensor]:
        loss = self.row_loss
        device = tensors.heads[0].hidden.device
        live = self._live_rows(tensors)
        wide = logits_dtype(self._gemms(tensors), loss.wide_logits)

        def rounded(operand: Any) -> Any:
            return None if operand is None else operand.to(self.options.dtype).to(wide)

        logits = []
        for hidden, bias, parts in tensors.heads:
            weight = rounded(parts[0]) if len(parts) == 1 else torch.cat([*map(rounded, parts)], 1)
            operands = (rounded(hidden), weight, rounded(bias))
            with torch.autocast(device.type, enabled=False):
                logits.append(_linear_of_live_rows(*operands, live, loss.covers_all_rows))
        others = [None if other is None else to_device(other, device) for other in tensors.others]
        return loss.reference(loss.named([*logits, *others]))

    def _gemms(self, tensors: LinearTensors) -> Gemms:
        return gemms_on(tensors.heads[0].hidden.device, self.options.dtype)

    def _live_rows(self, tensors: LinearTensors) -> Tensor | None:
        blank = with_blank_logits(self.row_loss, tensors, self.options.dtype)
        live = self.row_loss.live_rows(blank)
        return None if live is None else to_device(live, blank.logits.device)

    def _empty_logits(self, tensors: LinearTensors) -> list[Tensor]:
        """For each head, if they are kept."""
        if self.keeps != LOGITS:
            return []
        gemms = self._gemms(tensors)
        dtype = logits_dtype(gemms, self.row_loss.wide_logits)
        rows = self.kept_rows
        if rows is None:
            rows = math.prod(tensors.heads[0].hidden.shape[:-1])
        return [empty_logits(head, rows, dtype, gemms) for head in tensors.heads]


def _linear_of_live_rows(x: Any, weight: Any, bias: Any, live: Any, all_values: bool) -> Tensor:
    """Only live rows are differentiated, since another's NaN would reach the weight as 0 * NaN."""
    if live is None:
        return F.linear(x, weight, bias)
    live = live.reshape((*x.shape[:-1], 1))
    logits = F.linear(torch.where(live, x, 0), weight, bias)
    if not all_values:
        return logits
    return torch.where(live, logits, F.linear(x, weight, bias).detach())
