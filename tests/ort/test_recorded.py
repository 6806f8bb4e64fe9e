import numpy as np
import pytest
import torch

from fusestep import ort

pytest.importorskip("onnx")
from tests.ort.graphs import decode, load_cases, load_unit_test_cases, model_of, node_of

CASES = load_cases()
FUNCTIONS = {
    "SoftmaxCrossEntropy": ort.softmax_cross_entropy,
    "SoftmaxCrossEntropyGrad": ort.softmax_cross_entropy_grad,
    "SparseSoftmaxCrossEntropy": ort.sparse_softmax_cross_entropy,
    "SparseSoftmaxCrossEntropyGrad": ort.sparse_softmax_cross_entropy_grad,
    "AdamOptimizer": ort.adam_optimizer,
}
OVERWRITING = ("AdamWOptimizer", "InPlaceAccumulatorV2")


def arrays(tensors):
    return {name: decode(tensor) for name, tensor in tensors.items()}


def assert_reproduces(case, found):
    expected = arrays(case["outputs"])
    if case["name"] == "edge_dense_masked_class":  # ONNX Runtime takes 0 * -inf for NaN
        label = decode(case["inputs"]["label"])
        assert np.isnan(expected["loss"])
        total = -(label[label > 0] * expected["log_prob"][label > 0]).sum()
        expected["loss"] = total / np.float32(len(label))
    for name, want in expected.items():
        got = found[name]
        for a, b in zip(*((got, want) if isinstance(want, list) else ([got], [want])), strict=True):
            rtol, atol = (1e-3, 1e-4) if case["name"].startswith("unit_") else (1e-5, 1e-6)
            assert (a.shape, a.dtype) == (b.shape, b.dtype), name
            np.testing.assert_allclose(
                a, b, 1e-3 if b.dtype == np.float16 else rtol, atol, err_msg=name
            )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_through_a_session(case):
    feeds, outputs = arrays(case["inputs"]), case["outputs"]
    node = node_of(case["op"], feeds, outputs, case["domain"], **case["attributes"])
    session = ort.Session(model_of([node], feeds, outputs))
    if case["name"] == "edge_sparse_label_out_of_range_grad":
        with pytest.raises(IndexError, match="out of bounds"):
            session.run(None, feeds)
        return
    assert_reproduces(case, dict(zip(outputs, session.run(None, feeds), strict=True)))
    if case["op"] not in OVERWRITING:
        np.testing.assert_equal(feeds, arrays(case["inputs"]))


def test_the_values_of_onnx_runtimes_unit_tests(backend):
    for case in load_unit_test_cases():
        if backend == "cpu":
            test_through_a_session(case)
        if case["op"] in FUNCTIONS:
            test_through_the_functions(backend, case)


@pytest.mark.parametrize(
    "case",
    [c for c in CASES if c["op"] in FUNCTIONS and "out_of_range" not in c["name"]],
    ids=lambda case: case["name"],
)
@pytest.mark.sweep
def test_through_the_functions(backend, case):
    inputs = {
        name: torch.tensor(array, device="cpu" if name in ("step", "do_update") else None)
        for name, array in arrays(case["inputs"]).items()
    }
    options = {name.replace("lambda", "lambda_"): v for name, v in case["attributes"].items()}
    if case["op"] == "AdamOptimizer":
        options["write_weights"] = "weights_new" in case["outputs"]
        options["write_delta"] = "gradients_new" in case["outputs"]
    result = FUNCTIONS[case["op"]](**inputs, **options)
    result = result if isinstance(result, tuple) else (result,)
    names = getattr(result, "_fields", case["outputs"])
    found = {n: t.cpu().numpy() for n, t in zip(names, result, strict=True) if t is not None}
    assert_reproduces(case, found)
