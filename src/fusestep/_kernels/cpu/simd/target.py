"""What the target's instruction set has, where the code that is emitted depends on it."""

from ..build import processor_features, target_triple


def _has(x86_feature: str) -> bool:
    return x86_feature in processor_features() or target_triple().startswith(("aarch64", "arm64"))


def converts_float16() -> bool:
    """Without it, LLVM calls a runtime routine that a JIT process lacks, and crashes."""
    return _has("+f16c")


def fuses_multiply_add() -> bool:
    return _has("+fma")


def is_x86() -> bool:
    return target_triple().startswith("x86")
