"""Adam on a list of tensors. A small kernel works out each tensor's constants for the large one."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from .maths import INF, divide, expm1, fma, sqrt, widen
from .stored import (
    COLUMNS,
    FIRST_ELEMENT,
    LR_INDEX,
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


class Batch(NamedTuple):
    table: Any  # of `UpdateEntry`. After the pieces come the bits of any rates from the host
    constants: Any  # four for each tensor
    skip: Any


class Rule(NamedTuple):
    """The choices of an `AdamSpec`. Fixed at compile time."""

    counts_steps: bool
    bias_correction: bool
    raw_eps: bool
    decay_after: bool
    stochastic: bool
    follow_rounded: bool
    write_weight: bool
    write_delta: bool


class _Constants(NamedTuple):
    grad_factor: tensor
    l2: tensor
    keep1: tensor
    gain1: tensor
    keep2: tensor
    gain2: tensor
    rate: tensor
    eps: tensor
    decay: tensor
    noise_key: tensor
    first_element: tensor


@triton.jit(do_not_specialize=["tensors", "seed_low", "seed_high"])
def prepare_kernel(
    batch: Batch,
    tensors: tensor,
    lr_tensor: tensor | None,
    log_beta1: float64,
    log_beta2: float64,
    eps: float64,
    weight_decay: float64,
    step: float64,
    seed_low: tensor,
    seed_high: tensor,
    RULE: constexpr,
    BLOCK: constexpr,
) -> None:
    """Advance each tensor's count, and work out its rate, epsilon, decay and noise key."""
    table, constants, skip = batch
    host_rates = table + tensors * (COLUMNS + 1) + 1
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if skip is not None:
        tensors = tl.where(tl.load(skip) == 0, tensors, 0)
    mask = index < tensors
    entry = table + index * COLUMNS
    one = tl.full((BLOCK,), 1.0, float64)
    t = one * step
    if RULE.counts_steps:
        count = tl.load(entry + STEP, mask=mask, other=0).to(tl.pointer_type(tl.float32))
        t = tl.load(count, mask=mask, other=0.0).to(float64) + 1.0
        tl.store(count, t.to(tl.float32), mask=mask)
    lr_index = tl.load(entry + LR_INDEX, mask=mask, other=0)
    if lr_tensor is None:
        rate = tl.load(host_rates + lr_index).to(float64, bitcast=True)
    else:
        rate = widen(tl.load(lr_tensor + lr_index), float64)
    decay = rate * weight_decay
    epsilon = one * eps
    if RULE.bias_correction:
        second = tl.sqrt(-expm1(t * log_beta2))
        rate *= second / -expm1(t * log_beta1)
        if not RULE.raw_eps:
            epsilon *= second
    if RULE.decay_after:
        rate *= 1.0 - decay
    key = noise_key(seed_low, seed_high, tl.load(entry + STREAM, mask=mask, other=0), t)
    tl.store(constants + 4 * index, rate, mask=mask)
    tl.store(constants + 4 * index + 1, epsilon, mask=mask)
    tl.store(constants + 4 * index + 2, decay, mask=mask)
    tl.store(constants + 4 * index + 3, key.to(float64), mask=mask)


@triton.jit
def _update(
    sums: tl.tuple, context: tl.tuple, elements: Elements, RULE: constexpr, VECTOR: constexpr
) -> tl.tuple:
    blocks = context[0]
    at, shares, c = context[1]
    REAL: constexpr = c.rate.dtype
    grad = widen(load(at.grad, elements, VECTOR), REAL)
    g = grad * c.grad_factor
    m = widen(read_moment(at.first_moment, 0, at, blocks, elements, VECTOR), REAL)
    v = widen(read_moment(at.second_moment, 1, at, blocks, elements, VECTOR), REAL)
    w = read_weight(at, elements, REAL, RULE.follow_rounded, VECTOR)
    average = None if at.average is None else load(at.average, elements, VECTOR)

    # Each fused product is written out, as in the CPU's kernel, and the compiler may fuse no other.
    # It would choose differently for a tensor's edges than for its body.
    g = tl.where(c.l2 == 0, g, fma(w, c.l2, g))  # 0 times an infinite weight would be NaN
    m = fma(m, c.keep1, g * c.gain1)
    v = fma(v, c.keep2, g * c.gain2 * g)
    peak = v
    if at.peak_moment is not None:
        peak = widen(read_moment(at.peak_moment, 2, at, blocks, elements, VECTOR), REAL)
        peak = tl.where(v < peak, peak, v)
    decrement = divide(c.rate * m, sqrt(peak) + c.eps)
    # An infinite weight does not decay: subtracting a share of it would give NaN.
    decrement = tl.where(tl.abs(w) < INF, fma(w, c.decay, decrement), decrement)

    w_noise, m_noise, v_noise = None, None, None
    if RULE.stochastic:
        w_noise, m_noise, v_noise = noise_bits(c.noise_key, c.first_element, elements, grad)
    write_moment(at.first_moment, 0, at, blocks, elements, m, m_noise, VECTOR)
    write_moment(at.second_moment, 1, at, blocks, elements, v, v_noise, VECTOR)
    if at.peak_moment is not None:
        write_moment(at.peak_moment, 2, at, blocks, elements, peak, v_noise, VECTOR)
    if RULE.write_weight:
        sums = move_weight(sums, at, shares, elements, average, w, w - decrement, w_noise, VECTOR)
    if RULE.write_delta:
        write(at.grad, elements, -decrement, None, VECTOR)
    return measured(sums, grad, None, None, elements, VECTOR)


@triton.jit(do_not_specialize=["tensors"])
def adam_kernel(
    batch: Batch,
    tensors: tensor,
    grad_factor: tensor | None,
    sign: float64,
    l2: float64,
    beta1: float64,
    beta2: float64,
    ema_decay: float64,
    partials: tensor | None,
    DTYPES: constexpr,
    RULE: constexpr,
    BLOCKS: constexpr,
) -> None:
    REAL: constexpr = float64 if float64 == DTYPES.weight else tl.float32
    number, piece = find_piece(batch.table + tensors * COLUMNS, tensors)
    entry = batch.table + number * COLUMNS
    constants = batch.constants + number * 4
    factor = tl.full((), sign, REAL)
    if grad_factor is not None:
        factor *= tl.load(grad_factor).to(REAL)
    c = _Constants(
        factor,
        tl.full((), l2, REAL),
        tl.full((), beta1, REAL),
        tl.full((), 1 - beta1, REAL),
        tl.full((), beta2, REAL),
        tl.full((), 1 - beta2, REAL),
        tl.load(constants).to(REAL),
        tl.load(constants + 1).to(REAL),
        tl.load(constants + 2).to(REAL),
        tl.load(constants + 3).to(tl.uint32),
        tl.load(entry + FIRST_ELEMENT),
    )
    visit_piece(_update, c, entry, piece, batch.skip, ema_decay, partials, DTYPES, RULE, BLOCKS)
