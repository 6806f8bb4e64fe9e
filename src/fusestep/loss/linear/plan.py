"""Every choice that a linear loss makes, as pure functions of shapes and options."""

import functools
from itertools import pairwise
from typing import NamedTuple

import torch

from ..._kernels.reference.slices import LEAST_SLICE, SLICES
from .gemms import Gemms

DEFAULT_CPU_SCRATCH = 100 << 20
DEFAULT_DEVICE_SCRATCH = 1 << 30
ROW_OVERHEAD = 64  # bytes: the label, the loss, and what the row loss keeps
# In bytes. On a CPU, both should stay in cache.
LARGEST_CPU_TILE = 8 << 20  # of converted weight
SMALLEST_CPU_TILE = 256 << 10
LARGEST_ROUNDED_PIECE = 2 << 20  # of a 16-bit product that is added to a wide sum

# What forward keeps for backward.
NOTHING = "nothing"  # Backward computes the logits again.
LOGITS = "logits"  # Those of the only chunk.
GRADIENTS = "gradients"  # All of them, but for one factor.
ROW_GRADIENTS = "row gradients"  # The input's, but for a factor in each row.


class PartForm(NamedTuple):
    width: int
    dtype: torch.dtype
    learns: bool


class HeadForm(NamedTuple):
    classes: int  # Of the widest shard, since all ranks must cut the same chunks.
    hidden_dtype: torch.dtype
    hidden_learns: bool
    has_bias: bool
    bias_learns: bool
    parts: tuple[PartForm, ...]


class Request(NamedTuple):
    """A pass over the chunks, without its values. What `learns` gets a gradient in this pass."""

    gemms: Gemms
    heads: tuple[HeadForm, ...]
    rows: int  # that are computed
    wide_logits: bool
    temporaries: int  # wide copies of a slice of a chunk
    whole_temporaries: int  # and of the whole chunk, beside one that widens it
    max_scratch_bytes: int | None
    widens: bool = False  # The device has no such GEMM, so each takes wide copies of its operands.
    is_backward: bool = False  # so the gradients can be final
    may_narrow: bool = False  # them to their operands' dtypes
    one_chunk: bool = False  # whatever it takes, since its logits are kept


class PartPlan(NamedTuple):
    features: slice
    converts_whole: bool  # to the GEMMs' dtype, once
    tile_classes: int  # Or else so many at a time, at each use. 0 if it needs no conversion.
    sum_dtype: torch.dtype  # in which its gradient is summed
    gradient_dtype: torch.dtype
    # Its gradient is found last, a piece at a time, and rounded into place. No wide one is held.
    narrows: bool


class HeadPlan(NamedTuple):
    parts: tuple[PartPlan, ...]
    hidden_sum_dtype: torch.dtype
    piece_rows: int  # of a product that a GEMM cannot write in its destination's dtype


class Plan(NamedTuple):
    gemms: Gemms
    logits_dtype: torch.dtype
    heads: tuple[HeadPlan, ...]
    chunk_rows: int
    scratch_bytes: int  # at most


class _Scratch(NamedTuple):
    """In bytes."""

    fixed: int
    per_row: int


def logits_dtype(gemms: Gemms, wide_logits: bool) -> torch.dtype:
    return gemms.real if wide_logits and not gemms.rounds else gemms.dtype


def gradient_dtype(gemms: Gemms, operand: torch.dtype, is_backward: bool = False) -> torch.dtype:
    """Wide, unless the GEMMs would round it anyway, or no factor has yet to scale it."""
    is_final = is_backward and not gemms.lifts
    may_round = is_final or gemms.rounds
    return operand if may_round and operand is gemms.dtype else gemms.real


def row_stride(gemms: Gemms, classes: int) -> int:
    """Of the logits. A head too small for one aligned tile gains nothing from padding."""
    if gemms.alignment == 1 or classes <= gemms.alignment:
        return classes
    return -(-classes // gemms.alignment) * gemms.alignment


@functools.lru_cache(maxsize=256)
def spans(classes: int, longest: int, alignment: int) -> tuple[slice, ...]:
    """The classes of each GEMM. Those past the last multiple of the alignment have their own."""
    starts = {*range(0, classes, longest or max(1, classes)), classes}
    if longest % alignment == 0:
        starts.add(classes // alignment * alignment)
    return tuple(slice(start, stop) for start, stop in pairwise(sorted(starts))) or (slice(0, 0),)


def _budget(request: Request) -> int:
    default = DEFAULT_CPU_SCRATCH if request.gemms.on_cpu else DEFAULT_DEVICE_SCRATCH
    return request.max_scratch_bytes or default


def _width(head: HeadForm) -> int:
    return sum(part.width for part in head.parts)


def _learns(head: HeadForm) -> bool:
    return head.hidden_learns or head.bias_learns or any(part.learns for part in head.parts)


def _converts_whole(request: Request, head: HeadForm, part: PartForm, one_chunk: bool) -> bool:
    """Only into a narrower dtype, as autocast would, and only if it is used more than once."""
    size = request.gemms.dtype.itemsize
    if part.dtype.itemsize <= size or request.widens:
        return False
    if one_chunk and (request.one_chunk or not head.hidden_learns):
        return False
    all_heads = sum(each.classes * _width(each) * size for each in request.heads)
    return request.max_scratch_bytes is None or 2 * all_heads <= request.max_scratch_bytes


def _tile_classes(request: Request, head: HeadForm, dtype: torch.dtype) -> int:
    gemms = request.gemms
    size = _budget(request) // 8
    if gemms.on_cpu:
        # With few rows, a large tile would outweigh the logits that are saved.
        size = min(size, LARGEST_CPU_TILE, max(request.rows * head.classes, SMALLEST_CPU_TILE))
    classes = max(1, size // max(1, _width(head) * dtype.itemsize))
    return classes // gemms.alignment * gemms.alignment or classes  # The budget comes first.


def _piece_rows(request: Request, head: HeadForm) -> int:
    gemms = request.gemms
    if not gemms.rounds:
        return _tile_classes(request, head, gemms.real)
    size = min(_budget(request) // 32, LARGEST_ROUNDED_PIECE)
    most = size // max(1, _width(head) * gemms.dtype.itemsize)
    rows = 1
    while 2 * rows <= most:  # These GEMMs prefer a power of two.
        rows *= 2
    return rows


def _head_plan(request: Request, head: HeadForm, one_chunk: bool) -> HeadPlan:
    gemms = request.gemms
    tile_dtype = gemms.real if request.widens else gemms.dtype
    parts = []
    start = 0
    for part in head.parts:
        whole = _converts_whole(request, head, part, one_chunk)
        in_tiles = (part.dtype is not gemms.dtype or request.widens) and not whole
        dtype = gradient_dtype(gemms, part.dtype, request.is_backward)
        could_narrow = part.learns and part.dtype.itemsize < dtype.itemsize and not gemms.rounds
        parts.append(
            PartPlan(
                features=slice(start, start + part.width),
                converts_whole=whole,
                tile_classes=_tile_classes(request, head, tile_dtype) if in_tiles else 0,
                sum_dtype=dtype if one_chunk else gemms.real,
                gradient_dtype=dtype,
                narrows=could_narrow and one_chunk and request.may_narrow,
            )
        )
        start += part.width
    sums_tiles = any(part.tile_classes for part in parts)
    hidden_sum_dtype = gemms.real if sums_tiles else gradient_dtype(gemms, head.hidden_dtype)
    return HeadPlan(tuple(parts), hidden_sum_dtype, _piece_rows(request, head))


def _head_scratch(request: Request, head: HeadForm, plan: HeadPlan) -> _Scratch:
    gemms = request.gemms
    size = gemms.dtype.itemsize
    wide = gemms.real.itemsize
    width = _width(head)
    fixed = 0
    for form, part in zip(head.parts, plan.parts, strict=True):
        tile = min(head.classes, part.tile_classes) * form.width
        fixed += tile * (size + wide if request.widens else size)
        if part.converts_whole and request.max_scratch_bytes is not None:
            fixed += head.classes * form.width * size
    if head.has_bias:
        fixed += head.classes * wide * (2 if gemms.rounds else 1)
    sum_dtypes = [plan.hidden_sum_dtype, *(part.sum_dtype for part in plan.parts)]
    if gemms.rounds and gemms.real in sum_dtypes:
        fixed += plan.piece_rows * width * (size + wide)  # torch widens it before adding it
    elif any(part.narrows for part in plan.parts):
        fixed += min(head.classes, plan.piece_rows) * width * wide

    logit_bytes = logits_dtype(gemms, request.wide_logits).itemsize
    if logit_bytes != size and _learns(head):
        logit_bytes += size  # Their gradient is narrowed.
    if request.whole_temporaries and _learns(head):
        logit_bytes += wide * (request.whole_temporaries + gemms.rounds)
    # A row of the input is picked out and converted, and has a gradient.
    feature_bytes = 2 * size + plan.hidden_sum_dtype.itemsize
    per_row = row_stride(gemms, head.classes) * logit_bytes + width * feature_bytes + ROW_OVERHEAD
    if request.widens:
        per_row += (head.classes + width) * wide
    return _Scratch(fixed, per_row)


def _heads_and_scratch(request: Request, one_chunk: bool) -> tuple[tuple[HeadPlan, ...], _Scratch]:
    plans = tuple(_head_plan(request, head, one_chunk) for head in request.heads)
    each = [_head_scratch(request, *pair) for pair in zip(request.heads, plans, strict=True)]
    fixed = sum(scratch.fixed for scratch in each)
    return plans, _Scratch(fixed, sum(scratch.per_row for scratch in each))


def _most_rows(request: Request, scratch: _Scratch) -> int:
    """In a chunk. A slice of one is at most all of it, and at most its share plus the least."""
    room = _budget(request) - scratch.fixed
    classes = max(1, request.heads[0].classes)
    sliced_row = request.temporaries * classes * request.gemms.real.itemsize
    least_slice = max(1, LEAST_SLICE // classes) * sliced_row
    as_one_slice = room // (scratch.per_row + sliced_row)
    return max(as_one_slice, (room - least_slice) // (scratch.per_row - (-sliced_row // SLICES)))


def _fits_one_chunk(request: Request) -> bool:
    _, scratch = _heads_and_scratch(request, one_chunk=True)
    return max(request.rows, 1) <= _most_rows(request, scratch)


def _one_row_bytes(request: Request) -> int:
    _, scratch = _heads_and_scratch(request, request.one_chunk or _fits_one_chunk(request))
    return scratch.fixed + scratch.per_row


def _require_room(request: Request) -> None:
    bound = request.max_scratch_bytes
    if bound is None:
        return
    # Tiles grow with the bound, so what one row takes does too.
    enough = bound
    while (needed := _one_row_bytes(request._replace(max_scratch_bytes=enough))) > enough:
        enough = needed
    if enough > bound:
        raise ValueError(
            f"max_scratch_bytes is {bound}: expected at least {enough}, which one row of logits "
            "takes"
        )


@functools.lru_cache(maxsize=1024)
def plan_for(request: Request) -> Plan:
    """It takes as few chunks as the budget allows, and even ones."""
    _require_room(request)
    one_chunk = request.one_chunk or _fits_one_chunk(request)
    heads, scratch = _heads_and_scratch(request, one_chunk)
    rows = max(request.rows, 1)
    chunks = 1 if one_chunk else -(-rows // max(_most_rows(request, scratch), 1))
    dtype = logits_dtype(request.gemms, request.wide_logits)
    chunk_rows = -(-rows // chunks)
    return Plan(
        request.gemms, dtype, heads, chunk_rows, scratch.fixed + chunk_rows * scratch.per_row
    )


def _keeps_logits(request: Request, keeps_gradients_otherwise: bool) -> bool:
    gemms = request.gemms
    head = request.heads[0]
    # Both are for each class.
    dtype = logits_dtype(gemms, request.wide_logits)
    logit_bytes = request.rows * len(request.heads) * dtype.itemsize
    gradient_bytes = sum(
        part.width * gradient_dtype(gemms, part.dtype).itemsize
        for part in head.parts
        if part.learns or not keeps_gradients_otherwise
    )
    are_few = logit_bytes < gradient_bytes
    is_bounded = request.max_scratch_bytes is not None
    fit = _fits_one_chunk(request._replace(is_backward=True, may_narrow=True, one_chunk=True))
    if keeps_gradients_otherwise:
        # They replace something larger, so only a bound that the caller has set can stop them.
        return are_few and (fit or not is_bounded)
    return fit and (are_few or is_bounded)


def what_to_keep(request: Request, upstream: str, may_keep_logits: bool) -> str:
    """Whatever spares backward a GEMM, and takes the least memory. Each choice is always right.

    `upstream` is the gradient that is expected: "sum", one number for all of the first output;
    "rows", one for each row of that; or "any". It is not cached, since a compiler traces it.
    """
    head = request.heads[0]
    if not _learns(head):
        return NOTHING
    if may_keep_logits and _keeps_logits(request, keeps_gradients_otherwise=upstream == "sum"):
        return LOGITS
    if upstream == "sum":
        return GRADIENTS
    # A row's upstream gradient scales only that row of the input's. In the head's, rows are summed.
    only_input_learns = not _learns(head._replace(hidden_learns=False))
    return ROW_GRADIENTS if upstream == "rows" and only_input_learns else NOTHING
