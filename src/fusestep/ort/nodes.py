"""Our operators as nodes of onnx's ReferenceEvaluator."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import onnx
from onnx.reference.op_run import OpRun
from torch import Tensor

from ..loss.calls.arguments import check_reduction
from .arrays import as_numpy, as_tensor, require_writable
from .files import ArtifactError
from .operators import Operator

UNWANTED = "fusestep.unwanted"
_FLOATS = {"float16", "bfloat16", "float32", "float64"}


class _LeftToOnnx(Exception):
    pass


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


def _keyword(attribute: str) -> str:
    return "lambda_" if attribute == "lambda" else attribute


def _is_floating(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.name in _FLOATS


class HostedNode(OpRun):
    """Runs one of the table's operators. `standard` makes onnx's own node, if it has one."""

    op_schema = None  # the defaults are those of the operator's signature

    def __init__(
        self,
        node: onnx.NodeProto,
        run_params: dict[str, Any],
        operator: Operator,
        standard: Callable[..., OpRun] | None,
    ) -> None:
        super().__init__(node, run_params)
        self._operator, self._standard = operator, standard
        self._label = f"{node.op_type} node {node.name or node.output[0]!r}"
        self.opset, self.generator = run_params["opsets"].get("", 0), None
        try:
            attributes = {_keyword(attribute.name): None for attribute in node.attribute}
            inspect.signature(operator.run).bind(self, *node.input, **attributes)
            reduction = getattr(self, "reduction", None)
            if operator.reductions and isinstance(reduction, str):
                check_reduction(reduction, operator.reductions)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self._label}: {error}") from None

    @functools.cached_property
    def _onnxs_own(self) -> OpRun:
        """Made late, since it refuses some attributes that ours takes."""
        assert self._standard is not None
        return self._standard(self.onnx_node, self.run_params)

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

    def run(self, *inputs: Any, **options: Any) -> Any:
        try:
            if self._standard is None or any(map(_is_floating, inputs)):
                with suppress(_LeftToOnnx):
                    return super().run(*inputs, **options)
            return self._onnxs_own.run(*inputs, **options)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            cause = error.__cause__ or error  # OpRun hides a TypeError behind a vaguer one
            if type(cause) is RuntimeError:  # torch's, for shapes that do not fit
                cause = ArtifactError(cause)
            cause.add_note(f"in {self._label}")
            raise cause from None

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        keywords = {
            _keyword(name): value.item() if isinstance(value, np.generic) else value
            for name, value in attributes.items()
        }
        outputs = self._outputs(inputs, keywords)
        if len(outputs) < len(self.output):
            raise ValueError(
                f"{len(self.output)} outputs are named: expected {len(outputs)} at most"
            )
        return tuple(outputs[i] if self.wants(i) else np.empty(0) for i in range(len(self.output)))

    def _outputs(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Sequence[Any]:
        if self._operator.on_numpy:
            return self._operator.run(self, *inputs, **keywords)
        tensors = (None if array is None else as_tensor("an input", array) for array in inputs)
        found = self._operator.run(self, *tensors, **keywords)
        if found is NotImplemented:
            raise _LeftToOnnx
        found = [found] if isinstance(found, Tensor) else found
        return [None if tensor is None else as_numpy(tensor) for tensor in found]
