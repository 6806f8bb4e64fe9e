"""What runs the standard operators in other dtypes, against onnxruntime in float32."""

import re

import numpy as np
import pytest
from packaging.version import Version

from fusestep import ort
from fusestep.ort.operators import CHECKED_IN_ONNX, STAND_INS
from tests.ort.random_nodes import MAKERS, Draw

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
from tests.ort.test_layers import model  # noqa: E402

DRAWS = 40
WIDE_RESULTS = ("ConstantOfShape", "EyeLike", "LayerNormalization")
FLOATING_INPUTS = {"Resize": 1}  # Its scales are always float32.


def random_model(name, seed, dtype=np.float32):
    draw = Draw(seed)
    inputs, attributes, *count = MAKERS[name](draw)
    while inputs[-1] is None:
        inputs.pop()
    feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    for key in list(feeds)[: FLOATING_INPUTS.get(name)]:
        feeds[key] = feeds[key].astype(dtype) if feeds[key].dtype == np.float32 else feeds[key]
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


def compared(name, dtype, seeds):
    """Our results in this dtype, and onnxruntime's on the same values in float32."""
    for seed in seeds:
        built, feeds = random_model(name, seed, dtype)
        single = {key: x.astype("f") if x.dtype == dtype else x for key, x in feeds.items()}
        if (expected := onnxruntimes_results(random_model(name, seed)[0], single)) is None:
            continue
        node = onnx.helper.printable_node(built.graph.node[0])
        case = f"seed {seed}, opset {built.opset_import[0].version}: {node}"
        try:
            found = ort.Session(built).run(None, feeds)
        except ValueError as error:
            assert re.search("INVALID_GRAPH|Type Error|fusestep has no gradient", str(error)), case
            continue
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.shape == theirs.shape, case
            yield ours, theirs, single["x0"], case


@pytest.mark.parametrize("name", sorted({*STAND_INS, *CHECKED_IN_ONNX}))
def test_float64(name):
    results = list(compared(name, np.float64, range(DRAWS)))
    for ours, theirs, x, case in results:
        assert ours.dtype == (np.float64 if theirs.dtype == np.float32 else theirs.dtype), case
        # A sum may be much smaller than its terms.
        scale = max(abs(each[np.isfinite(each)] * 1.0).max(initial=1) for each in (theirs, x))
        np.testing.assert_allclose(ours, theirs, 2e-5, 2e-6 * scale, err_msg=case)
    assert len(results) >= 3


@pytest.mark.skipif(Version(onnx.__version__) < Version("1.19"), reason="it has no bfloat16")
@pytest.mark.parametrize(
    "name", ["Add", "Less", "Gemm", "ReduceMean", "Softmax", "Concat", "Where"]
)
def test_bfloat16_is_float32_rounded_once(name):
    bfloat16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    results = list(compared(name, bfloat16, range(12)))
    for ours, theirs, _, case in results:
        expected = theirs.astype(bfloat16) if theirs.dtype == np.float32 else theirs
        assert (ours.dtype, ours.tobytes()) == (expected.dtype, expected.tobytes()), case
    assert len(results) >= 3


def test_float16_is_float32_rounded_once():
    count = 0
    for name in MAKERS.keys() - {"Cast", "CastLike"}:  # Their float32 results stay so.
        for ours, theirs, _, case in compared(name, np.float16, range(3)):
            with np.errstate(over="ignore"):
                np.testing.assert_array_equal(ours, theirs.astype(ours.dtype), err_msg=case)
            assert ours.dtype != np.float32 or name in WIDE_RESULTS, case
            count += 1
    assert count > 200
