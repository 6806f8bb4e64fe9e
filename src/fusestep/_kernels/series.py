"""Constants that the back ends share. Polynomials go from the constant up, by the float's bits.

Those for float32 are Chebyshev fits, good to 4e-7. Those for float64 are Taylor series.
"""

import math

UNDERFLOW = -1000.0  # exp is 0 here, in either precision

# (x exp(x) - expm1(x)) / x^2, for x from -0.5 to 0.
EXP_GAP = {
    32: (0.499999939, 0.333327256, 0.124901998, 0.0327749891, 0.00561857552),
    64: tuple((n - 1) / math.factorial(n) for n in range(2, 17)),
}
# The same, for x from -0.5 to 0.5.
EXP_GAP_OF_ANY_SIGN = {
    32: (0.500000085, 0.333333344, 0.124993865, 0.0333325551, 0.00700981081, 0.00119876986),
    64: EXP_GAP[64],
}
# 2 (atanh(s) - s) / s^3 as a function of s^2, for |s| up to 1/3.
ATANH_TAIL = {
    32: (0.666666403, 0.400075606, 0.282366198, 0.26851498),
    64: tuple(2 / n for n in range(3, 35, 2)),
}
