"""Launches the float32 matrix product."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tensors.pages import CACHE_LINE
from .build import kernel, processor_features
from .jobs import GEMM_SCRATCH, PATCH_COLUMNS, PATCH_ROWS, SLAB_COLUMNS, SLAB_DEPTH, GemmJob, Matrix
from .threads import launch, pack, thread_count

# What it costs a tile to fetch its operands, as so many more rows and columns of arithmetic.
_ROWS_FOR_B = 32
_COLUMNS_FOR_A = 64
_LEAST_PRODUCTS = 1 << 22  # with fewer, the launch would cost more than it saves
_TALLEST = 2048  # rows, so that a tile is still in cache when its next slab is added
_MOST_PARTIAL_BYTES = 16 << 20  # of the partial sums of a product whose depth is cut
_DEPTH_FOR_ADDING = 128  # What adding a partial sum costs, as so much more depth.
_WORTH_CUTTING = 0.85  # of the uncut time. The model is too rough to tell smaller gains.


@functools.cache
def beats_torch() -> bool:
    """On AMD's processors torch's GEMM, which is MKL's, leaves half of each AVX-512 register idle.

    Only they have SSE4a.
    """
    return {"+avx512f", "+sse4a"} <= processor_features()


def is_worthwhile(out: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether the kernel takes these CPU tensors, and is the quickest way to multiply them."""
    return (
        out.numel() * a.shape[-1] >= _LEAST_PRODUCTS
        and out.dtype is a.dtype is b.dtype is torch.float32
        and out.stride(-1) == 1
        and 1 in a.stride()[-2:]
        and 1 in b.stride()[-2:]
        and beats_torch()
    )


def multiply(out: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float = 1.0) -> None:
    """As `products.multiply`, for tensors that are not empty."""
    *stack, rows, columns = out.shape
    depth = a.shape[-1]
    if (a.shape, b.shape) != ((*stack, rows, depth), (*stack, depth, columns)):
        raise ValueError(f"cannot multiply {a.shape} by {b.shape} into {out.shape}")
    cuts = 1 if stack else depth_cuts(rows, columns, depth, thread_count())
    if cuts == 1:
        return _launch(out, a, b, beta, alpha)

    # Runs of the depth make a stack of products, which more threads can share.
    even = depth // cuts * cuts
    partial_sums = out.new_empty((cuts, rows, columns))
    a_runs = a[:, :even].unflatten(1, (cuts, -1)).movedim(1, 0)
    _launch(partial_sums, a_runs, b[:even].unflatten(0, (cuts, -1)), 0.0, alpha)
    if even < depth:
        _launch(partial_sums[0], a[:, even:], b[even:], 1.0, alpha)
    if beta:
        partial_sums[0].add_(out, alpha=beta)
    torch.sum(partial_sums, 0, out=out)


def _launch(out: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> None:
    *stack, rows, columns = out.shape
    depth = a.shape[-1]
    count = math.prod(stack)
    tile_rows, tile_columns, _ = _tile(count, rows, columns, thread_count())
    across = -(-columns // tile_columns)
    tiles = across * -(-rows // tile_rows)
    threads = min(thread_count(), count * tiles)  # Each of them needs scratch.
    scratch = np.empty(threads * GEMM_SCRATCH + CACHE_LINE, np.uint8)
    job = GemmJob(
        _matrix(out),
        _matrix(a),
        _matrix(b),
        rows,
        columns,
        depth,
        alpha,
        beta,
        tile_rows,
        tile_columns,
        tiles_across=across,
        tiles=tiles,
        blocks=count * tiles,
        threads=threads,
        scratch=-(-scratch.ctypes.data // CACHE_LINE) * CACHE_LINE,
    )
    launch(kernel("gemm"), pack(job), job.blocks, results=1)


def _matrix(tensor: Tensor) -> Matrix:
    strides = (0, *tensor.stride())[-3:]
    return Matrix(tensor.data_ptr(), *(tensor.itemsize * stride for stride in strides))


class _Tile(NamedTuple):
    height: int
    width: int
    time: int  # of the busiest thread, in multiply-adds for each unit of depth


@functools.lru_cache(maxsize=256)
def _tile(count: int, rows: int, columns: int, threads: int) -> _Tile:
    """The shape with which the busiest thread ends soonest."""

    def timed(height: int, width: int) -> _Tile:
        tiles = count * -(-rows // height) * -(-columns // width)
        each = (height + _ROWS_FOR_B) * (width + _COLUMNS_FOR_A)
        return _Tile(height, width, -(-tiles // threads) * each)

    fewest = -(-rows // _TALLEST)
    cuts = range(fewest, fewest + threads)
    heights = {-(-rows // (parts * PATCH_ROWS)) * PATCH_ROWS for parts in cuts}
    widths = range(PATCH_COLUMNS, SLAB_COLUMNS + 1, PATCH_COLUMNS)
    tiles = (timed(height, width) for height in heights for width in widths)
    return min(tiles, key=lambda tile: tile.time)


def modelled_time(rows: int, columns: int, depth: int, threads: int, cuts: int) -> float:
    """Of the busiest thread, in multiply-adds."""
    products = _tile(cuts, rows, columns, threads).time * depth / cuts
    adding = 0 if cuts == 1 else cuts * rows * columns * _DEPTH_FOR_ADDING / threads
    return products + adding


@functools.lru_cache(maxsize=256)
def depth_cuts(rows: int, columns: int, depth: int, threads: int) -> int:
    """A small result has few tiles, or only thin ones, however long its sums are."""
    most = min(threads, depth // (4 * SLAB_DEPTH), _MOST_PARTIAL_BYTES // (4 * rows * columns))
    time = functools.partial(modelled_time, rows, columns, depth, threads)
    best = min(range(1, most + 1), key=time, default=1)
    return best if time(best) < _WORTH_CUTTING * time(1) else 1
