"""The standard operators, whether ours or onnx's, against today's onnxruntime."""

import numpy as np
import pytest

from fusestep import ort
from tests.ort.random_nodes import MAKERS, Draw

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
from tests.ort.test_layers import model  # noqa: E402

DRAWS = 60


def random_model(name, seed):
    draw = Draw(seed)
    inputs, attributes, *count = MAKERS[name](draw)
    while inputs[-1] is None:
        inputs.pop()
    feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    outputs = [f"y{i}" for i in range(*count or [1])]
    attributes = {
        key: onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for key, value in attributes.items()
    }
    names = [f"x{i}" * (x is not None) for i, x in enumerate(inputs)]
    node = onnx.helper.make_node(name, names, outputs, **attributes)
    return model([node], feeds, outputs, draw.opset), feeds


def onnxruntimes_results(built, feeds):
    """None if it refuses them."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        return onnxruntime.InferenceSession(built.SerializeToString(), options).run(None, feeds)
    except Exception:
        return None


@pytest.mark.parametrize("name", MAKERS)
def test_random_nodes(name):
    compared = 0
    for seed in range(DRAWS):
        built, feeds = random_model(name, seed)
        if (expected := onnxruntimes_results(built, feeds)) is None:
            continue
        node = onnx.helper.printable_node(built.graph.node[0])
        inputs = {key: x.tolist() if x.size < 9 else x.shape for key, x in feeds.items()}
        case = f"seed {seed}, opset {built.opset_import[0].version}: {node} on {inputs}"
        for found, wanted in zip(ort.Session(built).run(None, feeds), expected, strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), case
            # A sum may be much smaller than its terms.
            scale = max(abs(x[np.isfinite(x)] * 1.0).max(initial=1) for x in (wanted, feeds["x0"]))
            np.testing.assert_allclose(found, wanted, 2e-5, 2e-6 * scale, err_msg=case)
        compared += 1
    assert compared >= 3
