"""A graph that is ready to run: our operators, between stages on onnxruntime."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
import torch
from onnx import NodeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from .control_flow import CONTROL_FLOW
from .narrow_types import stated_types
from .nodes import HostedNode, all_or_nothing
from .operators import CHECKED_IN_ONNX, OPERATORS, STAND_INS, link_gradients
from .order import batches, names_read, within
from .standard import Runner, Stage, Values, is_known

OLDEST_CHECKED_OPSET = 7  # before it, broadcasting was by attributes


def checked_feed(label: str, feed: Any, declared: onnx.TypeProto) -> Any:
    if not declared.tensor_type.elem_type:
        return feed if isinstance(feed, list) else np.asarray(feed)
    dtype = helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)
    is_plain = not hasattr(feed, "dtype")  # a Python number or list
    array = np.asarray(feed, dtype if is_plain else None)
    if array.dtype != dtype:
        raise TypeError(f"{label} has dtype {array.dtype}: expected {dtype}")
    return array


def _copied(value: Any) -> Any:
    return [_copied(item) for item in value] if isinstance(value, list) else np.array(value)


def _is_ours(node: NodeProto) -> bool:
    return any((inner.domain, inner.op_type) in OPERATORS for inner in within(node))


def _may_update(node: NodeProto) -> bool:
    operators = (OPERATORS.get((inner.domain, inner.op_type)) for inner in within(node))
    return any(operator and operator.on_numpy for operator in operators)


def _missing(graph: onnx.GraphProto) -> Iterator[str]:
    for node in (inner for outer in graph.node for inner in within(outer)):
        if (node.domain, node.op_type) in OPERATORS or node.op_type in CONTROL_FLOW:
            continue
        if not is_known(node):
            yield node.op_type + (node.domain and f" ({node.domain})")
        elif _is_ours(node):
            yield f"{node.op_type} around a training or random operator"


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """onnx's inliner would lose the default values of a function's attributes."""
    defaults = {(each.domain, each.name): each.attribute_proto for each in model.functions}
    for owner in (model.graph, *model.functions):
        for node in (inner for outer in owner.node for inner in within(outer)):
            given = {attribute.name for attribute in node.attribute}
            own = defaults.get((node.domain, node.op_type), ())
            node.attribute.extend(default for default in own if default.name not in given)
    return onnx.inliner.inline_local_functions(model, convert_version=True)


def load(model: onnx.ModelProto) -> "Program":
    model = copy.deepcopy(model)
    opsets = {
        each.domain: each.version
        for owner in (*model.functions, model)
        for each in owner.opset_import
    }
    if model.functions:
        model = _inlined(model)
    for node in (inner for outer in model.graph.node for inner in within(outer)):
        node.domain = "" if node.domain == "ai.onnx" else node.domain
    if missing := sorted(set(_missing(model.graph))):
        raise NotImplementedError(f"fusestep cannot run these operators: {', '.join(missing)}")
    is_real = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16).name == "bfloat16"
    if (
        onnx.TensorProto.BFLOAT16 in stated_types(model.graph) and not is_real
    ):  # It would be held as integers.
        raise NotImplementedError(
            f"the graph uses bfloat16, which needs onnx 1.19 or later, not {onnx.__version__}"
        )
    # 1.19.2 imports every domain that it knows, some in versions that onnxruntime refuses.
    used = {"", *(inner.domain for node in model.graph.node for inner in within(node))}
    opsets.setdefault("", opsets.get("ai.onnx", 17))
    return Program(model.graph, {domain: opsets.get(domain, 1) for domain in used})


class _Step(NamedTuple):
    run: Runner
    reads: list[str]
    writes: list[str]


class Program:
    def __init__(self, graph: onnx.GraphProto, opsets: Mapping[str, int]) -> None:
        link_gradients(graph.node, opsets[""])
        self.opsets = opsets
        self.output_names = [value.name for value in graph.output]
        self.initializers = {t.name: np.array(numpy_helper.to_array(t)) for t in graph.initializer}
        constants = {}
        nodes = []
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                constants[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            else:
                nodes.append(node)
        self._given = {**constants, **self.initializers}
        # onnxruntime may keep a copy of an initializer that can be neither fed nor updated.
        changing = {value.name for value in graph.input}
        changing.update(names_read(list(filter(_may_update, nodes))))
        fixed = {name: array for name, array in self._given.items() if name not in changing}

        self._steps: list[_Step] = []
        for place, batch in enumerate(batches(nodes, _is_ours, _may_update)):
            if place % 2:
                self._steps += map(self._own_step, batch)
            elif batch:
                stage = Stage(batch, opsets, fixed, self._stand_in)
                self._steps.append(_Step(stage.run, stage.reads, stage.writes))
        self._last_reads = {name: i for i, step in enumerate(self._steps) for name in step.reads}

    def _own_step(self, node: NodeProto) -> _Step:
        if operator := OPERATORS.get((node.domain, node.op_type)):
            run: Runner = HostedNode(node, operator, self.opsets[""]).run
        else:
            run = self._control_flow(node)
        return _Step(run, names_read([node]), list(filter(None, node.output)))

    def _control_flow(self, node: NodeProto) -> Runner:
        programs = {a.name: Program(a.g, self.opsets) for a in node.attribute if a.HasField("g")}
        bodies = {name: partial(each._run, each.output_names) for name, each in programs.items()}

        def run(values: Values, wanted: Sequence[str]) -> Values:
            results = CONTROL_FLOW[node.op_type](node, bodies, values)
            return dict(zip(node.output, results, strict=False))

        return run

    def _stand_in(self, node: NodeProto) -> Runner | None:
        if node.op_type in CONTROL_FLOW:
            return self._control_flow(node)
        if node.domain or self.opsets[""] < OLDEST_CHECKED_OPSET:
            return None
        if node.op_type in STAND_INS:
            return HostedNode(node, STAND_INS[node.op_type], self.opsets[""]).run
        if node.op_type not in CHECKED_IN_ONNX:
            return None
        reads = names_read([node])
        inputs = list(map(helper.make_empty_tensor_value_info, reads))
        outputs = list(map(helper.make_empty_tensor_value_info, node.output))
        graph = helper.make_graph([node], "node", inputs, outputs)
        evaluator = ReferenceEvaluator(graph, dict(self.opsets))

        def run(values: Values, wanted: Sequence[str]) -> Values:
            results = evaluator.run(None, {name: values[name] for name in reads})
            return dict(zip(node.output, map(_copied, results), strict=True))

        return run

    def _run(self, names: Sequence[str], feeds: Mapping[str, Any]) -> list[Any]:
        """It frees each value after its last use."""
        values = {**self._given, **feeds}
        for number, step in enumerate(self._steps):
            if unknown := [name for name in step.reads if name not in values]:
                raise ValueError(f"the graph reads {unknown}, which nothing has made")
            wanted = [name for name in step.writes if name in self._last_reads or name in names]
            results = step.run(values, wanted)
            values.update((name, results[name]) for name in wanted)
            del results
            for name in step.reads:
                if self._last_reads[name] == number and name not in names:
                    del values[name]
        return [values[name] for name in names]

    def run_once(
        self,
        names: Sequence[str],
        feeds: Mapping[str, Any],
        state: list[np.ndarray],
        undoes: bool = True,
    ) -> list[Any]:
        """Copies of the named values. `state` may be updated in place."""
        # Overflow is an ordinary event under a loss scale, and ONNX Runtime does not warn of it.
        with (
            all_or_nothing(state, undoes),
            np.errstate(over="ignore", invalid="ignore"),
            torch.autocast("cpu", enabled=False),
        ):
            return list(map(_copied, self._run(names, feeds)))
