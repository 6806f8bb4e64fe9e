"""What the target's instruction set has, where the code that is emitted depends on it."""

import functools

from numba.core.registry import cpu_target


@functools.cache
def _has(x86_feature: str) -> bool:
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return x86_feature in features.split(",") or triple.startswith(("aarch64", "arm64"))


def converts_float16() -> bool:
    """Without it, LLVM calls a runtime routine that a JIT process lacks, and crashes."""
    return _has("+f16c")


def fuses_multiply_add() -> bool:
    return _has("+fma")


def is_x86() -> bool:
    return bool(cpu_target.target_context.codegen().magic_tuple()[0].startswith("x86"))
