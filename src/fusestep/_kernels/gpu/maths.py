"""Elementary functions, rounding and sums. None uses libdevice, which the interpreter lacks."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def precise_exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` rounds x * log2(e), which costs |x| ULP in float32. This puts that error back."""
    if x.dtype == tl.float64:
        result = tl.exp(x)
    else:
        x = tl.where(x < -110.0, -110.0, x)
        n = tl.floor(x * 1.4426950408889634 + 0.5)
        r = (x - n * 0.693359375) + n * 2.1219444005469057e-4
        result = tl.exp2(n) * tl.exp(r)
    return result


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    TERMS: tl.constexpr = 15 if x.dtype == tl.float64 else 8
    series = tl.full(x.shape, 1.0, x.dtype)
    for k in tl.static_range(TERMS, 1, -1):
        series = 1.0 + series * (x * (1.0 / k))
    return tl.where(tl.abs(x) < 0.5, x * series, tl.exp(x) - 1.0)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The quotient cancels the rounding of 1 + x (Kahan)."""
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * divide(x, rounded - 1.0))


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded; float32's `/` is approximate."""
    if a.dtype == tl.float64:
        quotient = a / b
    else:
        quotient = tl.div_rn(a, b)
    return quotient


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        root = tl.sqrt(x)
    else:
        root = tl.sqrt_rn(x)
    return root


@triton.jit
def tanh_and_slope(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    twice = -2.0 * tl.abs(x)
    small = tl.exp(twice)
    inverse = 1.0 / (1.0 + small)
    ratio = small * inverse
    magnitude = tl.where(twice < -1.0, 1.0 - 2.0 * ratio, -expm1(twice) * inverse)
    return tl.where(x < 0, -magnitude, magnitude), 4.0 * ratio * inverse


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr, noise: tl.tensor | None = None) -> tl.tensor:
    """Round to nearest even; or, for bfloat16 with 16 bits of `noise`, at random."""
    if tl.bfloat16 == DTYPE and (noise is not None or INTERPRETED):
        # The interpreter's own conversion does not round as hardware does.
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        if noise is None:
            carry = ((bits >> 16) & 1) + 0x7FFF
        else:
            carry = noise
        bits = tl.where(x != x, 0x7FC0, (bits + carry) >> 16)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(DTYPE)
    return rounded


@triton.jit
def widen(x: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.bfloat16 and INTERPRETED:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(REAL)


@triton.jit
def column_sum(
    partials: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, COLUMN: tl.constexpr
) -> tl.tensor:
    """In a fixed order."""
    BLOCK: tl.constexpr = 2048
    sums = tl.zeros((BLOCK,), tl.float64)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK).to(tl.int64)
        sums += tl.load(partials + index * WIDTH + COLUMN, mask=index < count, other=0.0)
    return tl.sum(sums)
