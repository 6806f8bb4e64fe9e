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

from .bfloat16 import in_float32, narrowed, widened
from .files import ArtifactError
from .order import names_read, subgraphs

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
_IR_VERSION = 10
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


def _dtype(value: Any) -> Any:
    """For a sequence, a tuple of its members' one."""
    if isinstance(value, list):
        return (value[0].dtype if value else getattr(value, "dtype", np.dtype("f")),)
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
        small = {name for name in self.reads if name in constants}
        self.embedded = {name for name in small if constants[name].nbytes <= _MOST_EMBEDDED_BYTES}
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
        imports = [helper.make_opsetid(*opset) for opset in self.opsets.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)
        try:
            if np.float64 in dtypes and any(
                node.op_type in _ONLY_CLAIM_FLOAT64 for node in self.nodes
            ):
                raise bindings.NotImplemented("it has no kernel in float64")
            bfloat16 = in_float32(model)
            return functools.partial(self._on_onnxruntime, _session(model, threads), bfloat16)
        except _ERRORS as error:
            if len(self.nodes) > 1:
                return self._in_halves()
            (node,) = self.nodes
            lacks_a_kernel = isinstance(error, bindings.NotImplemented)
            if (lacks_a_kernel or subgraphs(node)) and (runner := self.stand_in(node)):
                return runner
            kind = NotImplementedError if lacks_a_kernel else ArtifactError
            raise kind(
                f"{node.op_type} node {node.name or node.output[0]!r} cannot run on "
                f"{dict(zip(self.fed, map(str, dtypes), strict=True))}: {error}"
            ) from None

    def _on_onnxruntime(
        self, session: Any, bfloat16: set[str], values: Values, wanted: Sequence[str]
    ) -> Values:
        feeds = {name: values[name] for name in self.fed}
        feeds |= {name: widened(feeds[name]) for name in bfloat16.intersection(feeds)}
        try:
            results = dict(zip(wanted, session.run(wanted, feeds), strict=True))
        except _ERRORS as error:
            raise ArtifactError(error) from None
        return results | {name: narrowed(results[name]) for name in bfloat16.intersection(wanted)}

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
