"""Mends a graph's nodes as it loads. Mostly, a gradient must know more of its forward node."""

import itertools
from collections.abc import MutableSequence, Sequence
from typing import Any

_INPUTS_OF_POOLING_GRADIENTS = {"MaxPoolGrad": 2, "AveragePoolGrad": 1}


def link_gradients(nodes: MutableSequence[Any], opset: int) -> None:
    drop_idle_statistics(nodes, opset)
    _copy_running_statistics(nodes)
    _give_pools_their_inputs(nodes)
    _mend_scatters(nodes)
    _mend_wheres(nodes)


def drop_idle_statistics(nodes: Sequence[Any], opset: int) -> None:
    """1.19.2 leaves them among a batch norm's outputs in evaluation, which no runtime takes."""
    for node in nodes:
        is_training = any(a.name == "training_mode" and a.i for a in node.attribute)
        if node.op_type == "BatchNormalization" and opset >= 14 and not is_training:
            del node.output[1:]


def _copy_running_statistics(nodes: MutableSequence[Any]) -> None:
    """In training, onnxruntime's batch norm writes its new ones over those that it is given."""
    for node in [node for node in nodes if node.op_type == "BatchNormalization"]:
        for place in (3, 4) if len(node.output) > 1 else ():
            copy = f"{node.output[0]}_fusestep_{place}"
            copying = type(node)(op_type="Sum", input=[node.input[place]], output=[copy])
            nodes.insert(list(nodes).index(node), copying)
            node.input[place] = copy


def _mend_scatters(nodes: Sequence[Any]) -> None:
    """1.19.2 differentiates a scatter as if it overwrote: it scatters zeros over the gradient.

    If the scatter adds, then adding those zeros leaves the gradient whole, as it should be.
    """
    scatters = [node for node in nodes if node.op_type in ("ScatterElements", "ScatterND")]
    read = {name for node in nodes for name in node.input}
    for forward in scatters:
        upstream = f"{forward.output[0]}_grad"
        reduction = next((a for a in forward.attribute if a.name == "reduction"), None)
        if reduction is None or reduction.s == b"none" or upstream not in read:
            continue
        if reduction.s != b"add":
            raise ValueError(
                f"{forward.op_type} node {forward.name!r} has the reduction "
                f"{reduction.s.decode()!r}, for which ONNX Runtime builds a wrong gradient"
            )
        for node in scatters:
            if node.input[:2] == [upstream, forward.input[1]]:
                others = [a for a in node.attribute if a.name != "reduction"]
                del node.attribute[:]
                node.attribute.extend([*others, reduction])


def _mend_wheres(nodes: MutableSequence[Any]) -> None:
    """1.19.2's gradient of a Where leaves out the sum over the axes that it broadcast.

    For each operand it is another Where, which has the upstream gradient in that operand's place.
    """
    wheres = [node for node in nodes if node.op_type == "Where"]
    forwards = {(node.input[0], f"{node.output[0]}_grad"): node for node in wheres}
    for node, place in itertools.product(wheres, (1, 2)):
        forward = forwards.get((node.input[0], node.input[place]))
        if forward and node.input[3 - place].startswith("ZeroConstant"):
            # The shape is taken beside the forward node, so that the operand can be freed.
            shape = f"{node.output[0]}_fusestep_shape"
            measure = type(node)(op_type="Shape", input=[forward.input[place]], output=[shape])
            nodes.insert(list(nodes).index(forward), measure)
            node.op_type = "SummedWhere"
            node.input.append(shape)


def _give_pools_their_inputs(nodes: Sequence[Any]) -> None:
    """A pooling gradient's own inputs do not tell its shape. The last tells its forward node."""
    pooled = {}
    for node in nodes:
        if node.op_type == "MaxPool" and len(node.output) > 1:
            indices = node.output[1]
            pooled["MaxPoolGrad", indices] = node.input[0]
        elif node.op_type == "AveragePool":
            upstream = f"{node.output[0]}_grad"
            pooled["AveragePoolGrad", upstream] = node.input[0]
    for node in nodes:
        if len(node.input) == _INPUTS_OF_POOLING_GRADIENTS.get(node.op_type):
            key = node.op_type, node.input[-1]
            if key not in pooled:
                raise ValueError(f"{node.op_type} node {node.name!r} needs its forward node")
            node.input.append(pooled[key])
