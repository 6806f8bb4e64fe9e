"""One head's logits and gradients, a chunk of rows at a time, within a budget of scratch memory."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels.contract import working_dtype
from ..._kernels.tensors.memory import readable
from ..._kernels.tensors.pages import new_buffer, with_huge_pages
from . import gemms

DEFAULT_SCRATCH = {"cpu": 100 << 20}
DEFAULT_DEVICE_SCRATCH = 1 << 30
ROW_OVERHEAD = 64  # bytes: the label, the loss, what the forward saves
# In bytes. Both should stay in cache.
LARGEST_CPU_TILE = 8 << 20  # of converted weight
LARGEST_PART = 2 << 20  # of a rounded product


class Scratch(NamedTuple):
    """The bytes of scratch memory that one head needs."""

    fixed: int
    per_row: int
    summing: int  # more, if there are several chunks


def gradient_dtype(operand: Tensor, dtype: torch.dtype, is_final: bool = False) -> torch.dtype:
    """Wide, unless GEMMs of this dtype would round it anyway, or no factor has yet to scale it."""
    may_round = is_final or gemms.rounds_products(dtype, operand.device)
    return dtype if may_round and operand.dtype is dtype else working_dtype(dtype)


def logits_dtype(wants_wide: bool, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    wide = wants_wide and not gemms.rounds_products(dtype, device)
    return working_dtype(dtype) if wide else dtype


def _row_stride(classes: int, device: torch.device) -> int:
    """Of the logits. A head too small for one aligned tile gains nothing from padding."""
    alignment = gemms.alignment(device)
    if alignment == 1 or classes <= alignment:
        return classes
    return -(-classes // alignment) * alignment


def empty_logits(like: Tensor, rows: int, classes: int, dtype: torch.dtype) -> Tensor:
    """With the padding that the device's GEMMs like."""
    return _scratch(like, dtype, rows, _row_stride(classes, like.device))


def _scratch(like: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    # Not from the pool: there, it would lie idle through backward, where a model's peak is.
    return with_huge_pages(like.new_empty(shape, dtype=dtype))


class Projection:
    """Gives each chunk's logits in one reused buffer, and sums the gradients."""

    def __init__(
        self, operands: Sequence[Any], dtype: torch.dtype, logits_dtype: torch.dtype, budget: int
    ) -> None:
        hidden, weight, bias = operands
        self.shape, (self.classes, self.width) = hidden.shape, weight.shape
        hidden = readable("input", hidden, strided=True)
        self.hidden = hidden.reshape(self.shape[:-1].numel(), self.width)
        self.weight, self.bias = weight, bias
        self.dtype, self.logits_dtype, self.real = dtype, logits_dtype, working_dtype(dtype)
        self.rounds = gemms.rounds_products(dtype, weight.device)
        self.alignment = gemms.alignment(weight.device)

        def rows_within(size: int) -> int:
            return max(1, size // max(1, self.width * dtype.itemsize))

        tile_bytes = min(budget // 8, LARGEST_CPU_TILE) if weight.is_cpu else budget // 8
        tile_rows = rows_within(tile_bytes)
        tile_rows = self._rounded_down(tile_rows) or tile_rows  # the budget comes first
        self.converted_classes = 0 if weight.dtype is dtype else tile_rows
        part_rows = rows_within(min(budget // 32, LARGEST_PART))
        self.part_rows = 2 ** (part_rows.bit_length() - 1) if self.rounds else 0  # GEMMs prefer it

    def _rounded_down(self, classes: int) -> int:
        return classes // self.alignment * self.alignment

    def scratch(self, classes: int, differentiated: bool) -> Scratch:
        size, wide = self.dtype.itemsize, self.real.itemsize
        fixed = min(classes, self.converted_classes) * self.width * size
        if self.bias is not None:
            fixed += classes * wide * (2 if self.rounds else 1)
        part = self.part_rows * self.width * (size + wide)  # torch widens it before adding it
        if self.rounds and self.weight.dtype is self.hidden.dtype is self.dtype:
            return Scratch(fixed, (classes + 3 * self.width) * size + ROW_OVERHEAD, part)
        narrowed = differentiated and self.logits_dtype is not self.dtype
        per_logit = self.logits_dtype.itemsize + (size if narrowed else 0)
        per_row = (
            _row_stride(classes, self.weight.device) * per_logit
            + self.width * (2 * size + wide)
            + ROW_OVERHEAD
        )
        return Scratch(fixed + part, per_row, 0)

    def allocate(
        self,
        chunk_rows: int,
        chunks: int,
        wanted: Sequence[bool],
        kept: Tensor | None,
        is_filled: bool,
        is_final: bool,
    ) -> None:
        """`kept` is memory for the logits of the only chunk, and may hold them already.

        `is_final` says that no factor will scale the gradients afterwards.
        """
        self._is_filled = is_filled
        # Only the weight's is large enough for a wide copy to matter.
        self._gradient_dtypes = (
            gradient_dtype(self.hidden, self.dtype),
            gradient_dtype(self.weight, self.dtype, is_final),
            self.real if self.bias is None else gradient_dtype(self.bias, self.dtype),
        )
        if any(wanted) or not is_filled:  # FSDP may since have freed a teacher's head
            self.weight = readable("linear_weight", self.weight, strided=True)
            self.bias = None if self.bias is None else readable("linear_bias", self.bias)

        def new(dtype: torch.dtype, *shape: int) -> Tensor:
            return new_buffer(self.weight, shape, dtype)

        if kept is None:
            self._logits = empty_logits(self.weight, chunk_rows, self.classes, self.logits_dtype)
        else:
            self._logits = kept[:chunk_rows]
            kept[chunk_rows:] = 0  # an op's results must be the same at every call
        self._grad = self._logits
        if any(wanted) and self.logits_dtype is not self.dtype:
            self._grad = _scratch(self.weight, self.dtype, *self._logits.shape)
        tile_rows = min(self.classes, self.converted_classes)
        self._tile = _scratch(self.weight, self.dtype, tile_rows, self.width)
        self._hidden_grad = self._weight_grad = self._bias_grad = None
        self._summing = False
        if wanted[0]:
            self._hidden_grad = new(self._gradient_dtypes[0], *self.hidden.shape).zero_()
        if wanted[1]:
            dtype = self.real if chunks > 1 else self._gradient_dtypes[1]
            self._weight_grad = new(dtype, *self.weight.shape)
        if wanted[2]:
            self._bias_grad = new(self.real, self.classes).zero_()

    def _spans(self, longest: int = 0) -> list[slice]:
        """Of the classes. Those past the last multiple of the alignment make one of their own."""
        aligned = self._rounded_down(self.classes) if longest % self.alignment == 0 else 0
        starts = {*range(0, self.classes, longest or max(1, self.classes)), aligned, self.classes}
        return list(starmap(slice, pairwise(sorted(starts))))

    def _tiles(self) -> Iterator[tuple[slice, Tensor]]:
        for classes in self._spans(self.converted_classes):
            tile = self.weight[classes]
            yield classes, self._tile[: len(tile)].copy_(tile) if self.converted_classes else tile

    def _accumulate(self, total: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
        if total.dtype is self.dtype or not self.rounds:
            gemms.multiply(total, a, b, add=add)
        else:
            gemms.add_rounded_product(total, a, b, a.new_empty(self.part_rows, self.width), add=add)

    def logits(self, rows: slice | Tensor) -> Tensor:
        self._x = self.hidden[rows].to(self.dtype)
        logits = self._logits[: len(self._x), : self.classes]
        if self._is_filled:
            return logits
        if self.bias is not None:
            logits.copy_(self.bias)
        for classes, tile in self._tiles():
            gemms.multiply(logits[:, classes], self._x, tile.T, add=self.bias is not None)
        return logits

    def add_gradient(self, rows: slice | Tensor, grad: Tensor, live: Tensor | None) -> None:
        """`grad` is that of the last `logits`. It is 0 in the rows that are not `live`."""
        if grad.dtype is not self.dtype:
            grad = self._grad[: len(grad), : self.classes].copy_(grad)
        if self._hidden_grad is not None:
            dtype = self.real if self.converted_classes else self._hidden_grad.dtype
            x_grad = self._x.new_zeros(self._x.shape, dtype=dtype)
            for classes, tile in self._tiles():
                self._accumulate(x_grad, grad[:, classes], tile, add=True)
            self._hidden_grad[rows] = x_grad.to(self._hidden_grad.dtype)
        if self._weight_grad is not None:
            # The other rows may hold NaN.
            x = self._x if live is None else torch.where(live[:, None], self._x, 0)
            for classes in self._spans():
                total = self._weight_grad[classes]
                self._accumulate(total, grad[:, classes].T, x, add=self._summing)
        if self._bias_grad is not None and self.rounds:
            for row in grad:  # `sum` would first widen the whole chunk
                self._bias_grad += row
        elif self._bias_grad is not None:
            self._bias_grad += grad.sum(0, dtype=self.real)
        self._summing = True

    def gradients(self) -> list[Tensor]:
        """The wanted ones, each in its `gradient_dtype`. It cannot be used after this."""
        del self._logits, self._grad, self._tile
        if self._weight_grad is not None and not self._summing:
            self._weight_grad.zero_()
        hidden_grad = None if self._hidden_grad is None else self._hidden_grad.view(self.shape)
        grads = (hidden_grad, self._weight_grad, self._bias_grad)
        return [
            _converted(grad, dtype)
            for grad, dtype in zip(grads, self._gradient_dtypes, strict=True)
            if grad is not None
        ]


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (
        tensor if tensor.dtype is dtype else new_buffer(tensor, tensor.shape, dtype).copy_(tensor)
    )


def scratch_budget(max_scratch_bytes: int | None, device: torch.device) -> int:
    return max_scratch_bytes or DEFAULT_SCRATCH.get(device.type, DEFAULT_DEVICE_SCRATCH)


def rows_a_chunk(
    rows: int,
    needs: Sequence[Scratch],
    temporaries: Callable[[int], int],
    budget: int,
    strict: bool,
) -> int:
    """As few chunks as the budget allows, and even ones.

    `temporaries` gives the bytes that the row loss itself takes, on a chunk of so many rows.
    """
    fixed, per_row, summing = map(sum, zip(*needs, strict=True))
    if fixed + max(rows, 1) * per_row > budget:
        fixed += summing
    most = (budget - fixed) // per_row
    if most < 1 and strict:
        raise ValueError(
            f"max_scratch_bytes is {budget}: expected at least {fixed + per_row}, "
            "which one row of logits takes"
        )
    most = bisect_right(
        range(1, most + 1), budget - fixed, key=lambda n: n * per_row + temporaries(n)
    )
    chunks = max(1, -(-rows // max(most, 1)))
    return max(1, -(-rows // chunks))
