"""One head's GEMMs, a chunk of rows at a time, within a budget of scratch memory."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels.contract import working_dtype
from ..._kernels.tensors.memory import readable
from ..._kernels.tensors.pages import with_huge_pages

DEFAULT_SCRATCH = {"cpu": 100 << 20}
DEFAULT_DEVICE_SCRATCH = 1 << 30
ROW_OVERHEAD = 64  # bytes: the label, the loss, what the forward saves
LARGEST_CPU_TILE = 8 << 20  # bytes of converted weight: it should stay in cache


def gemm_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    dtype, device = torch.promote_types(hidden.dtype, weight.dtype), hidden.device.type
    if device != "cuda":
        # Few CPUs multiply 16-bit matrices quickly, and only CUDA can sum them into float32.
        return working_dtype(dtype)
    if torch.is_autocast_enabled(device) and dtype is not torch.float64:
        return torch.get_autocast_dtype(device)
    return dtype


def multiply(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """out = a @ b, or out += a @ b. A float32 `out` gets the product with no 16-bit rounding."""
    if a.dtype is out.dtype or not a.is_cuda:
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(add))
    else:
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)


class Scratch(NamedTuple):
    """In bytes."""

    fixed: int
    per_row: int


class Head:
    """Gives each chunk's logits in one reused buffer, and sums the gradients, unrounded."""

    def __init__(self, operands: Sequence[Any], dtype: torch.dtype, budget: int) -> None:
        hidden, weight, bias = operands
        self.shape, (self.classes, self.width) = hidden.shape, weight.shape
        hidden = readable("input", hidden, strided=True)
        self.hidden = hidden.reshape(self.shape[:-1].numel(), self.width)
        self.weight = readable("linear_weight", weight, strided=True)
        self.bias = None if bias is None else readable("linear_bias", bias)
        self.dtype, self.real = dtype, working_dtype(dtype)
        self.converted_classes = 0  # at a time, if the weight has another dtype than the GEMMs
        if weight.dtype is not dtype:
            tile_bytes = min(budget // 8, LARGEST_CPU_TILE) if weight.is_cpu else budget // 8
            self.converted_classes = max(1, tile_bytes // max(1, self.width * dtype.itemsize))

    def scratch(self, classes: int) -> Scratch:
        size, wide = self.dtype.itemsize, self.real.itemsize
        fixed = min(classes, self.converted_classes) * self.width * size
        fixed += 0 if self.bias is None else classes * wide
        return Scratch(fixed, classes * size + self.width * (2 * size + wide) + ROW_OVERHEAD)

    def allocate(self, chunk_rows: int, wanted: Sequence[bool]) -> None:
        def new(dtype: torch.dtype, *shape: int) -> Tensor:
            return with_huge_pages(self.weight.new_empty(shape, dtype=dtype))

        self._logits = new(self.dtype, chunk_rows, self.classes)
        self._tile = new(self.dtype, min(self.classes, self.converted_classes), self.width)
        self._hidden_grad = new(self.real, *self.hidden.shape).zero_() if wanted[0] else None
        self._weight_grad = new(self.real, *self.weight.shape) if wanted[1] else None
        self._bias_grad = new(self.real, self.classes).zero_() if wanted[2] else None
        self._summing = False

    def _tiles(self) -> Iterator[tuple[slice, Tensor]]:
        step = self.converted_classes or max(1, self.classes)
        for first in range(0, self.classes, step):
            tile = self.weight[first : first + step]
            tile = self._tile[: len(tile)].copy_(tile) if self.converted_classes else tile
            yield slice(first, first + step), tile

    def logits(self, rows: slice | Tensor) -> Tensor:
        self._x = self.hidden[rows].to(self.dtype)
        logits = self._logits[: len(self._x)]
        if self.bias is not None:
            logits.copy_(self.bias)
        for classes, tile in self._tiles():
            multiply(logits[:, classes], self._x, tile.T, add=self.bias is not None)
        return logits

    def add_gradient(self, rows: slice | Tensor, grad: Tensor, live: Tensor | None) -> None:
        """`grad` is that of the last `logits`. It is 0 in the rows that are not `live`."""
        if self._hidden_grad is not None:
            x_grad = self._x.new_zeros(self._x.shape, dtype=self.real)
            for classes, tile in self._tiles():
                multiply(x_grad, grad[:, classes], tile, add=True)
            self._hidden_grad[rows] = x_grad
        if self._weight_grad is not None:
            x = (
                self._x if live is None else torch.where(live[:, None], self._x, 0)
            )  # NaN may be there
            multiply(self._weight_grad, grad.T, x, add=self._summing)
        if self._bias_grad is not None:
            self._bias_grad += grad.sum(0, dtype=self.real)
        self._summing = True

    def gradients(self) -> list[Tensor]:
        if self._weight_grad is not None and not self._summing:
            self._weight_grad.zero_()
        hidden_grad = None if self._hidden_grad is None else self._hidden_grad.view(self.shape)
        return [g for g in (hidden_grad, self._weight_grad, self._bias_grad) if g is not None]


def scratch_budget(max_scratch_bytes: int | None, device: torch.device) -> int:
    return max_scratch_bytes or DEFAULT_SCRATCH.get(device.type, DEFAULT_DEVICE_SCRATCH)


def rows_a_chunk(rows: int, needs: Sequence[Scratch], budget: int, strict: bool) -> int:
    """As few chunks as the budget allows, and even ones."""
    fixed, per_row = map(sum, zip(*needs, strict=True))
    most = (budget - fixed) // per_row
    if most < 1 and strict:
        raise ValueError(
            f"max_scratch_bytes is {budget}: expected at least {fixed + per_row}, "
            "which one row of logits takes"
        )
    chunks = max(1, -(-rows // max(most, 1)))
    return max(1, -(-rows // chunks))
