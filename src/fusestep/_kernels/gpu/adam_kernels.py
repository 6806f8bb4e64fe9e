"""Kernels on lists of tensors. A program takes one piece of one tensor.

`table` holds a row for each tensor, and after them each tensor's first piece. Triton cannot know
that an address read from a table is aligned, so each kernel tests that itself, and takes whole
blocks with 16-byte accesses and everything else element by element.
"""

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from ..contract import AdamEntry
from .maths import column_sum, divide, narrow, sqrt, widen

WIDTH = constexpr(len(AdamEntry._fields))
NUMEL, WEIGHT, GRAD, EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ, ROUNDED, STEP, STREAM, FIRST_ELEMENT = (
    constexpr(column) for column in range(len(AdamEntry._fields))
)


@triton.jit
def _mix(x: tensor) -> tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _noise_bits(key: tensor, element: tensor) -> tuple[tensor, tensor, tensor]:
    x = element + key
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) ^ _mix(key)
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x >> 16, (x ^ (x >> 16)) & 0xFFFF, (x * 0x2C1B3C6D) >> 16


@triton.jit
def _find_piece(starts: tensor, tensors: tensor, PIECE: constexpr) -> tuple[tensor, tensor]:
    """This program's tensor, and its piece's first element."""
    piece = tl.program_id(0)
    low = piece * 0
    high = low + tensors
    while high - low > 1:
        middle = (low + high) // 2
        after = tl.load(starts + middle) <= piece
        low = tl.where(after, middle, low)
        high = tl.where(after, high, middle)
    return low, (piece - tl.load(starts + low)) * PIECE


@triton.jit
def _pointers(address: tensor, index: tensor, DTYPE: constexpr, ALIGNED: constexpr) -> tensor:
    base = address.to(tl.pointer_type(DTYPE))
    if ALIGNED:
        base = tl.multiple_of(base, 16)
    return base + index


@triton.jit(do_not_specialize=["tensors", "seed_low", "seed_high"])
def prepare_kernel(
    table: tensor,
    tensors: tensor,
    constants: tensor,
    skip: tensor | None,
    lr_tensor: tensor | None,
    lr: float64,
    log_beta1: float64,
    log_beta2: float64,
    eps: float64,
    weight_decay: float64,
    step: float64,
    seed_low: tensor,
    seed_high: tensor,
    COUNTS_STEPS: constexpr,
    BIAS_CORRECTION: constexpr,
    RAW_EPS: constexpr,
    DECAY_AFTER: constexpr,
    BLOCK: constexpr,
) -> None:
    """Advance each tensor's count, and work out its rate, epsilon, decay and noise key."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if skip is not None:
        tensors = tl.where(tl.load(skip) == 0, tensors, 0)
    mask = index < tensors
    entry = table + index * WIDTH
    one = tl.full((BLOCK,), 1.0, float64)
    t = one * step
    if COUNTS_STEPS:
        count = tl.load(entry + STEP, mask=mask, other=0).to(tl.pointer_type(tl.float32))
        t = tl.load(count, mask=mask, other=0.0).to(float64) + 1.0
        tl.store(count, t.to(tl.float32), mask=mask)
    rate = one * lr
    if lr_tensor is not None:
        rate = one * widen(tl.load(lr_tensor), float64)
    decay = rate * weight_decay
    epsilon = one * eps
    if BIAS_CORRECTION:
        second = tl.sqrt(1.0 - tl.exp(t * log_beta2))
        rate *= second / (1.0 - tl.exp(t * log_beta1))
        if not RAW_EPS:
            epsilon *= second
    if DECAY_AFTER:
        rate *= 1.0 - decay
    stream = tl.load(entry + STREAM, mask=mask, other=0).to(tl.uint32)
    key = _mix(_mix(seed_low.to(tl.uint32) + 0x9E3779B9) + seed_high.to(tl.uint32))
    key = _mix(_mix(key + stream) + t.to(tl.int32).to(tl.uint32))
    tl.store(constants + 4 * index, rate, mask=mask)
    tl.store(constants + 4 * index + 1, epsilon, mask=mask)
    tl.store(constants + 4 * index + 2, decay, mask=mask)
    tl.store(constants + 4 * index + 3, key.to(float64), mask=mask)


@triton.jit(do_not_specialize=["tensors"])
def adam_kernel(
    table: tensor,
    tensors: tensor,
    constants: tensor,
    skip: tensor | None,
    grad_factor: tensor | None,
    sign: float64,
    l2: float64,
    beta1: float64,
    beta2: float64,
    WEIGHT_DTYPE: constexpr,
    GRAD_DTYPE: constexpr,
    EXP_AVG_DTYPE: constexpr,
    EXP_AVG_SQ_DTYPE: constexpr,
    MAX_EXP_AVG_SQ_DTYPE: constexpr,
    ROUNDED_DTYPE: constexpr,
    STOCHASTIC: constexpr,
    FOLLOW_ROUNDED: constexpr,
    WRITE_WEIGHT: constexpr,
    WRITE_DELTA: constexpr,
    PIECE: constexpr,
    BLOCK: constexpr,
) -> None:
    REAL: constexpr = float64 if float64 == WEIGHT_DTYPE else tl.float32
    number, first = _find_piece(table + tensors * WIDTH, tensors, PIECE)
    entry, constants = table + number * WIDTH, constants + number * 4
    stop = tl.minimum(first + PIECE, tl.load(entry + NUMEL))
    if skip is not None:
        stop = tl.where(tl.load(skip) == 0, stop, first)
    weight, grad, rounded = tl.load(entry + WEIGHT), tl.load(entry + GRAD), tl.load(entry + ROUNDED)
    exp_avg, exp_avg_sq = tl.load(entry + EXP_AVG), tl.load(entry + EXP_AVG_SQ)
    max_exp_avg_sq, first_element = tl.load(entry + MAX_EXP_AVG_SQ), tl.load(entry + FIRST_ELEMENT)
    aligned = ((weight | grad | rounded | exp_avg | exp_avg_sq | max_exp_avg_sq) & 15) == 0
    whole = tl.where(aligned, stop // BLOCK * BLOCK, first)

    rate, eps = tl.load(constants).to(REAL), tl.load(constants + 1).to(REAL)
    decay, key = tl.load(constants + 2).to(REAL), tl.load(constants + 3).to(tl.uint32)
    factor, coupled = tl.full((), sign, REAL), tl.full((), l2, REAL)
    if grad_factor is not None:
        factor *= tl.load(grad_factor).to(REAL)
    keep1, gain1 = tl.full((), beta1, REAL), tl.full((), 1 - beta1, REAL)
    keep2, gain2 = tl.full((), beta2, REAL), tl.full((), 1 - beta2, REAL)

    for REST in tl.static_range(2):  # whole, aligned blocks; then the rest, in smaller ones
        for start in range(whole if REST else first, stop if REST else whole, BLOCK >> 2 * REST):
            index = start + tl.arange(0, BLOCK >> 2 * REST).to(tl.int64)
            if not REST:
                index = tl.max_contiguous(tl.multiple_of(index, BLOCK), BLOCK)
            mask = index < stop if REST else None
            w_at = _pointers(weight, index, WEIGHT_DTYPE, not REST)
            g_at = _pointers(grad, index, GRAD_DTYPE, not REST)
            m_at = _pointers(exp_avg, index, EXP_AVG_DTYPE, not REST)
            v_at = _pointers(exp_avg_sq, index, EXP_AVG_SQ_DTYPE, not REST)
            w = widen(tl.load(w_at, mask), REAL)
            g = widen(tl.load(g_at, mask), REAL) * factor
            m = widen(tl.load(m_at, mask), REAL)
            v = widen(tl.load(v_at, mask), REAL)
            if ROUNDED_DTYPE is not None:
                rounded_at = _pointers(rounded, index, ROUNDED_DTYPE, not REST)
                if FOLLOW_ROUNDED:
                    seen = widen(tl.load(rounded_at, mask), REAL)
                    w = tl.where(widen(narrow(w, ROUNDED_DTYPE), REAL) == seen, w, seen)

            # Decay of 0 is left out, not multiplied in, so that an infinite weight stays one.
            g = tl.where(coupled == 0, g, g + coupled * w)
            m = keep1 * m + gain1 * g
            v = keep2 * v + gain2 * g * g
            peak = v
            if MAX_EXP_AVG_SQ_DTYPE is not None:
                peak_at = _pointers(max_exp_avg_sq, index, MAX_EXP_AVG_SQ_DTYPE, not REST)
                peak = widen(tl.load(peak_at, mask), REAL)
                peak = tl.where(v < peak, peak, v)
            decrement = divide(rate * m, sqrt(peak) + eps)
            decrement = tl.where(decay == 0, decrement, decrement + decay * w)

            w_noise = None
            m_noise = None
            v_noise = None
            if STOCHASTIC:
                w_noise, m_noise, v_noise = _noise_bits(key, (first_element + index).to(tl.uint32))
            tl.store(m_at, narrow(m, EXP_AVG_DTYPE, m_noise), mask)
            tl.store(v_at, narrow(v, EXP_AVG_SQ_DTYPE, v_noise), mask)
            if MAX_EXP_AVG_SQ_DTYPE is not None:
                tl.store(peak_at, narrow(peak, MAX_EXP_AVG_SQ_DTYPE, v_noise), mask)
            if WRITE_WEIGHT:
                tl.store(w_at, narrow(w - decrement, WEIGHT_DTYPE, w_noise), mask)
                if ROUNDED_DTYPE is not None:
                    tl.store(rounded_at, narrow(w - decrement, ROUNDED_DTYPE), mask)
            if WRITE_DELTA:
                tl.store(g_at, narrow(-decrement, GRAD_DTYPE), mask)


@triton.jit(do_not_specialize=["tensors"])
def squares_kernel(
    table: tensor,
    tensors: tensor,
    partials: tensor,
    DTYPE: constexpr,
    PIECE: constexpr,
    BLOCK: constexpr,
) -> None:
    """In float64, where no float32 square overflows: the sum is finite if every element is."""
    number, first = _find_piece(table + tensors * 2, tensors, PIECE)
    stop = tl.minimum(first + PIECE, tl.load(table + number * 2))
    address = tl.load(table + number * 2 + 1)
    whole = tl.where((address & 15) == 0, stop // BLOCK * BLOCK, first)
    sums = tl.zeros((BLOCK,), float64)
    for start in range(first, whole, BLOCK):
        index = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        x = widen(tl.load(_pointers(address, index, DTYPE, True)), float64)
        sums += x * x
    for start in range(whole, stop, BLOCK):
        index = start + tl.arange(0, BLOCK).to(tl.int64)
        x = widen(tl.load(_pointers(address, index, DTYPE, False), index < stop, 0.0), float64)
        sums += x * x
    tl.store(partials + tl.program_id(0), tl.sum(sums))


@triton.jit(do_not_specialize=["count"])
def total_kernel(partials: tensor, count: tensor, total: tensor) -> None:
    tl.store(total, column_sum(partials, count, 1, 0))
