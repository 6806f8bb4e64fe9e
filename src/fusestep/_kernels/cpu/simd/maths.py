"""Elementary functions on float32 and float64 vectors. All of them pass NaN through."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from ...series import ATANH_TAIL
from .target import fuses_multiply_add
from .vector import F32, F64, I32, I64, Operand, Vec, bits_of, call, fma, maximum, where


class _Format(NamedTuple):
    integer: ir.Type
    mantissa_bits: int
    bias: int
    ln2_high: float  # short, so that n * ln2_high is exact
    ln2_low: float
    expm1_series: Sequence[float]  # of expm1(r) / r on |r| <= ln(2) / 2


_FORMATS = {
    F32: _Format(
        I32,
        23,
        127,
        0.693359375,
        math.log(2) - 0.693359375,
        # A minimax fit, good to 1.4e-8.
        (1.0, 0.49999997, 0.16666543, 0.041667201, 0.0083665801, 0.0013882510),
    ),
    F64: _Format(
        I64,
        52,
        1023,
        0.6931471803691238,
        1.9082149292705877e-10,
        [1 / math.factorial(k) for k in range(1, 14)],
    ),
}


# The same series for a result that is rounded to 16 bits: a minimax fit, good to 2.9e-6.
_ROUGH_SERIES = (0.999966834, 0.500030139, 0.167874777, 0.0415138412)


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    """Horner's rule. Callers have several registers in flight, which hides its latency."""
    total: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(x, total, coefficient)
    assert isinstance(total, Vec)
    return total


def _reduce(x: Vec, rough: bool = False) -> tuple[Vec, Vec, Vec]:
    """(2^n, r, expm1(r) / r), where x = n ln(2) + r."""
    form = _FORMATS[x.element]
    x = maximum(x, -form.bias * math.log(2))  # there n = -bias, which encodes as 0
    # Adding this leaves n + bias, rounded to an integer, in the low bits of the mantissa.
    shifter = 1.5 * 2.0**form.mantissa_bits + form.bias
    shifted = fma(x, math.log2(math.e), shifter)
    n = shifted - shifter
    if x.element == F32 and fuses_multiply_add():
        r = fma(n, -math.log(2), x)  # float32's ln(2) happens to be good to 2e-9
    else:
        r = fma(n, -form.ln2_low, fma(n, -form.ln2_high, x))
    power = (shifted.view(form.integer) << form.mantissa_bits).view(x.element)
    return power, r, _polynomial(r, _ROUGH_SERIES if rough else form.expm1_series)


def exp_factors(x: Vec, rough: bool = False) -> tuple[Vec, Vec]:
    """A power of two and a number near 1, for a caller that can fuse their product into its own.

    The product is as accurate as `exp`; or if `rough`, within 3.2e-6.
    """
    power, r, series = _reduce(x, rough)
    return power, fma(r, series, 1.0)


def exp(x: Vec) -> Vec:
    """Within 1.5 + |x| / 20 ULP for x <= 88. Exactly 1 at 0; 0 from -88 down (float64: -709)."""
    power, fraction = exp_factors(x)
    return power * fraction


def expm1(x: Vec) -> Vec:
    """Within 2 ULP for x <= 0."""
    power, r, series = _reduce(x)
    return fma(power, r * series, power - 1.0)


def exp_terms(x: Vec) -> tuple[Vec, Vec, Vec]:
    """For finite x <= 88: exp(x), expm1(x), and x exp(x) - expm1(x), which is about x^2 / 2."""
    power, r, _ = _reduce(x)
    curve = r * _polynomial(r, _FORMATS[x.element].expm1_series[1:])  # (expm1(r) - r) / r
    grown = fma(r, curve, r)
    less_one = power - 1.0
    # Near 0, r is x and the power is 1. The terms of first order then cancel exactly.
    gap = fma(power, fma(-r, curve, fma(x, grown, x - r)), -less_one)
    return fma(power, grown, power), fma(power, grown, less_one), gap


def log1p_terms(z: Vec) -> tuple[Vec, Vec]:
    """(s, t), where log(1 + z) = 2 s + t and s = z / (2 + z). For z from -0.5 to 1."""
    s = z / (2.0 + z)
    return s, s * s * s * _polynomial(s * s, ATANH_TAIL[bits_of(s.element)])


def tanh_and_slope(x: Vec) -> tuple[Vec, Vec]:
    """tanh(x) within 4 ULP (1 ULP past |x| = 2), and 1 - tanh(x)^2 with no cancellation."""
    twice = abs(x) * -2.0
    small = exp(twice)
    inverse = 1.0 / (1.0 + small)
    ratio = small * inverse
    magnitude = where(twice < -1.0, fma(ratio, -2.0, 1.0), -expm1(twice) * inverse)
    return call("copysign", magnitude, x), 4.0 * ratio * inverse


def log1p(x: Vec, precision: ir.Type) -> Vec:
    """For finite float64 x >= 0: within 3 ULP, or 1e-10 if `precision` is only float32."""
    # 1 + x = 2^n (1 + f) with 1 + f near 1. Taking f from x keeps the bits that 1 + x drops.
    biased = ((1.0 + x) * math.sqrt(2)).view(I64) >> 52
    f = (x - ((biased << 52).view(F64) - 1.0)) * ((2046 - biased) << 52).view(F64)
    s = f / (2.0 + f)
    atanh_series = [2 / (2 * k + 1) for k in range(11 if precision == F64 else 6)]
    return fma((biased.to(I32) - 1023).to(F64), math.log(2), s * _polynomial(s * s, atanh_series))
