"""Values of under 32 bits, which a stage holds or exchanges as float32.

onnxruntime has few kernels in bfloat16, and runs float16 without rounding between the nodes. NumPy
arrays of 8-bit floats and 4-bit integers cannot be passed to it.
"""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .order import subgraphs

HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
WIDE = ".fusestep.wide"  # ends the name of a value's float32 form
_TYPE_ATTRIBUTES = ("to", "dtype", "output_type", "output_dtype")


def is_smaller(kind: int) -> bool:
    """Than 16 bits. ONNX numbers all such types after bfloat16."""
    return kind > TensorProto.BFLOAT16


def is_narrow(kind: int) -> bool:
    return kind in HALVES or is_smaller(kind)


def converted(value: Any, dtype: Any) -> Any:
    return [converted(x, dtype) for x in value] if isinstance(value, list) else value.astype(dtype)


def _tensor_type(value: onnx.ValueInfoProto) -> Any:
    is_sequence = value.type.HasField("sequence_type")
    return (value.type.sequence_type.elem_type if is_sequence else value.type).tensor_type


def stated_types(graph: onnx.GraphProto) -> set[int]:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    types = {a.i if a.name in _TYPE_ATTRIBUTES else a.t.data_type for a in attributes}
    types |= {tensor.data_type for tensor in graph.initializer}
    types |= {_tensor_type(value).elem_type for value in graph.input}
    return types.union(*(stated_types(inner) for node in graph.node for inner in subgraphs(node)))


def inferred_types(model: onnx.ModelProto) -> dict[str, int]:
    """Of the elements of each value for which onnx can tell."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: _tensor_type(value).elem_type for value in values}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return {name: kind for name, kind in types.items() if kind}


def _add_cast(graph: onnx.GraphProto, source: str, result: str, kind: int) -> None:
    """onnxruntime sorts the nodes by itself."""
    graph.node.append(helper.make_node("Cast", [source], [result], to=kind))


def hold_halves_in_float32(graph: onnx.GraphProto, types: dict[str, int]) -> None:
    """Each node's 16-bit results are then rounded by a pair of casts."""
    for value in graph.input:
        if types[value.name] in HALVES:
            _tensor_type(value).elem_type = TensorProto.FLOAT
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for attribute in attributes:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in HALVES:
            attribute.i = TensorProto.FLOAT
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type in HALVES:
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for node in list(graph.node):
        for place, name in enumerate(node.output):
            if types.get(name) in HALVES and not node.op_type.endswith(("ToSequence", "Empty")):
                node.output[place] = name + WIDE
                _add_cast(graph, name + WIDE, f"{name}.fusestep.rounded", types[name])
                _add_cast(graph, f"{name}.fusestep.rounded", name, TensorProto.FLOAT)


def exchange_smaller_as_float32(graph: onnx.GraphProto, types: dict[str, int]) -> None:
    """Such inputs and outputs are renamed."""
    for value in graph.input:
        if is_smaller(types[value.name]):
            _add_cast(graph, value.name + WIDE, value.name, types[value.name])
            value.CopyFrom(
                helper.make_tensor_value_info(value.name + WIDE, TensorProto.FLOAT, None)
            )
    for value in graph.output:
        if is_smaller(types.get(value.name, 0)):
            _add_cast(graph, value.name, value.name + WIDE, TensorProto.FLOAT)
            value.name += WIDE
