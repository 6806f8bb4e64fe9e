"""The random bits behind stochastic rounding: a hash of where, when and what, with no state.

The gradient is part of the hash because an optimizer that is built anew counts its steps from 1
again. It would otherwise repeat its noise, and round the same weights the same way every time.

Written with operators alone, for any 32-bit unsigned type; `gpu/stored.py` repeats it in
Triton. The multipliers are those of MurmurHash3's finaliser.
"""

from typing import Any


def mix(x: Any) -> Any:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def noise_key(seed_low: Any, seed_high: Any, stream: Any, step: Any) -> Any:
    return mix(mix(mix(mix(seed_low + 0x9E3779B9) + seed_high) + stream) + step)


def noise_bits(key: Any, element: Any, gradient: Any) -> tuple[Any, Any, Any]:
    """Sixteen bits each for the weight, the first moment and the second.

    `gradient` is the bits of the stored gradient as a float32, which all replicas agree on.
    """
    # The key enters twice, or two keys would give shifted copies of one sequence.
    x = element + key
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) ^ mix(key) ^ gradient
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x >> 16, (x ^ (x >> 16)) & 0xFFFF, (x * 0x2C1B3C6D) >> 16
