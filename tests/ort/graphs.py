"""One-node graphs, and the recorded cases."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests.helpers import SHARED

_LOSS, _ADAM = "loss log_prob", "eta step weights gradients moment_1 moment_2"
SIGNATURES = {
    "SoftmaxCrossEntropy": ("logit label", _LOSS),
    "SoftmaxCrossEntropyGrad": ("dY log_prob label", "d_logit"),
    "SparseSoftmaxCrossEntropy": ("logit label weight", _LOSS),
    "SparseSoftmaxCrossEntropyGrad": ("dY log_prob label weight", "d_logit"),
    "AdamOptimizer": (
        f"{_ADAM} mixed_precision_weights loss_scale grad_norm do_update",
        "step_new moment_1_new moment_2_new weights_new gradients_new mixed_precision_weights_new",
    ),
    "SoftmaxCrossEntropyLossInternal": ("scores labels weights ignore_index", _LOSS),
    "SoftmaxCrossEntropyLossInternalGrad": (
        "dY log_prob labels weights ignore_index bias",
        "d_logit",
    ),
}


def model_of(nodes, feeds, outputs, state=None):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_empty_tensor_value_info(name) for name in feeds],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in (state or {}).items()],
    )
    versions = {"": 17, "com.microsoft": 1, "ai.onnx.preview.training": 1}
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid(*v) for v in versions.items()]
    )


def node_of(op, inputs, outputs, domain="com.microsoft", **attributes):
    """Optional inputs and outputs that are not named get empty names."""
    slots = [
        [name if name in given else "" for name in order.split()] if order else list(given)
        for given, order in zip((inputs, outputs), SIGNATURES.get(op, ("", "")), strict=True)
    ]
    return helper.make_node(op, *slots, domain=domain, **attributes)


def decode(tensor):
    if isinstance(tensor, list):
        return [decode(member) for member in tensor]
    values = [float(x) if isinstance(x, str) else x for x in tensor["data"]]
    return np.array(values, dtype=tensor["dtype"]).reshape(tensor["shape"])


def load_cases():
    """Recorded from onnxruntime-training-cpu 1.19.2."""
    return json.loads((Path(__file__).parent / "data" / "recorded_cases.json").read_text())


def load_unit_test_cases():
    """The values in ONNX Runtime's own unit tests."""
    if not (path := SHARED / "onnxruntime_cases.json").exists():
        pytest.skip("ONNX Runtime's unit tests are not distributed with fusestep")
    return [case for case in json.loads(path.read_text()) if case["name"].startswith("unit_")]
