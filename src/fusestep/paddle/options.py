"""Paddle's options and constants, shared by the dialect and the converter."""

from numbers import Integral, Real
from typing import NamedTuple

from ..loss.calls.arguments import check_reduction

CPU_FLOOR = -64.0  # of logit - max(logits); the GPU kernels have none
LOG_OF_ZERO = -1e20
_KINDS = {
    "ignore_index": (Integral, "an integer"),
    "axis": (Integral, "an integer"),
    "label_smoothing": (Real, "a number"),
    "soft_label": (Integral, "a bool"),
    "use_softmax": (Integral, "a bool"),
}


class Options(NamedTuple):
    ignore_index: int = -100
    reduction: str = "mean"
    soft_label: bool = False
    axis: int = -1
    use_softmax: bool = True
    label_smoothing: float = 0.0
    emulate: str | None = None

    @property
    def smooths(self) -> bool:
        return self.label_smoothing > 0

    @property
    def soft(self) -> bool:
        return self.soft_label or self.smooths

    def checked(self) -> "Options":
        """With plain Python values, which are safe to write into source."""
        for name, (kind, expected) in _KINDS.items():
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} is {getattr(self, name)!r}: expected {expected}")
        check_reduction(self.reduction)
        if not -(2**31) <= self.ignore_index < 2**31:
            raise ValueError(f"ignore_index is {self.ignore_index}: expected a 32-bit integer")
        if self.soft_label and self.ignore_index > 0:
            raise ValueError(f"ignore_index is {self.ignore_index}: soft_label allows 0 at most")
        if not self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing is {self.label_smoothing}: expected 1 at most")
        if self.emulate not in (None, "cpu", "gpu"):
            raise ValueError(f"emulate is {self.emulate!r}: expected 'cpu', 'gpu' or None")
        return self._replace(
            ignore_index=int(self.ignore_index),
            soft_label=bool(self.soft_label),
            axis=int(self.axis),
            use_softmax=bool(self.use_softmax),
            label_smoothing=max(0.0, float(self.label_smoothing)),
        )
