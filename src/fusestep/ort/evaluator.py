"""onnx's ReferenceEvaluator, with our operators."""

import copy
import functools
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from .nodes import UNWANTED, HostedNode, all_or_nothing
from .operators import OPERATORS, link_gradients

OLDEST_REPLACED_OPSET = 7  # before it, broadcasting was by attributes
_missing: ContextVar[set[str]] = ContextVar("missing")  # over a model's subgraphs and functions


def checked_feed(label: str, feed: Any, declared: onnx.TypeProto) -> Any:
    if not declared.tensor_type.elem_type:
        return feed
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)
    is_plain = not hasattr(feed, "dtype")  # a Python number or list
    array = np.asarray(feed, dtype if is_plain else None)
    if array.dtype != dtype:
        raise TypeError(f"{label} has dtype {array.dtype}: expected {dtype}")
    return array


def _require_real_bfloat16(graph: Any) -> None:
    """Before 1.19, onnx holds bfloat16 as integers, and its operators compute with those."""
    bfloat16 = onnx.TensorProto.BFLOAT16
    if onnx.helper.tensor_dtype_to_np_dtype(bfloat16).name == "bfloat16":
        return
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    types = {a.i if a.name in ("to", "dtype", "output_type") else a.t.data_type for a in attributes}
    if isinstance(graph, onnx.GraphProto):
        types |= {tensor.data_type for tensor in graph.initializer}
        types |= {value.type.tensor_type.elem_type for value in graph.input}
    if bfloat16 in types:
        raise NotImplementedError(
            f"the graph uses bfloat16, which needs onnx 1.19 or later, not {onnx.__version__}"
        )


def _is_standard(node: Any) -> bool:
    return not node.domain and onnx.defs.has(node.op_type)


def _copied(value: Any) -> Any:
    return [_copied(item) for item in value] if isinstance(value, list) else np.array(value)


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


class _Missing(OpRun):
    op_schema = None

    def _run(self, *inputs: Any, **attributes: Any) -> Any:
        raise NotImplementedError(f"fusestep cannot run the operator {self.op_type}")


class Evaluator(ReferenceEvaluator):
    """A subclass, so that subgraphs and local functions get the operators too.

    Args:
        views_stay_valid: The graph updates nothing that it has taken a view of.
    """

    def __init__(
        self, proto: Any, *args: Any, views_stay_valid: bool = False, **options: Any
    ) -> None:
        proto = copy.deepcopy(proto) if isinstance(proto, onnx.ModelProto) else proto
        graph = getattr(proto, "graph", proto)
        _require_real_bfloat16(graph)
        link_gradients(graph.node)
        for node in graph.node:
            if (node.domain, node.op_type) in OPERATORS:
                # The evaluator would store an output named "" as the value of every absent input.
                node.output[:] = [name or UNWANTED for name in node.output]
        is_outermost = _missing.get(None) is None
        token = _missing.set(missing := _missing.get(set()))
        try:
            super().__init__(proto, *args, **options)
        finally:
            _missing.reset(token)
        if missing and is_outermost:
            raise NotImplementedError(
                f"fusestep cannot run these operators: {', '.join(sorted(missing))}"
            )
        for node in () if views_stay_valid else self.rt_nodes_:
            operator = OPERATORS.get((node.domain, node.op_type))
            # Training operators give their state back on purpose.
            if _is_standard(node) or not (operator and operator.on_numpy):
                node.run = functools.partial(_run_without_views, node.run)

    def _load_impl(self, node: onnx.NodeProto, *args: Any) -> Any:
        operator = OPERATORS.get((node.domain, node.op_type))
        if operator and (operator.on_numpy or not _is_standard(node)):
            return functools.partial(HostedNode, operator=operator, standard=None)
        try:
            standard = super()._load_impl(node, *args)
        except NotImplementedError:
            _missing.get().add(node.op_type + (node.domain and f" ({node.domain})"))
            return _Missing
        if operator and self.opsets.get("", 0) >= OLDEST_REPLACED_OPSET:
            return functools.partial(HostedNode, operator=operator, standard=standard)
        return standard

    @functools.cached_property
    def _last_reads(self) -> dict[str, int]:
        """The number of the last node that has a use for each value. A subgraph may use any."""
        if any(node.need_context() for node in self.rt_nodes_):
            return {}
        uses = ((*node.input, *node.output) for node in self.rt_nodes_)
        return {name: number for number, names in enumerate(uses) for name in names if name}

    def run_once(
        self,
        names: Sequence[str],
        feeds: Mapping[str, Any],
        state: list[np.ndarray],
        undoes: bool = True,
    ) -> list[Any]:
        """Copies of the named values. Unlike `run`, it frees the others as soon as it can."""
        values: dict[str, Any] = {"": None, **self.rt_inits_, **feeds}
        # Overflow is an ordinary event under a loss scale, and ONNX Runtime does not warn of it.
        with all_or_nothing(state, undoes), np.errstate(over="ignore", invalid="ignore"):
            for number, node in enumerate(self.rt_nodes_):
                if unknown := [name for name in node.input if name not in values]:
                    raise ValueError(
                        f"a {node.op_type} node reads {unknown}, which nothing has made"
                    )
                context = {"context": values} if node.need_context() else {}
                outputs = node.run(*(values[name] for name in node.input), **context)
                values.update(zip(node.output, outputs, strict=False))
                values[""] = None
                for name in (*node.input, *node.output):
                    if self._last_reads.get(name) == number and name not in names:
                        values.pop(name, None)
            return [_copied(values[name]) for name in names]
