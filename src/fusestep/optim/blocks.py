"""What an optimizer's `with` blocks share."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch import Tensor

from .._torch import not_compiled
from .replays import SharedResults
from .report import Reporter

Value = TypeVar("Value")


@dataclass
class OpenBlocks:
    """What a step must know of the blocks around it. No pickle holds it."""

    stepped: set[int] | None = None  # in `step_in_backward`: the positions that its hooks stepped
    after_backward: bool = False  # the last step was such a block's
    reporter: Reporter | None = None  # in `reporting`
    own_weights: dict[Tensor, Tensor] | None = None  # in `ema_weights`: the parameters' own values
    was_captured: bool = False  # in `torch.cuda.graph`, now or earlier
    decisions: SharedResults = field(default_factory=SharedResults)

    def require_own_weights(self, action: str) -> None:
        if self.own_weights is not None:
            raise RuntimeError(
                f"{action} cannot be used inside ema_weights(), while the parameters hold their "
                "averages: leave that block first"
            )


class EagerBlock(Generic[Value]):
    """A context manager that torch.compile enters and leaves as Python does.

    Given a torch function mode itself, it would push the mode, and never call its `__enter__`.
    """

    def __init__(self, make: Callable[[], AbstractContextManager[Value]]) -> None:
        self._make = make
        self._entered: list[AbstractContextManager[Value]] = []

    @not_compiled
    def __enter__(self) -> Value:
        block = self._make()
        value = block.__enter__()
        self._entered.append(block)
        return value

    @not_compiled
    def __exit__(self, *details: Any) -> bool | None:
        return self._entered.pop().__exit__(*details)
