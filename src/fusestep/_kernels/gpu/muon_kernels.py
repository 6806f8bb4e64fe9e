"""Muon's two passes over a list of tensors. Fused products are written out, as in Adam."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from .maths import INF, fma, widen
from .stored import (
    COLUMNS,
    FIRST_ELEMENT,
    STEP,
    STREAM,
    move_weight,
    noise_bits,
    noise_key,
    read_moment,
    read_weight,
    visit_piece,
    write,
    write_moment,
)
from .tensor_lists import Elements, find_piece, load
from .tracking import measured


class MuonRule(NamedTuple):
    """The choices of a pass. Fixed at compile time."""

    stochastic: bool
    nesterov: bool = False
    cautious: bool = False


@triton.jit
def _step_count(entry: tensor) -> tensor:
    return tl.load(entry + STEP).to(tl.pointer_type(tl.float32))


@triton.jit
def _noise_source(entry: tensor, seed_low: tensor, seed_high: tensor) -> Any:
    """The key of this step, and the place of the tensor's first element."""
    step = tl.load(_step_count(entry)).to(float64) + 1.0
    key = noise_key(seed_low, seed_high, tl.load(entry + STREAM), step)
    return key, tl.load(entry + FIRST_ELEMENT)


@triton.jit
def _advance(
    sums: tl.tuple, context: tl.tuple, elements: Elements, RULE: constexpr, VECTOR: constexpr
) -> tl.tuple:
    blocks = context[0]
    at, _, constants = context[1]
    factor, keep, share, source = constants
    grad = widen(load(at.grad, elements, VECTOR), keep.dtype)
    gain = grad * factor * share
    stored = read_moment(at.first_moment, 0, at, blocks, elements, VECTOR, LINEAR=True)
    before = widen(stored, keep.dtype)
    m = fma(before, keep, gain)
    noise = noise_bits(source[0], source[1], elements, grad)[1] if RULE.stochastic else None
    write_moment(
        at.first_moment, 0, at, blocks, elements, m, noise, VECTOR, linear_change=m - before
    )
    write(at.weight, elements, fma(m, keep, gain) if RULE.nesterov else m, None, VECTOR)
    return measured(sums, grad, None, None, elements, VECTOR)


@triton.jit(do_not_specialize=["tensors", "seed_low", "seed_high"])
def momentum_kernel(
    table: tensor,
    tensors: tensor,
    skip: tensor | None,
    seed_low: tensor,
    seed_high: tensor,
    grad_factor: tensor | None,
    momentum: float64,
    ema_decay: float64,
    partials: tensor | None,
    DTYPES: constexpr,
    RULE: constexpr,
    BLOCKS: constexpr,
) -> None:
    REAL: constexpr = DTYPES.weight
    number, piece = find_piece(table + tensors * COLUMNS, tensors)
    entry = table + number * COLUMNS
    factor = tl.full((), 1.0, REAL) if grad_factor is None else tl.load(grad_factor).to(REAL)
    keep = tl.full((), momentum, REAL)
    share = tl.full((), 1 - momentum, REAL)
    constants = factor, keep, share, _noise_source(entry, seed_low, seed_high)
    visit_piece(_advance, constants, entry, piece, skip, ema_decay, partials, DTYPES, RULE, BLOCKS)


@triton.jit
def _descend(
    sums: tl.tuple, context: tl.tuple, elements: Elements, RULE: constexpr, VECTOR: constexpr
) -> tl.tuple:
    at, shares, constants = context[1]
    rate, decay, source = constants
    w = read_weight(at, elements, rate.dtype, True, VECTOR)
    direction = load(at.grad, elements, VECTOR)
    average = None if at.average is None else load(at.average, elements, VECTOR)
    decays = tl.abs(w) < INF
    if RULE.cautious:
        decays &= tl.where(w < 0, -direction, direction) >= 0
    decrement = tl.where(decays, fma(w, decay, direction * rate), direction * rate)
    noise = noise_bits(source[0], source[1], elements, direction)[0] if RULE.stochastic else None
    return move_weight(sums, at, shares, elements, average, w, w - decrement, noise, VECTOR)


@triton.jit(do_not_specialize=["tensors", "seed_low", "seed_high"])
def descend_kernel(
    table: tensor,
    tensors: tensor,
    skip: tensor | None,
    seed_low: tensor,
    seed_high: tensor,
    lr_tensor: tensor | None,
    lr: float64,
    weight_decay: float64,
    ema_decay: float64,
    partials: tensor | None,
    DTYPES: constexpr,
    RULE: constexpr,
    BLOCKS: constexpr,
) -> None:
    REAL: constexpr = DTYPES.grad
    number, piece = find_piece(table + tensors * COLUMNS, tensors)
    entry = table + number * COLUMNS
    rate = tl.full((), lr, float64) if lr_tensor is None else widen(tl.load(lr_tensor), float64)
    decay = rate * tl.full((), weight_decay, float64)
    constants = rate.to(REAL), decay.to(REAL), _noise_source(entry, seed_low, seed_high)
    visit_piece(_descend, constants, entry, piece, skip, ema_decay, partials, DTYPES, RULE, BLOCKS)


@triton.jit(do_not_specialize=["tensors"])
def count_kernel(table: tensor, tensors: tensor, skip: tensor | None, BLOCK: constexpr) -> None:
    """Not in the kernel above, whose programs all read the counts."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if skip is not None:
        tensors = tl.where(tl.load(skip) == 0, tensors, 0)
    count = _step_count(table + tl.minimum(index, tl.maximum(tensors - 1, 0)) * COLUMNS)
    tl.store(count, tl.load(count, index < tensors) + 1.0, index < tensors)
