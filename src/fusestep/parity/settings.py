"""How a parity run is set up."""

import shlex
from collections.abc import Callable
from typing import NamedTuple

from .calls import Call


class Settings(NamedTuple):
    seed: int = 0
    atol: float | None = None  # None: the default for the dtype
    rtol: float | None = None
    max_elements: int = 10**7
    timeout: float = 120.0  # seconds a line
    # A row's logits are uniform within one of these: flat, sharp, or past Paddle's CPU floor.
    spreads: tuple[float, ...] = (0.6, 6.0, 50.0)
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
