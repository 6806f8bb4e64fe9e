"""If, Loop and Scan, around nodes that onnxruntime cannot run by itself."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from .standard import Values

# Runs a subgraph, on its inputs and on what it reads from outside, and gives its outputs.
Bodies = Mapping[str, Callable[[Values], list[Any]]]


def _if(node: NodeProto, bodies: Bodies, values: Values) -> list[Any]:
    return bodies["then_branch" if values[node.input[0]].item() else "else_branch"](values)


def _loop(node: NodeProto, bodies: Bodies, values: Values) -> list[Any]:
    body: GraphProto = helper.get_node_attr_value(node, "body")
    count, condition, *carried = (values[name] if name else None for name in node.input)
    goes_on = np.array(True) if condition is None else condition
    most = math.inf if count is None else count.item()
    scans: list[list[Any]] = [[] for _ in body.output[1 + len(carried) :]]
    for turn in itertools.count():
        if turn >= most or not goes_on.item():
            break
        given = zip(body.input, (np.array(turn, np.int64), goes_on, *carried), strict=True)
        goes_on, *results = bodies["body"](values | {value.name: x for value, x in given})
        carried = results[: len(carried)]
        for scan, result in zip(scans, results[len(carried) :], strict=True):
            scan.append(np.array(result))
    return [*carried, *map(_stacked, scans, body.output[1 + len(carried) :])]


def _stacked(scan: list[Any], declared: Any) -> np.ndarray:
    if scan:
        return np.stack(scan)
    kind = declared.type.tensor_type
    shape = [0, *(axis.dim_value for axis in kind.shape.dim)]
    element = kind.elem_type or TensorProto.FLOAT  # 0 is a type that the graph does not declare
    return np.empty(shape, helper.tensor_dtype_to_np_dtype(element))


def _scan(node: NodeProto, bodies: Bodies, values: Values) -> list[Any]:
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    states = len(node.input) - given["num_scan_inputs"]

    def layouts(side: str, arrays: Sequence[Any]) -> Iterator[tuple[Any, int, int]]:
        """Each array, its axis, and its step along that."""
        axes = given.get(f"scan_{side}_axes", [0] * len(arrays))
        backwards = given.get(f"scan_{side}_directions", [0] * len(arrays))
        return zip(arrays, axes, (-1 if flag else 1 for flag in backwards), strict=True)

    carried = [values[name] for name in node.input[:states]]
    inputs = layouts("input", [values[name] for name in node.input[states:]])
    scans: list[list[Any]] = [[] for _ in given["body"].output[states:]]
    for rows in zip(*(np.moveaxis(x, axis, 0)[::step] for x, axis, step in inputs), strict=True):
        feeds = zip(given["body"].input, (*carried, *map(np.asarray, rows)), strict=True)
        results = bodies["body"](values | {value.name: x for value, x in feeds})
        carried = results[:states]
        for scan, result in zip(scans, results[states:], strict=True):
            scan.append(np.array(result))
    stacks = layouts("output", list(map(_stacked, scans, given["body"].output[states:])))
    return [*carried, *(np.moveaxis(x[::step], 0, axis) for x, axis, step in stacks)]


CONTROL_FLOW = {"If": _if, "Loop": _loop, "Scan": _scan}
