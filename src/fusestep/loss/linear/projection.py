"""One head's GEMMs: its logits and its gradients, a chunk of rows at a time, as a plan has them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._kernels.tensors.memory import readable
from ..._kernels.tensors.pages import new_buffer, with_huge_pages
from ..autograd.base import Flags
from . import gemms
from .chosen_rows import ChosenRows, Chunk, take
from .operands import Operands
from .plan import HeadPlan, PartPlan, Plan, gradient_dtype, row_stride, spans


def _scratch(like: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    # Not from the pool: there, it would lie idle through backward, where a model's peak is.
    return with_huge_pages(like.new_empty(shape, dtype=dtype))


def empty_logits(
    head: Operands, rows: int, dtype: torch.dtype, device_gemms: gemms.Gemms
) -> Tensor:
    """With the padding that the device's GEMMs like."""
    classes = head.parts[0].shape[0]
    return _scratch(head.hidden, dtype, rows, row_stride(device_gemms, classes))


def _part(matrix: Tensor, axis: int, span: slice) -> Tensor:
    """The matrix itself if that is all of it, since even a view takes a microsecond."""
    length = span.stop - span.start
    return matrix if length == matrix.shape[axis] else matrix.narrow(axis, span.start, length)


def _corner(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return _part(_part(matrix, 0, slice(0, rows)), 1, slice(0, columns))


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    return new_buffer(tensor, tensor.shape, dtype).copy_(tensor)


def scaled_gradient(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Uses up `grad`. A GPU also narrows it to its operand's `dtype`, in the same pass.

    A CPU would do that through a wide temporary, so there it is left to autograd.
    """
    narrows = not grad.is_cpu and grad.dtype is not dtype
    return torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype) if narrows else grad)


class _Part:
    """One of a head's matrices, and its gradient."""

    def __init__(self, weight: Tensor, plan: PartPlan, device_gemms: gemms.Gemms, piece_rows: int):
        self.weight = weight
        self.plan = plan
        self.gemms = device_gemms
        self.piece_rows = piece_rows
        self._operand: Any = None  # The weight as the GEMMs read it, or memory for a tile of that.
        self._sum: Any = None
        self._only_chunk: Any = None

    def _spans(self, longest: int = 0) -> tuple[slice, ...]:
        return spans(self.weight.shape[0], longest, self.gemms.alignment)

    def tiles(self) -> Iterator[tuple[slice, Tensor]]:
        """Some classes, and their weights in the GEMMs' dtype."""
        tile_classes = self.plan.tile_classes
        if self._operand is None:  # Not before, since FSDP may have freed a head that is not read.
            self._operand = self.weight = readable("linear_weight", self.weight, strided=True)
            classes, width = self.weight.shape
            if self.plan.converts_whole:
                whole = _scratch(self.weight, self.gemms.dtype, classes, width)
                self._operand = whole.copy_(self.weight)
            elif tile_classes:
                rows = min(classes, tile_classes)
                self._operand = _scratch(self.weight, self.gemms.dtype, rows, width)
        for span in self._spans(tile_classes):
            if tile_classes:
                yield span, self._operand[: span.stop - span.start].copy_(self.weight[span])
            else:
                yield span, _part(self._operand, 0, span)

    def accumulate(self, total: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
        if total.dtype in (self.gemms.dtype, self.gemms.product_dtype):
            gemms.multiply(total, a, b, add=add)
            return
        for rows, product in self._pieces(a, b):
            (total[rows].add_ if add else total[rows].copy_)(product)

    def _pieces(self, a: Tensor, b: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Some rows of a @ b, in the widest dtype that a GEMM gives."""
        shape = (min(len(a), self.piece_rows), b.shape[1])
        piece = a.new_empty(shape, dtype=self.gemms.product_dtype)
        for rows in spans(len(a), self.piece_rows, self.gemms.alignment):
            product = piece[: rows.stop - rows.start]
            gemms.multiply(product, a[rows], b, add=False)
            yield rows, product

    def add_gradient(self, grad: Tensor, x: Tensor) -> None:
        if self.plan.narrows:
            self._only_chunk = grad, x
            return
        is_first = self._sum is None
        if is_first:
            self._sum = new_buffer(x, self.weight.shape, self.plan.sum_dtype)
        for span in self._spans():
            total = _part(self._sum, 0, span)
            self.accumulate(total, _part(grad, 1, span).T, x, add=not is_first)

    def rescale(self, ratio: Tensor) -> None:
        if self._sum is not None:
            self._sum *= ratio

    def free_scratch(self) -> None:
        self._operand = None

    def gradient(self, factor: Tensor | None) -> Tensor:
        if not self.plan.narrows:
            total = _converted(self._sum, self.plan.gradient_dtype)
            return total if factor is None else scaled_gradient(total, factor, self.weight.dtype)
        grad, x = self._only_chunk
        result = new_buffer(x, self.weight.shape, self.weight.dtype)
        for rows, product in self._pieces(grad.T, x):
            result[rows] = product if factor is None else product.mul_(factor)
        return result


class Projection:
    """Gives each chunk's logits in one reused buffer, and sums the gradients."""

    def __init__(
        self,
        head: Operands,
        plan: Plan,
        head_plan: HeadPlan,
        rows: ChosenRows,
        wanted: Flags,
        kept: Tensor | None,
    ) -> None:
        """`kept` is memory for the logits of the only chunk."""
        self.head = head
        self.gemms = plan.gemms
        self.hidden_sum_dtype = head_plan.hidden_sum_dtype
        self.classes = head.parts[0].shape[0]
        self.hidden = readable("input", head.hidden, strided=True)
        if self.hidden.ndim != 2:
            self.hidden = self.hidden.reshape(rows.shape.numel(), self.hidden.shape[-1])
        parts = [
            _Part(weight, part_plan, plan.gemms, head_plan.piece_rows)
            for weight, part_plan in zip(head.parts, head_plan.parts, strict=True)
        ]
        # The narrowest comes first, so that 16-bit logits are first rounded while they are small.
        self.parts = sorted(parts, key=lambda part: part.weight.shape[1])
        wants_hidden, wants_bias, *wants_parts = wanted or [False] * (2 + len(parts))
        self.learning = [part for part, wants in zip(parts, wants_parts, strict=True) if wants]

        chunk_rows = min(plan.chunk_rows, rows.total)
        self._logits: Any = kept
        if kept is None:
            self._logits = empty_logits(head, chunk_rows, plan.logits_dtype, plan.gemms)
        elif len(kept) > chunk_rows:
            kept[chunk_rows:] = 0  # An op's results must be the same at every call.
        self._narrow: Any = None
        if any(wanted) and plan.logits_dtype is not plan.gemms.dtype:
            self._narrow = empty_logits(head, chunk_rows, plan.gemms.dtype, plan.gemms)
        self._hidden_grad = self._bias_grad = None
        if wants_hidden:
            dtype = gradient_dtype(plan.gemms, head.hidden.dtype)
            self._hidden_grad = new_buffer(self.hidden, self.hidden.shape, dtype)
            if rows.numbers is not None:
                self._hidden_grad.zero_()
        if wants_bias:
            self._bias_grad = new_buffer(self.hidden, (self.classes,), plan.gemms.real).zero_()

    def logits(self, chunk: Chunk, are_kept: bool) -> Tensor:
        self._x = take(self.hidden, chunk.among_all)
        if self._x.dtype is not self.gemms.dtype:
            self._x = self._x.to(self.gemms.dtype)
        logits = _corner(self._logits, len(self._x), self.classes)
        if are_kept:
            return logits
        has_terms = self.head.bias is not None
        if self.head.bias is not None:
            logits.copy_(readable("linear_bias", self.head.bias, strided=True))
        for part in self.parts:
            x = _part(self._x, 1, part.plan.features)
            for span, tile in part.tiles():
                gemms.multiply(_part(logits, 1, span), x, tile.T, add=has_terms)
            has_terms = True
        return logits

    def narrow_memory(self) -> Tensor | None:
        """For the gradient of the last `logits`, if the GEMMs take a narrower dtype than theirs."""
        return None if self._narrow is None else _corner(self._narrow, len(self._x), self.classes)

    def add_gradient(self, chunk: Chunk, grad: Tensor, live: Tensor | None) -> None:
        """`grad` is that of the last `logits`. It is 0 in the rows that are not `live`."""
        if grad.dtype is not self.gemms.dtype:
            grad = _corner(self._narrow, *grad.shape).copy_(grad)
        if self._hidden_grad is not None:
            self._write_hidden_gradient(self._hidden_grad, chunk.among_all, grad)
        x = self._x
        if self.learning and live is not None:  # The other rows may hold NaN.
            x = x.masked_fill(~live.unsqueeze(1), 0)
        for part in self.learning:
            part.add_gradient(grad, _part(x, 1, part.plan.features))
        if self._bias_grad is not None and self.gemms.rounds:
            for row in grad:  # `sum` would first widen the whole chunk
                self._bias_grad += row
        elif self._bias_grad is not None:
            self._bias_grad += grad.sum(0, dtype=self.gemms.real)

    def _write_hidden_gradient(self, whole: Tensor, rows: Any, grad: Tensor) -> None:
        is_direct = not isinstance(rows, Tensor) and whole.dtype is self.hidden_sum_dtype
        if is_direct:
            total = take(whole, rows)
        else:
            total = self._x.new_empty(self._x.shape, dtype=self.hidden_sum_dtype)
        for part in self.parts:
            features = _part(total, 1, part.plan.features)
            for span, tile in part.tiles():
                part.accumulate(features, _part(grad, 1, span), tile, add=span.start > 0)
        if not is_direct:
            whole[... if rows is None else rows] = _converted(total, whole.dtype)

    def rescale(self, ratio: Tensor) -> None:
        """Multiply the gradients so far."""
        for total in (self._hidden_grad, self._bias_grad):
            if total is not None:
                total *= ratio
        for part in self.learning:
            part.rescale(ratio)

    def gradients(self, factor: Tensor | None) -> list[Tensor]:
        """The wanted ones, times any factor. It cannot be used after this."""
        self._logits = self._narrow = None
        for part in self.parts:
            part.free_scratch()
        grads = []
        pairs = ((self._hidden_grad, self.head.hidden), (self._bias_grad, self.head.bias))
        for grad, operand in pairs:
            if grad is not None and operand is not None:
                grad = _converted(grad, gradient_dtype(self.gemms, operand.dtype))
                grad = grad if grad.shape == operand.shape else grad.view(operand.shape)
                grads.append(grad if factor is None else grad.mul_(factor))
        return grads + [part.gradient(factor) for part in self.learning]
