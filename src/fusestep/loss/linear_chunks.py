"""The linear loss's work: torch's GEMMs around the loss kernels, a chunk of rows at a time.

A chunk's logits are computed into one reused buffer, and overwritten there by their gradient.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._kernels import backend_for
from .._kernels.contract import LossInputs, LossSpec, working_dtype
from .._kernels.labels import label_error
from .._kernels.pages import prefer_huge_pages
from .gradient import require_unchanged
from .row_weights import live_rows
from .stats import stats_of
from .vocabulary_shards import forward_over_shards

DEFAULT_SCRATCH = {"cpu": 100 << 20}
DEFAULT_DEVICE_SCRATCH = 1 << 30
ROW_OVERHEAD = 64  # bytes: the label, the loss, what the forward saves
LARGEST_CPU_TILE = 8 << 20  # bytes of converted weight: it should stay in cache


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # of the GEMMs' operands, and so of the logits
    max_scratch_bytes: int | None
    group: str = ""  # the process group over which the classes are split


class Wanted(NamedTuple):
    hidden: bool = False
    weight: bool = False
    bias: bool = False


def _chunk_sizes(head: Head, rows: int, classes: int) -> tuple[int, int]:
    """Rows a chunk, and classes a tile of the weight, within the scratch budget."""
    width, size, device = head.weight.shape[1], head.dtype.itemsize, head.weight.device.type
    budget = head.max_scratch_bytes or DEFAULT_SCRATCH.get(device, DEFAULT_DEVICE_SCRATCH)
    row_bytes = classes * size + width * (2 * size + max(size, 4)) + ROW_OVERHEAD
    fixed = 0 if head.bias is None else classes * max(size, 4)
    tile = classes
    if head.weight.dtype is not head.dtype:
        tile_bytes = min(budget // 8, LARGEST_CPU_TILE) if device == "cpu" else budget // 8
        tile = min(classes, max(1, tile_bytes // max(1, width * size)))
        fixed += tile * width * size
    most = (budget - fixed) // row_bytes
    if most < 1 and head.max_scratch_bytes is not None:
        raise ValueError(
            f"max_scratch_bytes is {budget}: expected at least {fixed + row_bytes}, "
            "which one row of logits takes"
        )
    chunks = max(1, -(-rows // max(most, 1)))
    return max(1, -(-rows // chunks)), max(1, tile)


def _multiply(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """out = a @ b, or out += a @ b. A float32 `out` gets the product with no 16-bit rounding."""
    if a.dtype is out.dtype or not a.is_cuda:
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(add))
    else:
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)


def _float16_gain(inputs: LossInputs, spec: LossSpec, upstream: Tensor) -> Tensor:
    """A power of two that lifts the logits' gradient near the top of float16's range.

    Without it small probabilities underflow before a loss scale can reach them.
    """
    factors = upstream if inputs.row_weight is None else upstream * inputs.row_weight
    mass: Any = 1.0 if inputs.class_weight is None else inputs.class_weight.abs().max()
    if inputs.target.is_floating_point():
        mass = mass * inputs.target.sum(-1, dtype=upstream.dtype).abs().max().clamp(min=1)
    bound = factors.abs().max() * abs(spec.logit_scale) * (mass + 128 * spec.z_loss)
    return (13 - bound.log2().ceil().clamp(-100, 100)).exp2()


def run_chunks(
    head: Head,
    inputs: LossInputs,
    spec: LossSpec,
    upstream: Tensor | None,
    wanted: Wanted,
    stats: bool,
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The rows' losses; the wanted gradients of sum(upstream * losses), unrounded; and the stats.

    `inputs.logits` is the hidden state, (rows, width). No upstream gradient means ones.
    """
    hidden, target, class_weight, row_weight = inputs
    weight, device, real = head.weight, hidden.device, working_dtype(head.dtype)
    backend, spec = backend_for(device), spec._replace(dim=1, reduction="none")
    group = dist.distributed_c10d._resolve_process_group(head.group) if head.group else None  # type: ignore[arg-type]
    total_classes = spec.total_classes or len(weight)

    picked = None  # the rows that count, where finding them does not stall the device
    if not target.is_floating_point() and target.is_cpu:
        if error := label_error(target, total_classes, spec.ignore_index):
            raise error
        live = live_rows(target, spec)
        if not (stats or live.all()):
            picked = live.nonzero().squeeze(1).to(device, non_blocking=True)
        target = target.to(device, non_blocking=True)
    count = len(hidden) if picked is None else len(picked)
    # Every rank must cut the same chunks, so they are sized for the largest shard.
    widest = len(weight) if group is None else -(-total_classes // dist.get_world_size(group))
    chunk_rows, tile_classes = _chunk_sizes(head, count, widest)

    def new(*shape: int, dtype: torch.dtype = real) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        prefer_huge_pages(tensor)
        return tensor

    losses = new(len(hidden)).zero_()
    row_stats = [new(len(hidden), dtype=d) for d in (real, real, torch.int64)] if stats else []
    hidden_grad = new(*hidden.shape).zero_() if wanted.hidden else None
    weight_grad = new(*weight.shape) if wanted.weight else None
    bias_grad = new(len(weight)).zero_() if wanted.bias else None
    if weight_grad is not None and count == 0:
        weight_grad.zero_()
    upstream = losses.new_ones(1) if upstream is None else upstream
    gain = None
    if head.dtype is torch.float16 and any(wanted) and count and len(weight):
        gain = _float16_gain(inputs, spec, upstream)
        upstream = upstream * gain
    upstream = upstream.expand(len(hidden))

    buffer = new(min(chunk_rows, count), len(weight), dtype=head.dtype)
    converts = weight.dtype is not head.dtype
    tile_buffer = new(tile_classes * converts, weight.shape[1], dtype=head.dtype)

    def tiles() -> Iterator[tuple[slice, Tensor]]:
        for first in range(0, len(weight), tile_classes):
            classes = slice(first, first + tile_classes)
            tile = weight[classes]
            yield classes, tile_buffer[: len(tile)].copy_(tile) if converts else tile

    for start in range(0, count, chunk_rows):
        rows: Any = slice(start, start + chunk_rows)
        rows = rows if picked is None else picked[rows]
        x = hidden[rows].to(head.dtype)
        logits = buffer[: len(x)]
        if head.bias is not None:
            logits.copy_(head.bias)
        for classes, tile in tiles():
            _multiply(logits[:, classes], x, tile.T, add=head.bias is not None)

        chunk = LossInputs(
            logits, target[rows], class_weight, None if row_weight is None else row_weight[rows]
        )
        require_unchanged(chunk, spec)  # this may be a backward pass
        if group is None:
            outputs = backend.loss_forward(chunk, spec, stats=stats)
        else:
            outputs = forward_over_shards(chunk, spec, group, stats)
        losses[rows] = outputs.loss
        for whole, part in zip(row_stats, stats_of(outputs) if stats else (), strict=True):
            whole[rows] = part
        if not any(wanted):
            continue

        grad = backend.loss_backward(
            chunk, spec, outputs.saved, upstream[rows].contiguous(), None, inplace=True
        )
        if hidden_grad is not None:
            x_grad = x.new_zeros(x.shape, dtype=real)
            for classes, tile in tiles():
                _multiply(x_grad, grad[:, classes], tile, add=True)
            hidden_grad[rows] = x_grad
        if weight_grad is not None:
            _multiply(weight_grad, grad.T, x, add=start > 0)
        if bias_grad is not None:
            bias_grad += grad.sum(0, dtype=real)

    grads = [grad for grad in (hidden_grad, weight_grad, bias_grad) if grad is not None]
    if gain is not None:
        grads = [grad.div_(gain) for grad in grads]
    if group is not None and hidden_grad is not None:
        dist.all_reduce(hidden_grad, group=group)
    return losses, grads, row_stats
