"""Launches the float32 matrix product."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from ..tensors.pages import CACHE_LINE
from .build import kernel, processor_features
from .jobs import GEMM_SCRATCH, PATCH_COLUMNS, PATCH_ROWS, SLAB_COLUMNS, GemmJob, Matrix
from .threads import launch, pack, thread_count

# What it costs a tile to fetch its operands, as so many more rows and columns of arithmetic.
_ROWS_FOR_B, _COLUMNS_FOR_A = 32, 64
_LEAST_PRODUCTS = 1 << 22  # with fewer, the launch would cost more than it saves
_TALLEST = 2048  # rows, so that a tile is still in cache when its next slab is added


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
    (*stack, rows, columns), depth, threads = out.shape, a.shape[-1], thread_count()
    if (a.shape, b.shape) != ((*stack, rows, depth), (*stack, depth, columns)):
        raise ValueError(f"cannot multiply {a.shape} by {b.shape} into {out.shape}")
    count = math.prod(stack)
    tile_rows, tile_columns = _tile(count, rows, columns, threads)
    across = -(-columns // tile_columns)
    tiles = across * -(-rows // tile_rows)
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


@functools.lru_cache(maxsize=256)
def _tile(count: int, rows: int, columns: int, threads: int) -> tuple[int, int]:
    """The shape with which the busiest thread ends soonest."""

    def time(tile: tuple[int, int]) -> int:
        height, width = tile
        tiles = count * -(-rows // height) * -(-columns // width)
        return -(-tiles // threads) * (height + _ROWS_FOR_B) * (width + _COLUMNS_FOR_A)

    fewest = -(-rows // _TALLEST)
    cuts = range(fewest, fewest + threads)
    heights = {-(-rows // (parts * PATCH_ROWS)) * PATCH_ROWS for parts in cuts}
    widths = range(PATCH_COLUMNS, SLAB_COLUMNS + 1, PATCH_COLUMNS)
    return min(((height, width) for height in heights for width in widths), key=time)
