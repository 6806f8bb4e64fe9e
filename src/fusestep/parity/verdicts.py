"""What can become of a line, and the settings that decide it."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from .configs import Call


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

    @staticmethod
    def timed_out(seconds: float) -> "Outcome":
        return Outcome(Verdict.TIMEOUT, f"no result after {seconds:g} s")

    def may_finish_in(self, seconds: float) -> bool:
        """Whether it was given up sooner than that. A log keeps the time only in the detail."""
        return self.verdict is Verdict.TIMEOUT and float(self.detail.split()[-2]) < seconds


class Settings(NamedTuple):
    seed: int = 0
    atol: float | None = None  # None: the default for the dtype
    rtol: float | None = None
    max_elements: int = 10**7
    timeout: float = 120.0  # seconds a line
    # A row's logits are uniform within one of these: flat, sharp, or past Paddle's CPU floor.
    logit_ranges: tuple[float, ...] = (0.6, 6.0, 50.0)
    convert: Callable[[Call], str] = Call.source

    def deciding(self) -> dict[str, object]:
        """The settings on which a verdict depends."""
        return {name: getattr(self, name) for name in ("seed", "atol", "rtol", "max_elements")}

    def command(self, line: str) -> str:
        """Reproduces a line's verdict."""
        words = ["fusestep", "parity", "--config", line]
        for name, value in self.deciding().items():
            if value != self._field_defaults[name]:
                words += [f"--{name.replace('_', '-')}", str(value)]
        return shlex.join(words)
