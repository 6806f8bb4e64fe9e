"""A captured step reads and writes the very tensors that it saw, so those must stay in use."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._kernels.transfers import is_capturing
from .options import Group
from .state_tensors import State

REMEDY = "a CUDA graph holds this optimizer's state: build another optimizer, and capture that"


def _form(value: Any) -> Any:
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else type(value)


class SharedResults:
    """Once a graph writes some results, all later steps put theirs in the same tensors."""

    def __init__(self) -> None:
        self._held: Sequence[Any] = ()

    def of(self, results: Sequence[Any]) -> Sequence[Any]:
        if self._held and list(map(_form, self._held)) == list(map(_form, results)):
            for held, result in zip(self._held, results, strict=True):
                if held is not None:
                    held.copy_(result)
            return self._held
        if is_capturing():
            self._held = results
        return results


def _forms(state: State) -> dict[str, Any]:
    return {key: _form(value) for key, value in state.items()}


def require_same_forms(live: Mapping[Any, State], loaded: Mapping[Any, State]) -> None:
    for param, state in live.items():
        if state and _forms(state) != _forms(loaded.get(param, {})):
            raise RuntimeError(f"the checkpoint's state has another form, but {REMEDY}")


@torch.no_grad()
def load_in_place(
    live: Mapping[Any, State],
    live_groups: list[Group],
    loaded: Mapping[Any, State],
    loaded_groups: list[Group],
) -> None:
    """Puts the live tensors, with the loaded values, in place of the loaded ones."""
    for param, state in live.items():
        for key, tensor in state.items():
            if isinstance(tensor, Tensor):
                loaded[param][key] = tensor.copy_(loaded[param][key])
    rates = {param: group["lr"] for group in live_groups for param in group["params"][:1]}
    for group in loaded_groups:
        rate = rates.get(group["params"][0]) if group["params"] else None
        if isinstance(rate, Tensor):
            group["lr"] = rate.fill_(float(group["lr"]))
