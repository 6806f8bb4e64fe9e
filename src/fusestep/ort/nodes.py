"""Our operators as the nodes of a graph."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from ..loss.calls.arguments import check_reduction
from .arrays import as_numpy, as_tensor, require_writable
from .files import ArtifactError
from .operators import Operator


class _Run:
    """Which arrays are state, and what each held before this run wrote to it."""

    def __init__(self, state: list[np.ndarray], undoes: bool) -> None:
        self.state = set(map(id, state))
        self.undoes = undoes
        self.originals: dict[int, tuple[np.ndarray, np.ndarray]] = {}


_current: ContextVar[_Run] = ContextVar("run")


@contextmanager
def all_or_nothing(state: list[np.ndarray], undoes: bool) -> Iterator[None]:
    """If a later node fails, what earlier ones wrote in place is put back."""
    run = _Run(state, undoes)
    token = _current.set(run)
    try:
        yield
    except BaseException:
        for array, original in reversed(run.originals.values()):
            array[...] = original
        raise
    finally:
        _current.reset(token)


def _attribute(attribute: onnx.AttributeProto) -> tuple[str, Any]:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRING:
        value = value.decode()
    elif attribute.type == attribute.STRINGS:
        value = [text.decode() for text in value]
    return "lambda_" if attribute.name == "lambda" else attribute.name, value


def _is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


class HostedNode:
    """Runs one of the table's operators."""

    def __init__(self, node: onnx.NodeProto, operator: Operator, opset: int) -> None:
        self.opset = opset
        self.generator: torch.Generator | None = None
        self._inputs = list(node.input)
        self._outputs = list(node.output)
        self._operator = operator
        self._attributes = dict(map(_attribute, node.attribute))
        self._label = f"{node.op_type} node {node.name or node.output[0]!r}"
        try:
            inspect.signature(operator.run).bind(self, *node.input, **self._attributes)
            if operator.reductions and "reduction" in self._attributes:
                check_reduction(self._attributes["reduction"], operator.reductions)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self._label}: {error}") from None

    def wants(self, output: int) -> bool:
        return output < len(self._outputs) and self._outputs[output] != ""

    def reuse(self, array: np.ndarray) -> np.ndarray:
        is_state = id(array) in _current.get().state
        return self.overwrite("state", array) if is_state else np.array(array)

    def overwrite(self, name: str, array: np.ndarray) -> np.ndarray:
        require_writable(name, array)
        originals = _current.get().originals
        if _current.get().undoes and id(array) not in originals:
            originals[id(array)] = (array, array.copy())
        return array

    def run(self, values: dict[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
        inputs = [values[name] if name else None for name in self._inputs]
        try:
            if self._operator.on_numpy:
                outputs = self._operator.run(self, *inputs, **self._attributes)
            else:
                outputs = self._on_torch(inputs)
            if len(outputs) < len(self._outputs):
                raise ValueError(
                    f"{len(self._outputs)} outputs are named: expected {len(outputs)} at most"
                )
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            # torch's RuntimeError is for shapes that do not fit.
            cause = ArtifactError(error) if type(error) is RuntimeError else error
            cause.add_note(f"in {self._label}")
            raise cause from None
        results = zip(self._outputs, outputs, strict=False)
        return {name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in results}

    def _on_torch(self, inputs: list[Any]) -> list[Any]:
        """16-bit values are widened, so that no sum or square of them overflows or loses terms."""
        given = [as_tensor("an input", x) if isinstance(x, np.ndarray) else x for x in inputs]
        like = self._operator.like
        widens = like is not None and any(_is_floating(x) and x.itemsize == 2 for x in given)
        wide = [x.float() if widens and _is_floating(x) and x.itemsize == 2 else x for x in given]
        found = self._operator.run(self, *wide, **self._attributes)
        outputs = [found] if isinstance(found, Tensor) else list(found)
        if widens:
            sources = like or [list(map(_is_floating, given)).index(True)] * len(outputs)
            for place, source in enumerate(sources):
                if source is not None and _is_floating(outputs[place]):
                    outputs[place] = outputs[place].to(given[source].dtype)
        return [as_numpy(x) if isinstance(x, Tensor) else x for x in outputs]
