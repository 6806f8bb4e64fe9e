"""The table of operators, and what they share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from numpy import ndarray

from ..arrays import as_numpy, as_scalar, as_tensor

MICROSOFT = "com.microsoft"
_ONNX_FLOATS = {1: torch.float32, 10: torch.float16, 11: torch.float64, 16: torch.bfloat16}
Outputs = tuple[Any, ...]


class Node(Protocol):
    """What an operator may ask of the session."""

    opset: int  # of the standard operators
    generator: torch.Generator | None

    def wants(self, output: int) -> bool: ...

    def reuse(self, array: ndarray) -> ndarray:
        """A buffer for the array's new value: itself if it is state, or else a copy."""

    def overwrite(self, name: str, array: ndarray) -> ndarray:
        """The array itself, whoever owns it."""


class Operator(NamedTuple):
    run: Callable[..., Outputs]
    reductions: tuple[str, ...]


OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(
    name: str, domain: str = MICROSOFT, reductions: tuple[str, ...] = ("mean", "sum")
) -> Callable[[Any], Any]:
    def register(run: Callable[..., Outputs]) -> Callable[..., Outputs]:
        OPERATORS[domain, name] = Operator(run, reductions)
        return run

    return register


def _on_arrays(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def converted(node: Node, *arrays: Any, **attributes: Any) -> Any:
        tensors = (None if array is None else as_tensor("an input", array) for array in arrays)
        found = run(node, *tensors, **attributes)
        if found is NotImplemented:
            return found
        found = [found] if isinstance(found, torch.Tensor) else found
        return tuple(None if tensor is None else as_numpy(tensor) for tensor in found)

    return converted


def on_torch(name: str, domain: str = MICROSOFT) -> Callable[[Any], Any]:
    """As `operator`, for a function from tensors to a tensor, or several."""

    def register(run: Callable[..., Any]) -> Callable[..., Any]:
        operator(name, domain)(_on_arrays(run))
        return run

    return register


class Replacement(NamedTuple):
    """A standard operator on torch, which is far quicker than onnx's own version.

    That one remains for dtypes but float32 and float64, and where `run` gives NotImplemented.
    """

    run: Callable[..., Any]
    like: int  # the input whose dtype decides
    most_axes: int


REPLACEMENTS: dict[str, Replacement] = {}


def replaces(name: str, like: int = 0, most_axes: int = 64) -> Callable[[Any], Any]:
    def register(run: Callable[..., Any]) -> Callable[..., Any]:
        REPLACEMENTS[name] = Replacement(_on_arrays(run), like, most_axes)
        return run

    return register


def is_set(name: str, signal: ndarray | None, default: bool) -> bool:
    return default if signal is None else bool(as_scalar(name, signal))


def cast_to(array: ndarray, onnx_type: int | None) -> ndarray:
    if onnx_type is None:
        return array
    if onnx_type not in _ONNX_FLOATS:
        raise ValueError(f"the output type is {onnx_type}: expected one of {sorted(_ONNX_FLOATS)}")
    return as_numpy(as_tensor("the output", array).to(_ONNX_FLOATS[onnx_type]))


def require_shape(name: str, array: Any, like: Any) -> None:
    if array.shape != like.shape:
        raise ValueError(f"{name} has shape {list(array.shape)}: expected {list(like.shape)}")
