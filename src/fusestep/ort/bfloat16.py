"""onnxruntime has few kernels in bfloat16. So those values are held in float32, and rounded."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_TYPE_ATTRIBUTES = ("to", "dtype", "output_type", "output_dtype")


def widened(value: Any) -> Any:
    return list(map(widened, value)) if isinstance(value, list) else value.astype(np.float32)


def narrowed(value: Any) -> Any:
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
    return list(map(narrowed, value)) if isinstance(value, list) else value.astype(dtype)


def _tensor_type(value: onnx.ValueInfoProto) -> Any:
    is_sequence = value.type.HasField("sequence_type")
    return (value.type.sequence_type.elem_type if is_sequence else value.type).tensor_type


def has_bfloat16(graph: onnx.GraphProto) -> bool:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    types = {a.i if a.name in _TYPE_ATTRIBUTES else a.t.data_type for a in attributes}
    types |= {tensor.data_type for tensor in graph.initializer}
    types |= {_tensor_type(value).elem_type for value in graph.input}
    return TensorProto.BFLOAT16 in types


def in_float32(model: onnx.ModelProto) -> set[str]:
    """Rewrites the model. Gives the names of the values that were bfloat16."""
    graph = model.graph
    if not has_bfloat16(graph):
        return set()
    inferred = onnx.shape_inference.infer_shapes(model).graph
    typed = (*inferred.input, *inferred.value_info, *inferred.output)
    narrow = {v.name: v for v in typed if _tensor_type(v).elem_type == TensorProto.BFLOAT16}
    for value in graph.input:
        if value.name in narrow:
            _tensor_type(value).elem_type = TensorProto.FLOAT
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for attribute in attributes:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i == TensorProto.BFLOAT16:
            attribute.i = TensorProto.FLOAT
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.BFLOAT16:
            wide = widened(numpy_helper.to_array(tensor))
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    # onnxruntime sorts the nodes by itself.
    for node in list(graph.node):
        for place, name in enumerate(node.output):
            if name in narrow and narrow[name].type.HasField("tensor_type"):
                node.output[place] = exact = f"{name}.fusestep.exact"
                rounded = f"{name}.fusestep.rounded"
                graph.node.append(
                    helper.make_node("Cast", [exact], [rounded], to=TensorProto.BFLOAT16)
                )
                graph.node.append(helper.make_node("Cast", [rounded], [name], to=TensorProto.FLOAT))
    return set(narrow)
