"""Orthogonalises a stack of matrices, with the device's GEMMs.

A step is X = P X, where P = a + b A + c A A and A = X X^T. Since the next A is then P A P, several
steps can be taken on those small square matrices alone, and X multiplied just once. That is a run.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels.products import multiply, sums_in_float16

Triple = tuple[float, float, float]

# A run multiplies the rounding errors in A by the square of each a. It ends before they reach this,
# beside eigenvalues of up to 1: a negative one would grow without bound.
LARGEST_ERROR = 0.2
LONGEST_RUN = 5
LEAST_ASPECT = 1.5  # a run saves no arithmetic on a matrix that is more nearly square
# A symmetric product skips the tiles above its diagonal, if they can be this large.
LEAST_TILE = {"cpu": 128}
LEAST_DEVICE_TILE = 1024
MOST_TILES = 4  # along a side
# X X^T is at most the square of this, so it cannot overflow. At a norm of 1, most of a large
# matrix's would be subnormal, and lose its digits before it could be scaled.
FLOAT16_NORM = 128


class Iteration(NamedTuple):
    steps: Sequence[Triple]
    eps: float
    dtype: torch.dtype | None  # of the GEMMs' operands
    scale: Callable[[int, int], float]  # of the result, by a matrix's outputs and inputs
    transposed: bool = False  # whether the outputs are the columns
    parts: int | Sequence[int] = 1  # of the outputs: how many equal ones, or their sizes


def default_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Never bfloat16, whose errors are eight times float16's, and which allows no runs."""
    if device.type == "cpu" or dtype is torch.float64:
        return dtype
    # `multiply` would then widen every operand, so float16 would only add copies and roundings.
    return torch.float32 if sums_in_float16() else torch.float16


def _rounding(x: Tensor) -> float:
    """`set_float32_matmul_precision` may let a device round the operands of a float32 GEMM."""
    library: Any = torch.backends.mkldnn if x.is_cpu else torch.backends.cuda
    narrower = {"bf16": torch.bfloat16, "tf32": torch.float16}.get(library.matmul.fp32_precision)
    return torch.finfo(narrower if narrower and x.dtype is torch.float32 else x.dtype).eps


def orthogonalise_(stack: Tensor, iteration: Iteration) -> None:
    """Replace each matrix of a float32 or float64 stack with the iteration's result."""
    outputs_first = stack.mT if iteration.transposed else stack
    parts = iteration.parts
    sizes = outputs_first.shape[1] // parts if isinstance(parts, int) else list(parts)
    for part in outputs_first.split(sizes, dim=1):
        _orthogonalise_whole_(part, iteration)


def _orthogonalise_whole_(stack: Tensor, iteration: Iteration) -> None:
    x = stack.mT if stack.shape[1] > stack.shape[2] else stack
    dtype = iteration.dtype or default_dtype(stack.dtype, stack.device)
    result = x
    size = (_normalise_(x) / iteration.eps).clamp_(max=1).nan_to_num_(1)  # the iterate's norm
    scale = iteration.scale(*stack.shape[1:])
    with torch.autocast(stack.device.type, enabled=False):
        if dtype is torch.float16:
            x, size = _in_float16(x, size, iteration.steps)
            torch.mul(x, size * scale, out=result)
            return
        x = x.mul_(size).to(dtype)
        for run in _runs(iteration.steps, x):
            x = _after(run, x)
    torch.mul(x.to(result.dtype), scale, out=result)


def _in_float16(unit: Tensor, norm: Tensor, steps: Sequence[Triple]) -> tuple[Tensor, Tensor]:
    """The result as x and a factor. x keeps to one norm, which makes the most of a narrow range."""
    x = unit.mul_(FLOAT16_NORM).half()
    size = norm / FLOAT16_NORM
    for run in _runs(steps, x):
        x = _after(run, x, size)
        excess = _norm(x).clamp_(min=torch.finfo(torch.float16).tiny) / FLOAT16_NORM
        x.div_(excess)
        size = size * excess
    return x, size


def _norm(x: Tensor) -> Tensor:
    """Each matrix's Frobenius norm. In two stages, since torch sums a long run inaccurately."""
    lines = x.mT if x.stride(2) != 1 else x
    wide = torch.promote_types(x.dtype, torch.float32)
    lengths = torch.linalg.vector_norm(lines, dim=2, keepdim=True, dtype=wide)
    return torch.linalg.vector_norm(lengths, dim=1, keepdim=True)


def _normalise_(x: Tensor) -> Tensor:
    """Divide each matrix by its Frobenius norm, which it returns. No square overflows."""
    tiny = torch.finfo(x.dtype).tiny
    lines = x.mT if x.stride(2) != 1 else x
    highest = lines.amax((1, 2), keepdim=True)
    lowest = lines.amin((1, 2), keepdim=True)
    peak = torch.maximum(highest, -lowest).clamp_(min=tiny)
    norm = _norm(x.div_(peak))
    x.div_(norm.clamp(min=tiny))
    return norm * peak


def _runs(steps: Sequence[Triple], x: Tensor) -> Iterator[list[Triple]]:
    longest = LONGEST_RUN if x.shape[2] > LEAST_ASPECT * x.shape[1] else 1
    run: list[Triple] = []
    rounding = _rounding(x)
    error = rounding
    for step in steps:
        growth = max(1, step[0] ** 2)
        if run and (len(run) == longest or error * growth > LARGEST_ERROR):
            yield run
            run = []
            error = rounding
        run.append(step)
        error *= growth
    if run:
        yield run


def _after(run: list[Triple], x: Tensor, size: Tensor | None = None) -> Tensor:
    """With a `size`, the iterate is that times x, before the run and after it."""
    gram = _symmetric(x, x.mT)
    if size is not None:
        gram.mul_(size.square())
    total = None
    for number, (a, b, c) in enumerate(run, start=1):
        factor = _symmetric(gram, gram, gram, beta=b, alpha=c)
        if len(run) == 1:  # in 16 bits, adding `a` would round away most of the diagonal
            return _times(factor, x, a)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        # P's products with others are symmetric only up to rounding, which a mirror would magnify.
        total = factor if total is None else _times(factor, total)
        if number < len(run):
            gram = _symmetric(_times(factor, gram), factor)
    assert total is not None
    return _times(total, x)


def _times(square: Tensor, x: Tensor, beta: float = 0) -> Tensor:
    """square @ x + beta * x, which lies in memory as x does."""
    out = x.clone() if beta else torch.empty_like(x)
    if x.stride(2) == 1:
        return multiply(out, square, x, beta)
    return multiply(out.mT, x.mT, square.mT, beta).mT


def _symmetric(
    left: Tensor, right: Tensor, added: Tensor | None = None, beta: float = 0, alpha: float = 1
) -> Tensor:
    """alpha * left @ right + beta * added, which is known to be symmetric."""
    count, side, _ = left.shape
    tiles = min(MOST_TILES, side // LEAST_TILE.get(left.device.type, LEAST_DEVICE_TILE))
    out = left.new_empty((count, side, side)) if added is None else added.clone()
    edges = [side * tile // tiles // 16 * 16 for tile in range(1, tiles)]
    for start, stop in itertools.pairwise([0, *edges, side]):
        rows = out[:, start:stop, :stop]
        multiply(rows, left[:, start:stop], right[:, :, :stop], beta, alpha)
        out[:, :start, start:stop] = rows[:, :, :start].mT
    return out
