"""A float32 matrix product for AVX-512, blocked as in Goto and van de Geijn (2008).

A thread takes a tile of the result, and walks the depth a slab at a time. It copies the slab of `b`
into panels, which stay in its L2 cache. Each patch of the tile then sums one panel, times a few
rows of `a`, in registers. An element's terms are added in one order whatever the tiles are.
"""

from collections.abc import Callable

import torch
from numba.extending import register_jitable

from ..jobs import (
    BAND_ROWS,
    GEMM_SCRATCH,
    PATCH_COLUMNS,
    PATCH_ROWS,
    SLAB_BYTES,
    SLAB_DEPTH,
    GemmJob,
    Matrix,
)
from ..simd.access import Span
from ..simd.binding import inlined
from ..simd.vector import F32, Vec, fma, full, minimum, transposed
from .common import claim_block, job_reader

REAL = torch.float32
SIZE = REAL.itemsize
SQUARE = 16  # the side of what is transposed in registers
PANEL_STEP = PATCH_COLUMNS * SIZE
Patch = tuple[Vec, ...]  # a vector for each row


@inlined
def submatrix(matrix: Matrix, row: Vec, column: Vec) -> Matrix:
    return matrix._replace(
        address=matrix.address + row * matrix.row_step + column * matrix.column_step
    )


@inlined
def from_stack(first: Matrix, number: Vec) -> Matrix:
    return first._replace(address=first.address + number * first.matrix_step)


@inlined
def scratch_of(job: GemmJob, thread: Vec) -> tuple[Vec, Matrix]:
    """A thread's memory for a slab, and for a band whose columns are adjacent rows."""
    slab = job.scratch + thread * GEMM_SCRATCH
    zero = slab * 0
    return slab, Matrix(slab + SLAB_BYTES, zero, zero + SIZE, zero + BAND_ROWS * SIZE)


def _in_slab(slab: Vec, k: Vec, column: Vec) -> Vec:
    """The address of an element. Panels follow one another, and each is row-major."""
    panel_row = column // PATCH_COLUMNS * SLAB_DEPTH + k
    return slab + panel_row * PANEL_STEP + (column & (PATCH_COLUMNS - 1)) * SIZE


@inlined
def copy_to_slab(slab: Vec, b: Matrix, k: Vec, column: Vec, columns: Vec) -> None:
    """One row of a panel, from a row-major `b`."""
    address = b.address + k * b.row_step + column * SIZE
    source = Span(REAL, address, PATCH_COLUMNS, columns - column)
    source.prefetch(4 * b.row_step)
    Span(REAL, _in_slab(slab, k, column), PATCH_COLUMNS).store(source.load())


@inlined
def transpose_to_slab(slab: Vec, b: Matrix, k: Vec, column: Vec, depth: Vec, columns: Vec) -> None:
    """One square of a panel, from a column-major `b`. The last column stands in past the end."""
    sources = []
    for offset in range(SQUARE):
        address = b.address + minimum(column + offset, columns - 1) * b.column_step + k * SIZE
        sources.append(Span(REAL, address, SQUARE, depth - k))
        sources[-1].prefetch(SQUARE * b.column_step)
    first = _in_slab(slab, k, column)
    for offset, row in enumerate(transposed([source.load() for source in sources])):
        Span(REAL, first + offset * PANEL_STEP, SQUARE).store(row)


@inlined
def copy_to_band(band: Matrix, a: Matrix, k: Vec, rows: Vec) -> None:
    """One column of a column-major `a`."""
    source = Span(REAL, a.address + k * a.column_step, BAND_ROWS, rows)
    source.prefetch(BAND_ROWS * SIZE)
    Span(REAL, band.address + k * band.column_step, BAND_ROWS).store(source.load())


@inlined
def patch_rows(matrix: Matrix, rows: Vec) -> Patch:
    """Their addresses. The last row stands in past the end, and is just computed again."""
    numbers = (minimum(rows - 1, number) for number in range(PATCH_ROWS))
    return tuple(matrix.address + number * matrix.row_step for number in numbers)


@inlined
def start_patch(out_rows: Patch) -> Patch:
    for address in out_rows:
        Span(REAL, address, PATCH_COLUMNS).prefetch(0)
    return (full(0, F32, PATCH_COLUMNS),) * PATCH_ROWS


@inlined
def add_products(sums: Patch, a_rows: Patch, offset: Vec, panel_row: Vec) -> Patch:
    factors = Span(REAL, panel_row, PATCH_COLUMNS).load()
    terms = zip(a_rows, sums, strict=True)
    return tuple(fma(Span(REAL, row + offset).load(), factors, total) for row, total in terms)


@inlined
def scaled(sums: Patch, alpha: Vec) -> Patch:
    return tuple(total * alpha for total in sums)


@inlined
def add_stored(sums: Patch, out_rows: Patch, columns: Vec, beta: Vec) -> Patch:
    stored = (Span(REAL, row, PATCH_COLUMNS, columns).load() for row in out_rows)
    return tuple(fma(old, beta, total) for old, total in zip(stored, sums, strict=True))


@inlined
def store_patch(sums: Patch, out_rows: Patch, columns: Vec) -> None:
    for row, total in zip(out_rows, sums, strict=True):
        Span(REAL, row, PATCH_COLUMNS, columns).store(total)


@register_jitable(inline="always")
def fill_slab(slab: int, b: Matrix, depth: int, columns: int) -> None:
    if b.column_step == SIZE:
        for k in range(depth):
            for column in range(0, columns, PATCH_COLUMNS):
                copy_to_slab(slab, b, k, column, columns)
    else:
        # Whole panels are filled: stale memory could hold subnormals, which are slow.
        for column in range(0, -(-columns // PATCH_COLUMNS) * PATCH_COLUMNS, SQUARE):
            for k in range(0, depth, SQUARE):
                transpose_to_slab(slab, b, k, column, depth, columns)


@register_jitable(inline="always")
def multiply_band(
    out: Matrix, a: Matrix, slab: int, shape: tuple[int, int, int], alpha: float, beta: float
) -> None:
    rows, columns, depth = shape
    for row in range(0, rows, PATCH_ROWS):
        a_rows = patch_rows(submatrix(a, row, 0), rows - row)
        for column in range(0, columns, PATCH_COLUMNS):
            out_rows = patch_rows(submatrix(out, row, column), rows - row)
            panel = slab + column * SLAB_DEPTH * SIZE
            sums = start_patch(out_rows)
            for k in range(depth):
                sums = add_products(sums, a_rows, k * a.column_step, panel + k * PANEL_STEP)
            sums = scaled(sums, alpha)
            if beta != 0:  # otherwise `out` may hold anything
                sums = add_stored(sums, out_rows, columns - column, beta)
            store_patch(sums, out_rows, columns - column)


def build(_: None) -> Callable[[int], None]:
    read_job = job_reader(GemmJob)

    def kernel(memory: int) -> None:
        job, thread_counter = read_job(memory)
        thread = claim_block(thread_counter)
        if thread >= job.threads:  # there is neither work nor scratch for it
            return
        slab, band = scratch_of(job, thread)
        while True:
            block = claim_block(memory)
            if block >= job.blocks:
                break
            number, tile = divmod(block, job.tiles)
            out = from_stack(job.out, number)
            a = from_stack(job.a, number)
            b = from_stack(job.b, number)
            top = tile // job.tiles_across * job.tile_rows
            left = tile % job.tiles_across * job.tile_columns
            bottom = min(top + job.tile_rows, job.rows)
            columns = min(job.tile_columns, job.columns - left)
            for start in range(0, job.depth, SLAB_DEPTH):
                depth = min(SLAB_DEPTH, job.depth - start)
                beta = 1.0 if start else job.beta
                fill_slab(slab, submatrix(b, start, left), depth, columns)
                for row in range(top, bottom, BAND_ROWS):
                    rows = min(BAND_ROWS, bottom - row)
                    a_band = submatrix(a, row, start)
                    # A row-major `a` is read where it lies. Otherwise each column is on a page of
                    # its own, and all would compete for the same few places in the cache.
                    if a.column_step != SIZE:
                        for k in range(depth):
                            copy_to_band(band, a_band, k, rows)
                        a_band = band
                    out_band = submatrix(out, row, left)
                    shape = (rows, columns, depth)
                    multiply_band(out_band, a_band, slab, shape, job.alpha, beta)

    return kernel
