"""The table of operators, and what they share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from numpy import ndarray

from ..arrays import as_numpy, as_scalar, as_tensor

ONNX, MICROSOFT = "", "com.microsoft"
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
    """`run` takes the node, then the inputs by position and the attributes by keyword.

    It works on tensors, and gives one or several; or, if `on_numpy`, gives a tuple of arrays.

    A standard operator is here because onnx's own version is wrong or slow. That one still serves
    when no input is floating-point, as for shapes, and when `run` gives NotImplemented.
    """

    run: Callable[..., Any]
    on_numpy: bool
    reductions: tuple[str, ...] | None  # the values that its attribute may have


OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(
    name: str,
    domain: str = MICROSOFT,
    *,
    on_numpy: bool = False,
    reductions: tuple[str, ...] | None = None,
) -> Callable[[Any], Any]:
    def register(run: Callable[..., Any]) -> Callable[..., Any]:
        OPERATORS[domain, name] = Operator(run, on_numpy, reductions)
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


def pulled_back(
    forward: Callable[..., Any], inputs: Sequence[Any], upstreams: Sequence[Any]
) -> list[Any]:
    """The gradients of `forward`'s inputs, by running it again. None stands for what is absent."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [None if x is None else x.clone().requires_grad_() for x in inputs]
        outputs = forward(*leaves)
        pairs = zip([outputs] if torch.is_tensor(outputs) else outputs, upstreams, strict=False)
        used, given = zip(*((y, dY) for y, dY in pairs if dY is not None), strict=True)
        torch.autograd.backward(used, given)
    return [None if leaf is None else leaf.grad for leaf in leaves]
