"""What can become of a line."""

from dataclasses import dataclass, field
from enum import StrEnum


class Verdict(StrEnum):
    """PaddleAPITest's names, and `all_rejected`."""

    PASS = "pass"
    ALL_REJECTED = "all_rejected"
    SKIP = "skip"
    ACCURACY_ERROR = "accuracy_error"
    PADDLE_ERROR = "paddle_error"
    TORCH_ERROR = "torch_error"
    CONVERSION_FAILED = "paddle_to_torch_failed"
    INPUT_ERROR = "numpy_error"
    UNREADABLE = "config_parse"
    CRASH = "crash"
    OUT_OF_MEMORY = "oom"
    TIMEOUT = "timeout"

    @property
    def fails(self) -> bool:
        return self not in (Verdict.PASS, Verdict.ALL_REJECTED, Verdict.SKIP)


@dataclass
class Outcome:
    verdict: Verdict
    detail: str = ""
    # For "converted loss", "fused gradient" and so on: the largest abs, rel and ulp error.
    errors: dict[str, dict[str, float]] = field(default_factory=dict)
