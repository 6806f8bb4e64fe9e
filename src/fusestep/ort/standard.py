"""Runs standard nodes on onnxruntime."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import NodeProto, helper
from onnxruntime.capi import onnxruntime_pybind11_state as bindings

from . import narrow_types
from .files import ArtifactError
from .order import names_read, subgraphs, within

Values = dict[str, Any]  # arrays, and lists of them
Runner = Callable[[Values, Sequence[str]], Values]  # It gives at least the named results.

_ERRORS = (
    bindings.Fail,
    bindings.InvalidArgument,
    bindings.InvalidGraph,
    bindings.NotImplemented,
    bindings.RuntimeException,
)
_ONLY_CLAIM_FLOAT64 = ("GRU", "LSTM")  # Their sessions load, and then fail.
_DOUBLE = onnx.TensorProto.DOUBLE
_IR_VERSION = 10
_KNOWN_OPSET = 21  # to every supported onnxruntime
_MOST_EMBEDDED_BYTES = 1 << 16


@functools.cache
def _kernels() -> set[tuple[str, str]]:
    return {(kernel.domain, kernel.op_name) for kernel in bindings.get_all_opkernel_def()}


def is_known(node: NodeProto) -> bool:
    """Whether onnxruntime has a kernel for it in some dtype, or a definition by other operators."""
    if (node.domain, node.op_type) in _kernels() or node.op_type == "Constant":
        return True
    if node.domain or not onnx.defs.has(node.op_type):
        return False
    schema: Any = onnx.defs.get_schema(node.op_type)
    return schema.has_function or schema.has_context_dependent_function


def _is_embedded(constant: np.ndarray) -> bool:
    """A large one is fed, to spare a copy. But one of 8 or 4 bits might have to be widened."""
    return constant.nbytes <= _MOST_EMBEDDED_BYTES or constant.itemsize == 1


def _lowest_equal_opset(nodes: Sequence[NodeProto], opset: int) -> int:
    """onnx stamps a model with its newest opset, which onnxruntime may not know yet."""
    if opset <= _KNOWN_OPSET:
        return opset
    kinds = {inner.op_type for node in nodes for inner in within(node) if not inner.domain}
    schemas = [onnx.defs.get_schema(kind, opset) for kind in kinds if onnx.defs.has(kind)]
    return max([_KNOWN_OPSET, *(schema.since_version for schema in schemas)])


def _dtype(value: Any) -> Any:
    """For a sequence, a tuple of its members' one."""
    if isinstance(value, list):
        return (value[0].dtype if value else np.dtype("f"),)
    return value.dtype


def _declared(name: str, dtype: Any) -> onnx.ValueInfoProto:
    if isinstance(dtype, tuple):
        element = helper.np_dtype_to_tensor_dtype(*dtype)
        return helper.make_tensor_sequence_value_info(name, element, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)


def _session(model: onnx.ModelProto, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Idle threads would spin against torch's, and against those of the other stages.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Fusions would change the numbers, and each stage's arena would keep that stage's peak.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


class Stage:
    """Nodes that run in one call. Its session is built at the first, which shows the dtypes.

    `stand_in` gives a runner for a node that onnxruntime cannot run in its dtypes, or None.
    """

    def __init__(
        self,
        nodes: Sequence[NodeProto],
        opsets: Mapping[str, int],
        constants: Values,
        stand_in: Callable[[NodeProto], Runner | None],
    ) -> None:
        self.nodes = nodes
        self.opsets = opsets
        self.constants = constants
        self.stand_in = stand_in
        self.reads = names_read(nodes)
        self.writes = [name for node in nodes for name in node.output if name]
        self.embedded = [n for n in self.reads if n in constants and _is_embedded(constants[n])]
        self.fed = [name for name in self.reads if name not in self.embedded]
        self._runners: dict[Any, Runner] = {}

    def run(self, values: Values, wanted: Sequence[str]) -> Values:
        if not wanted:
            return {}
        dtypes = tuple(_dtype(values[name]) for name in self.fed)
        key = (dtypes, tuple(wanted), torch.get_num_threads())
        if key not in self._runners:
            self._runners[key] = self._runner(*key)
        return self._runners[key](values, wanted)

    def _runner(self, dtypes: Sequence[Any], wanted: Sequence[str], threads: int) -> Runner:
        graph = helper.make_graph(
            self.nodes,
            "stage",
            list(map(_declared, self.fed, dtypes)),
            list(map(helper.make_empty_tensor_value_info, wanted)),
            [onnx.numpy_helper.from_array(self.constants[name], name) for name in self.embedded],
        )
        opsets = {**self.opsets, "": _lowest_equal_opset(self.nodes, self.opsets[""])}
        imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)
        try:
            types = self._prepared(model)
            return functools.partial(self._on_onnxruntime, _session(model, threads), types)
        except _ERRORS as error:
            if len(self.nodes) > 1:
                return self._in_halves()
            (node,) = self.nodes
            lacks_a_kernel = isinstance(error, bindings.NotImplemented)
            if lacks_a_kernel or subgraphs(node):
                runner = self.stand_in(node)
                if runner is not None:
                    return runner
            kind = NotImplementedError if lacks_a_kernel else ArtifactError
            raise kind(
                f"{node.op_type} node {node.name or node.output[0]!r} cannot run on "
                f"{dict(zip(self.fed, map(str, dtypes), strict=True))}: {error}"
            ) from None

    def _prepared(self, model: onnx.ModelProto) -> dict[str, int]:
        """Rewrites its narrow values, and gives the types that all values had."""
        types = narrow_types.inferred_types(model)
        for node in self.nodes:
            if node.op_type in _ONLY_CLAIM_FLOAT64 and types.get(node.input[0]) == _DOUBLE:
                raise bindings.NotImplemented("it has no kernel in float64")
        if halves := narrow_types.stated_types(model.graph).intersection(narrow_types.HALVES):
            untyped = set(self.writes) - types.keys()
            if any(map(subgraphs, self.nodes)) or (untyped and len(self.nodes) > 1):
                raise bindings.NotImplemented("its 16-bit values cannot all be rounded")
            narrow_types.hold_halves_in_float32(model.graph, types)
            # onnx does not know onnxruntime's own operators, whose results follow their inputs.
            types |= dict.fromkeys(untyped, min(halves))
        narrow_types.exchange_smaller_as_float32(model.graph, types)
        return types

    def _on_onnxruntime(
        self, session: Any, types: dict[str, int], values: Values, wanted: Sequence[str]
    ) -> Values:
        feeds = {}
        for name in self.fed:
            value = values[name]
            if narrow_types.is_narrow(types[name]):
                value = narrow_types.converted(value, np.float32)
            feeds[name + narrow_types.WIDE * narrow_types.is_smaller(types[name])] = value
        try:
            results = dict(zip(wanted, session.run(None, feeds), strict=True))
        except _ERRORS as error:
            raise ArtifactError(error) from None
        for name, result in results.items():
            is_narrow = narrow_types.is_narrow(types.get(name, 0))
            if is_narrow and _dtype(result) in (np.float32, (np.float32,)):
                dtype = helper.tensor_dtype_to_np_dtype(types[name])
                results[name] = narrow_types.converted(result, dtype)
        return results

    def _in_halves(self) -> Runner:
        """To single out the nodes that it cannot run."""
        middle = len(self.nodes) // 2
        first, second = (
            Stage(nodes, self.opsets, self.constants, self.stand_in)
            for nodes in (self.nodes[:middle], self.nodes[middle:])
        )

        def run(values: Values, wanted: Sequence[str]) -> Values:
            needed = {*wanted, *second.reads}
            made = first.run(values, [name for name in first.writes if name in needed])
            given = {name: made.get(name, values.get(name)) for name in second.reads}
            return made | second.run(given, [name for name in second.writes if name in wanted])

        return run
