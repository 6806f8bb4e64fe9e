"""Elementary functions, rounding and sums. None uses libdevice, which the interpreter lacks."""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from .. import series

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
INF = tl.constexpr(float("inf"))
UNDERFLOW = tl.constexpr(series.UNDERFLOW)
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.constexpr_function
def _has_ptx() -> bool:
    """Inline PTX saves a few instructions on NVIDIA's devices. ROCm's get plain Triton."""
    return not INTERPRETED.value and is_cuda()


@triton.jit
def lowest(REAL: tl.constexpr) -> tl.tensor:
    return tl.full(
        (), -1.7976931348623157e308 if tl.float64 == REAL else -3.4028234663852886e38, REAL
    )


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c, rounded once. Constants are float32."""
    if INTERPRETED:  # it would round the product
        result = (a.to(tl.float64) * (tl.zeros_like(a) + b) + c).to(a.dtype)
    else:
        result = tl.fma(a, b, c)
    return result


@triton.jit
def _saturated(x: tl.tensor) -> tl.tensor:
    """Clamped to [0, 1], with NaN as 0. The instruction that gives x does this at no cost."""
    if not _has_ptx():
        result = tl.where(x > 0, tl.minimum(x, 1.0), 0.0)
    else:
        result = tl.inline_asm_elementwise("cvt.sat.f32.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)
    return result


@triton.jit
def exp(x: tl.tensor, FINITE: tl.constexpr = False) -> tl.tensor:
    """For x up to 0.5, or any that is finite, to a few ULP.

    `tl.exp` rounds x * log2(e), which costs |x| ULP. This errs on the low side on purpose, so that
    the correction is positive and can be saturated: at -inf it would be NaN.
    """
    if x.dtype == tl.float64:
        result = tl.exp(x)
    else:
        power = x * (LOG2_E * (1 + 2**-22))
        rough = tl.exp2(power)
        correction = fma(power, -LN_2, x)
        result = fma(rough, correction if FINITE else _saturated(correction), rough)
    return result


@triton.jit
def _expm1_series(x: tl.tensor) -> tl.tensor:
    """For |x| up to 0.5."""
    TERMS: tl.constexpr = 15 if x.dtype == tl.float64 else 8
    coefficient = tl.full((), 1.0, x.dtype)
    for k in tl.static_range(2, TERMS + 1):
        coefficient /= k
    series = tl.zeros_like(x) + coefficient
    for k in tl.static_range(TERMS, 2, -1):
        coefficient *= k
        series = fma(series, x, coefficient)
    return fma(x * x, series, x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 0.5, _expm1_series(x), exp(x) - 1.0)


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
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """Within 1 ULP, for x from 1e-38 to 1e37. `/` would first guard against other ranges."""
    if not _has_ptx() or x.dtype == tl.float64:
        result = 1.0 / x
    else:
        result = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1
        )
    return result


@triton.constexpr_function
def _terms(name: str, bits: int) -> int:
    return len(getattr(series, name)[bits])


@triton.constexpr_function
def _coefficient(name: str, bits: int, power: int) -> float:
    return getattr(series, name)[bits][power]


@triton.jit
def _polynomial(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """One of those in `series`."""
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    LAST: tl.constexpr = _terms(NAME, BITS) - 1
    total = tl.full(x.shape, _coefficient(NAME, BITS, LAST), x.dtype)
    for power in tl.static_range(LAST - 1, -1, -1):
        total = fma(total, x, tl.full((), _coefficient(NAME, BITS, power), x.dtype))
    return total


@triton.jit
def exp_terms(x: tl.tensor, ANY_SIGN: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """exp(x), expm1(x), and x exp(x) - expm1(x), which is about x^2 / 2.

    x is finite. Unless it may have any sign, it is at most 0.
    """
    e = exp(x, True)
    near = tl.abs(x) < 0.5
    gap = x * x * _polynomial(x, "EXP_GAP_OF_ANY_SIGN" if ANY_SIGN else "EXP_GAP")
    less_one = tl.where(near, fma(e, x, gap * -1.0), e - 1.0)
    return e, less_one, tl.where(near, gap, fma(e, x, less_one * -1.0))


@triton.jit
def log1p_terms(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(s, t), where log(1 + z) = 2 s + t and s = z / (2 + z). For z from -0.5 to 1."""
    s = z * _reciprocal(z + 2.0)
    return s, s * s * s * _polynomial(s * s, "ATANH_TAIL")


@triton.jit
def tanh_and_slope(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    twice = -2.0 * tl.abs(x)
    small = tl.exp(twice) if x.dtype == tl.float64 else tl.exp2(twice * LOG2_E)
    inverse = _reciprocal(1.0 + small)
    negated = tl.where(twice < -0.5, small - 1.0, _expm1_series(twice)) * inverse
    return negated * tl.where(x < 0, 1.0, -1.0), 4.0 * small * inverse * inverse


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
def column_sums(partials: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Of a (count, WIDTH) array, in a fixed order."""
    BLOCK: tl.constexpr = 8192
    sums = tl.zeros((BLOCK,), tl.float64)
    for start in range(0, count * WIDTH, BLOCK):
        index = start + tl.arange(0, BLOCK)
        sums += tl.load(partials + index, mask=index < count * WIDTH, other=0.0)
    return tl.sum(tl.reshape(sums, (BLOCK // WIDTH, WIDTH)), 0)
