"""`Logits` in the guise of a tensor, so that a model which checks their type acts as ever."""

from typing import Any

import torch
from torch import Tensor

from .._torch import not_compiled


class LogitsTensor(Tensor):
    """It has no values of its own. Everything that is asked of it goes to its `logits`."""

    logits: Any

    @staticmethod
    def of(logits: Any) -> "LogitsTensor":
        tensor = torch.empty(0, device="cpu").as_subclass(LogitsTensor)
        tensor.logits = logits
        return tensor

    def real_tensor(self, needed_by: str) -> Tensor:
        return self.logits.real_tensor(needed_by)

    @classmethod
    @not_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        return _first_in((args, kwargs)).logits.answer(function, tuple(args), kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only code that goes round `__torch_function__` gets here. It would find no values."""
        raise RuntimeError(
            "fusestep's deferred logits cannot enter a custom autograd function or a C++ "
            f"extension, and one of those asked for {op}"
        )


def _first_in(value: Any) -> Any:
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return next((found for found in map(_first_in, items) if found is not None), None)
    return value if isinstance(value, LogitsTensor) else None
