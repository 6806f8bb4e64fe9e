"""The table of operators, and what they share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from numpy import ndarray

from ..arrays import as_numpy, as_scalar, as_tensor

ONNX = ""
MICROSOFT = "com.microsoft"
_ONNX_FLOATS = {1: torch.float32, 10: torch.float16, 11: torch.float64, 16: torch.bfloat16}
TORCH_DTYPES = _ONNX_FLOATS | {2: torch.uint8, 4: torch.uint16, 12: torch.uint32, 13: torch.uint64}
TORCH_DTYPES |= {3: torch.int8, 5: torch.int16, 6: torch.int32, 7: torch.int64, 9: torch.bool}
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
    """`run` takes the node, then the inputs by position and the attributes by keyword."""

    run: Callable[..., Any]
    # It gives a tuple of arrays, and may update its inputs. Or else it gives new tensors.
    on_numpy: bool = False
    reductions: tuple[str, ...] | None = None  # the values that its attribute may have
    # 16-bit tensors reach it as float32, unless this is None. Each output is rounded to the dtype
    # of the input at this place, by default the first floating one's. None leaves an output wide.
    like: Sequence[int | None] | None = ()


OPERATORS: dict[tuple[str, str], Operator] = {}
STAND_INS: dict[str, Operator] = {}  # for dtypes in which onnxruntime has no kernel


def _adding_to(table: Any, key: Any, options: Any) -> Callable[[Any], Any]:
    def register(run: Callable[..., Any]) -> Callable[..., Any]:
        table[key] = Operator(run, **options)
        return run

    return register


def operator(name: str, domain: str = MICROSOFT, **options: Any) -> Callable[[Any], Any]:
    return _adding_to(OPERATORS, (domain, name), options)


def stand_in(name: str, **options: Any) -> Callable[[Any], Any]:
    return _adding_to(STAND_INS, name, options)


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


class Tape:
    """A run of `forward` that can be differentiated. None stands for what is absent."""

    def __init__(self, forward: Callable[..., Any], inputs: Sequence[Any]) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            self._leaves = [None if x is None else x.clone().requires_grad_() for x in inputs]
            outputs = forward(*self._leaves)
        self._outputs = [outputs] if torch.is_tensor(outputs) else outputs
        self.outputs = [output.detach() for output in self._outputs]

    def gradients(self, upstreams: Sequence[Any]) -> list[Any]:
        pairs = zip(self._outputs, upstreams, strict=False)
        used, given = zip(*((y, dY) for y, dY in pairs if dY is not None), strict=True)
        torch.autograd.backward(used, given)
        return [None if leaf is None else leaf.grad for leaf in self._leaves]
