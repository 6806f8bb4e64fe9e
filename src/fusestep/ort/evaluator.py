"""Hosts the training operators on onnx's ReferenceEvaluator."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from ..loss.arguments import check_reduction
from .arrays import require_writable
from .operators import OPERATORS, Operator

_UNWANTED = "fusestep.unwanted"


class _Run:
    """Which arrays are state, and what each held before this run wrote to it."""

    def __init__(self, state: list[np.ndarray]) -> None:
        self.state = set(map(id, state))
        self.originals: dict[int, tuple[np.ndarray, np.ndarray]] = {}


_current: ContextVar[_Run] = ContextVar("run")


@contextmanager
def all_or_nothing(state: list[np.ndarray]) -> Iterator[None]:
    """If a later node fails, what earlier ones wrote in place is put back."""
    run = _Run(state)
    token = _current.set(run)
    try:
        yield
    except BaseException:
        for array, original in reversed(run.originals.values()):
            array[...] = original
        raise
    finally:
        _current.reset(token)


def _keyword(attribute: str) -> str:
    return "lambda_" if attribute == "lambda" else attribute


class _HostedOperator(OpRun):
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
            raise ValueError(f"{self._label()}: {error}") from None

    def _label(self) -> str:
        return f"{self.op_type} node {self.onnx_node.name or self.output[0]!r}"

    def wants(self, output: int) -> bool:
        return output < len(self.output) and self.output[output] != _UNWANTED

    def reuse(self, array: np.ndarray) -> np.ndarray:
        is_state = id(array) in _current.get().state
        return self.overwrite("state", array) if is_state else np.array(array)

    def overwrite(self, name: str, array: np.ndarray) -> np.ndarray:
        require_writable(name, array)
        originals = _current.get().originals
        if id(array) not in originals:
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
        except (TypeError, ValueError, IndexError) as error:
            cause = error.__cause__ or error  # OpRun hides a TypeError behind a vaguer one
            cause.add_note(f"in {self._label()}")
            raise cause from None


_HOSTED = [
    type(name, (_HostedOperator,), {"op_domain": domain, "operator": operator})
    for (domain, name), operator in OPERATORS.items()
]


def _run_without_views(run: Any, *inputs: Any, **options: Any) -> tuple[Any, ...]:
    """Transpose and its like give views, which would follow a later update of their input."""
    arrays = [array for array in inputs if isinstance(array, np.ndarray)]

    def own(value: Any) -> Any:
        if isinstance(value, list):  # a sequence holds the very arrays that it was made of
            return [item if any(item is a for a in arrays) else own(item) for item in value]
        viewed = isinstance(value, np.ndarray) and any(
            np.may_share_memory(value, a) for a in arrays
        )
        return value.copy(order="K") if viewed else value

    return tuple(map(own, run(*inputs, **options)))


class Evaluator(ReferenceEvaluator):
    """A subclass, so that subgraphs and local functions get the operators too."""

    def __init__(self, proto: Any, *args: Any, **options: Any) -> None:
        for node in getattr(proto, "graph", proto).node:
            if (node.domain, node.op_type) in OPERATORS:
                # The evaluator would store an output named "" as the value of every absent input.
                node.output[:] = [name or _UNWANTED for name in node.output]
        super().__init__(proto, *args, **{**options, "new_ops": _HOSTED})
        for standard in self.rt_nodes_:
            if not isinstance(standard, _HostedOperator):
                standard.run = functools.partial(_run_without_views, standard.run)

    def _load_impl(self, node: onnx.NodeProto, *args: Any) -> Any:
        try:
            return super()._load_impl(node, *args)
        except NotImplementedError as error:
            raise NotImplementedError(
                f"fusestep cannot run the operator {node.op_type} (domain {node.domain!r})"
            ) from error
