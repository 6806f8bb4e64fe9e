"""The random bits behind stochastic rounding: a hash of where and when, with no state.

Written with operators alone, for any 32-bit unsigned type; `gpu/adam_kernels.py` repeats it in
Triton. The multipliers are those of MurmurHash3's finaliser.
"""

from typing import Any


def mix(x: Any) -> Any:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def noise_key(seed_low: Any, seed_high: Any, stream: Any, step: Any) -> Any:
    return mix(mix(mix(mix(seed_low + 0x9E3779B9) + seed_high) + stream) + step)


def noise_bits(key: Any, element: Any) -> tuple[Any, Any, Any]:
    """Sixteen bits each for the weight, the first moment and the second."""
    # The key enters twice, or two keys would give shifted copies of one sequence.
    x = element + key
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) ^ mix(key)
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x >> 16, (x ^ (x >> 16)) & 0xFFFF, (x * 0x2C1B3C6D) >> 16
