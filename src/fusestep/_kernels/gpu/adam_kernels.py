"""Adam on a list of tensors. A small kernel works out each tensor's constants for the large one."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from ..contract import UpdateEntry
from .maths import INF, divide, expm1, fma, narrow, sqrt, widen
from .packing import decode, encode, join_weight, low_half
from .tensor_lists import Elements, find_piece, fold_piece, load, store, visit_blocks

COLUMNS = constexpr(len(UpdateEntry._fields))
NUMEL, WEIGHT, GRAD, FIRST_MOMENT, SECOND_MOMENT, PEAK_MOMENT, ROUNDED, LOW_BITS, SCALES, *_REST = (
    map(constexpr, range(len(UpdateEntry._fields)))
)
STEP, WIDTH, STREAM, FIRST_ELEMENT = _REST


class Batch(NamedTuple):
    table: Any  # of `UpdateEntry`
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


class _Pointers(NamedTuple):
    w: tensor
    g: tensor
    m: tensor
    v: tensor
    peak: tensor | None
    rounded: tensor | None
    low: tensor | None
    scales: tensor | None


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


@triton.jit
def _mix(x: tensor) -> tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _noise_bits(key: tensor, element: tensor, gradient: tensor) -> tuple[tensor, tensor, tensor]:
    x = element + key
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) ^ _mix(key) ^ gradient
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x >> 16, (x ^ (x >> 16)) & 0xFFFF, (x * 0x2C1B3C6D) >> 16


@triton.jit(do_not_specialize=["tensors", "seed_low", "seed_high"])
def prepare_kernel(
    batch: Batch,
    tensors: tensor,
    lr_tensor: tensor | None,
    lr: float64,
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
    rate = one * lr
    if lr_tensor is not None:
        rate = one * widen(tl.load(lr_tensor), float64)
    decay = rate * weight_decay
    epsilon = one * eps
    if RULE.bias_correction:
        second = tl.sqrt(-expm1(t * log_beta2))
        rate *= second / -expm1(t * log_beta1)
        if not RULE.raw_eps:
            epsilon *= second
    if RULE.decay_after:
        rate *= 1.0 - decay
    stream = tl.load(entry + STREAM, mask=mask, other=0).to(tl.uint32)
    key = _mix(_mix(seed_low.to(tl.uint32) + 0x9E3779B9) + seed_high.to(tl.uint32))
    key = _mix(_mix(key + stream) + t.to(tl.int32).to(tl.uint32))
    tl.store(constants + 4 * index, rate, mask=mask)
    tl.store(constants + 4 * index + 1, epsilon, mask=mask)
    tl.store(constants + 4 * index + 2, decay, mask=mask)
    tl.store(constants + 4 * index + 3, key.to(float64), mask=mask)


@triton.jit
def _update(
    blocks: tl.tuple, context: tl.tuple, elements: Elements, RULE: constexpr, VECTOR: constexpr
) -> tl.tuple:
    """`blocks` is empty, unless the moments are in bytes."""
    at, c = context
    REAL: constexpr = c.rate.dtype
    w = widen(load(at.w, elements, VECTOR), REAL)
    grad = widen(load(at.g, elements, VECTOR), REAL)
    g = grad * c.grad_factor
    m = widen(_read_moment(at.m, 0, at, blocks, elements, VECTOR), REAL)
    v = widen(_read_moment(at.v, 1, at, blocks, elements, VECTOR), REAL)
    if at.low is not None:
        w = join_weight(w, load(at.low, elements, VECTOR))
    if at.rounded is not None and RULE.follow_rounded:
        seen = widen(load(at.rounded, elements, VECTOR), REAL)
        w = tl.where(widen(narrow(w, at.rounded.dtype.element_ty), REAL) == seen, w, seen)

    # Each fused product is written out, as in the CPU's kernel, and the compiler may fuse no other.
    # It would choose differently for a tensor's edges than for its body.
    g = tl.where(c.l2 == 0, g, fma(w, c.l2, g))  # 0 times an infinite weight would be NaN
    m = fma(m, c.keep1, g * c.gain1)
    v = fma(v, c.keep2, g * c.gain2 * g)
    peak = v
    if at.peak is not None:
        peak = widen(_read_moment(at.peak, 2, at, blocks, elements, VECTOR), REAL)
        peak = tl.where(v < peak, peak, v)
    decrement = divide(c.rate * m, sqrt(peak) + c.eps)
    # An infinite weight does not decay: subtracting a share of it would give NaN.
    decrement = tl.where(tl.abs(w) < INF, fma(w, c.decay, decrement), decrement)

    w_noise, m_noise, v_noise = None, None, None
    if RULE.stochastic:
        element = (c.first_element + elements.base).to(tl.uint32) + elements.index.to(tl.uint32)
        bits = grad.to(tl.float32).to(tl.uint32, bitcast=True)
        w_noise, m_noise, v_noise = _noise_bits(c.noise_key, element, bits)
    _write_moment(at.m, 0, at, blocks, elements, m, m_noise, VECTOR)
    _write_moment(at.v, 1, at, blocks, elements, v, v_noise, VECTOR)
    if at.peak is not None:
        _write_moment(at.peak, 2, at, blocks, elements, peak, v_noise, VECTOR)
    if RULE.write_weight:
        if at.low is not None:
            store(at.low, elements, low_half(w - decrement), VECTOR)
            w_noise = 0x8000  # rounds to nearest, with ties away from 0
        _write(at.w, elements, w - decrement, w_noise, VECTOR)
        _write(at.rounded, elements, w - decrement, None, VECTOR)
    if RULE.write_delta:
        _write(at.g, elements, -decrement, None, VECTOR)
    return ()


@triton.jit
def _scale_at(at: _Pointers, block: tensor, MOMENT: constexpr) -> tensor:
    return at.scales + block * (2 if at.peak is None else 3) + MOMENT


@triton.jit
def _read_moment(
    moment: tensor,
    MOMENT: constexpr,
    at: _Pointers,
    blocks: tl.tuple,
    elements: Elements,
    VECTOR: constexpr,
) -> tensor:
    x = load(moment, elements, VECTOR)
    if at.scales is not None:
        scales = tl.load(_scale_at(at, blocks[0], MOMENT), blocks[1], 0)
        x = decode(x, scales, MOMENT)
    return x


@triton.jit
def _write_moment(
    moment: tensor,
    MOMENT: constexpr,
    at: _Pointers,
    blocks: tl.tuple,
    elements: Elements,
    x: tensor,
    noise: tensor | None,
    VECTOR: constexpr,
) -> None:
    if at.scales is None:
        _write(moment, elements, x, noise, VECTOR)
    else:
        if VECTOR == 1:  # only then can a block be short
            x = tl.where(elements.exist, x, 0.0)
        codes, scales = encode(x, noise, MOMENT)
        store(moment, elements, codes, VECTOR)
        tl.store(_scale_at(at, blocks[0], MOMENT), scales, blocks[1])


@triton.jit
def _write(
    to: tensor | None, elements: Elements, values: tensor, noise: tensor | None, VECTOR: constexpr
) -> None:
    if to is not None:
        store(to, elements, narrow(values, to.dtype.element_ty, noise), VECTOR)


@triton.jit
def _pointer(address: tensor, DTYPE: constexpr) -> tensor:
    return tl.load(address).to(tl.pointer_type(DTYPE))


@triton.jit(do_not_specialize=["tensors"])
def adam_kernel(
    batch: Batch,
    tensors: tensor,
    grad_factor: tensor | None,
    sign: float64,
    l2: float64,
    beta1: float64,
    beta2: float64,
    DTYPES: constexpr,
    RULE: constexpr,
    BLOCKS: constexpr,
) -> None:
    REAL: constexpr = float64 if float64 == DTYPES.weight else tl.float32
    number, piece = find_piece(batch.table + tensors * COLUMNS, tensors)
    entry, constants = batch.table + number * COLUMNS, batch.constants + number * 4
    numel = tl.load(entry + NUMEL)
    if batch.skip is not None:
        numel = tl.where(tl.load(batch.skip) == 0, numel, 0)
    at = _Pointers(
        _pointer(entry + WEIGHT, DTYPES.weight),
        _pointer(entry + GRAD, DTYPES.grad),
        _pointer(entry + FIRST_MOMENT, DTYPES.first_moment),
        _pointer(entry + SECOND_MOMENT, DTYPES.second_moment),
        None if DTYPES.peak_moment is None else _pointer(entry + PEAK_MOMENT, DTYPES.peak_moment),
        None if DTYPES.rounded is None else _pointer(entry + ROUNDED, DTYPES.rounded),
        None if DTYPES.low_bits is None else _pointer(entry + LOW_BITS, DTYPES.low_bits),
        None if DTYPES.scales is None else _pointer(entry + SCALES, DTYPES.scales),
    )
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
    if DTYPES.scales is None:
        # The moments lead, since they and any master are allocated alike.
        fold_piece(_update, (), (at, c), at.m, numel, piece, RULE, BLOCKS)
    else:
        addresses = tl.load(entry + WEIGHT)
        for column in tl.static_range(GRAD, SCALES):
            addresses |= tl.load(entry + column)
        aligned, width = addresses % 16 == 0, tl.load(entry + WIDTH)
        visit_blocks(_update, (at, c), aligned, numel, width, piece, RULE, BLOCKS)
