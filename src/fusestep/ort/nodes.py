"""Our operators as nodes of onnx's ReferenceEvaluator."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import onnx
from onnx.reference.op_run import OpRun

from ..loss.arguments import check_reduction
from .arrays import require_writable
from .operators import OPERATORS, Operator, Replacement

UNWANTED = "fusestep.unwanted"
_ON_TORCH = {np.dtype(np.float32), np.dtype(np.float64)}


class _Run:
    """Which arrays are state, and what each held before this run wrote to it."""

    def __init__(self, state: list[np.ndarray], undoes: bool) -> None:
        self.state, self.undoes = set(map(id, state)), undoes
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


def _label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or node.output[0]!r}"


def _keyword(attribute: str) -> str:
    return "lambda_" if attribute == "lambda" else attribute


class HostedOperator(OpRun):
    operator: Operator
    op_schema = None  # the defaults are the training build's, not the standard's

    def __init__(self, node: onnx.NodeProto, run_params: dict[str, Any]) -> None:
        super().__init__(node, run_params)
        try:
            attributes = {_keyword(attribute.name): None for attribute in node.attribute}
            inspect.signature(self.operator.run).bind(self, *node.input, **attributes)
            if isinstance(reduction := getattr(self, "reduction", None), str):
                check_reduction(reduction, self.operator.reductions)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{_label(node)}: {error}") from None

    def wants(self, output: int) -> bool:
        return output < len(self.output) and self.output[output] != UNWANTED

    def reuse(self, array: np.ndarray) -> np.ndarray:
        is_state = id(array) in _current.get().state
        return self.overwrite("state", array) if is_state else np.array(array)

    def overwrite(self, name: str, array: np.ndarray) -> np.ndarray:
        require_writable(name, array)
        originals = _current.get().originals
        if _current.get().undoes and id(array) not in originals:
            originals[id(array)] = (array, array.copy())
        return array

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        keywords = {
            _keyword(name): value.item() if isinstance(value, np.generic) else value
            for name, value in attributes.items()
        }
        outputs = self.operator.run(self, *inputs, **keywords)
        if len(outputs) < len(self.output):
            raise ValueError(
                f"{len(self.output)} outputs are named: expected {len(outputs)} at most"
            )
        return tuple(outputs[i] if self.wants(i) else np.empty(0) for i in range(len(self.output)))

    def run(self, *inputs: Any, **options: Any) -> Any:
        try:
            return super().run(*inputs, **options)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            cause = error.__cause__ or error  # OpRun hides a TypeError behind a vaguer one
            cause.add_note(f"in {_label(self.onnx_node)}")
            raise cause from None


HOSTED = [
    type(name, (HostedOperator,), {"op_domain": domain, "operator": operator})
    for (domain, name), operator in OPERATORS.items()
]


class Replaced:
    """Runs a standard node on torch where it can, and as onnx would otherwise."""

    def __init__(self, standard: OpRun, replacement: Replacement, opset: int) -> None:
        self._node, self._otherwise, self._replacement = (
            standard.onnx_node,
            standard.run,
            replacement,
        )
        self.opset, self.generator = opset, None
        values = {a.name: onnx.helper.get_attribute_value(a) for a in self._node.attribute}
        self._attributes = {k: v.decode() if isinstance(v, bytes) else v for k, v in values.items()}

    def wants(self, output: int) -> bool:
        return output < len(self._node.output) and self._node.output[output] != ""

    def __call__(self, *inputs: Any) -> Any:
        run, like, most_axes = self._replacement
        if getattr(inputs[like], "dtype", None) in _ON_TORCH and inputs[like].ndim <= most_axes:
            try:
                outputs = run(self, *inputs, **self._attributes)
            except RuntimeError as error:  # for shapes that do not fit
                raise ValueError(f"{_label(self._node)}: {error}") from None
            if outputs is not NotImplemented:
                return outputs[: len(self._node.output)]
        return self._otherwise(*inputs)
