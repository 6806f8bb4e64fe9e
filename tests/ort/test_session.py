import numpy as np
import pytest
import torch
from packaging.version import Version

from fusestep import ort

onnx = pytest.importorskip("onnx")
from onnx.helper import make_node  # noqa: E402
from onnx.reference import ReferenceEvaluator  # noqa: E402

from tests.ort.graphs import decode, load_cases, model_of, node_of  # noqa: E402

STATE = ("step", "weights", "moment_1", "moment_2")
NEW = [f"{name}_new" for name in STATE]


def run(op, inputs, outputs=("out",), **attributes):
    feeds = {f"x{index}": value for index, value in enumerate(inputs)}
    model = model_of([node_of(op, feeds, outputs, **attributes)], feeds, outputs)
    return ort.Session(model).run(None, feeds)


def test_state_carries_over_and_survives_saving(tmp_path):
    chain = [case for case in load_cases() if case["name"].startswith("adam_chain_mode1")]
    first = chain[0]
    state = {name: decode(first["inputs"][name]) for name in STATE}
    node = node_of("AdamOptimizer", first["inputs"], NEW, **first["attributes"])
    model = model_of([node], ["eta", "gradients"], ["weights_new"], state)
    untouched, session, returned = model.SerializeToString(), ort.Session(model), []
    for case in chain:
        returned += session.run(None, {n: decode(case["inputs"][n]) for n in ("eta", "gradients")})
        for name in STATE:
            expected = decode(case["outputs"][f"{name}_new"])
            np.testing.assert_allclose(session.state[name], expected, 1e-5, 1e-6)
        if case is chain[1]:
            session.save(tmp_path / "trained.onnx")
            session = ort.Session(tmp_path / "trained.onnx")
    assert len({weights.tobytes() for weights in returned}) == 4
    assert model.SerializeToString() == untouched


def test_a_failed_run_leaves_state_and_feeds_as_they_were():
    nodes = [
        node_of("InPlaceAccumulator", ["sum", "x"], ["new_sum"]),
        node_of("InPlaceAccumulatorV2", ["buffer", "x"], ["flag"]),
        node_of("SparseSoftmaxCrossEntropy", ["logit", "label"], ["loss"], ""),
    ]
    feeds = {"x": np.ones(2, "f"), "buffer": np.zeros(2, "f"), "logit": np.zeros(2, "f")}
    session = ort.Session(model_of(nodes, [*feeds, "label"], ["loss"], {"sum": np.zeros(2, "f")}))
    session.run(None, feeds | {"label": np.array(1)})
    with pytest.raises(IndexError, match="label 2"):
        session.run(None, feeds | {"label": np.array(2)})
    assert session.state["sum"].tolist() == feeds["buffer"].tolist() == [1, 1]


def test_accumulating_then_zeroing_reaches_the_initializer():
    nodes = [
        node_of("InPlaceAccumulator", ["sum", "x"], ["new_sum"]),
        node_of("ReduceAllL2", ["new_sum"], ["norm"]),
        node_of("ZeroGradient", ["new_sum", "norm"], ["zeroed"]),
    ]
    session = ort.Session(model_of(nodes, ["x"], ["norm"], {"sum": np.ones(2, "f")}))
    assert session.run(None, {"x": np.array([2, 3], "e")}) == [5]
    assert not session.state["sum"].any()


def test_a_skipped_output_does_not_become_a_later_absent_input():
    nodes = [
        make_node("SparseSoftmaxCrossEntropy", ["x", "y", ""], ["loss", ""]),
        make_node("Clip", ["loss", "", "top"], ["out"]),
    ]
    feeds = {"x": np.zeros(2, "f"), "y": np.array(0), "top": np.float32(0.5)}
    assert ort.Session(model_of(nodes, feeds, ["out"])).run(["out"], feeds) == [0.5]


def test_adamw_overwrites_its_feeds_and_refuses_step_0():
    lists = [[np.ones(3, "f")] for _ in range(4)]
    with pytest.raises(ValueError, match="step is 0"):
        run("AdamWOptimizer", [np.float32(0.1), np.array(0), *lists])
    assert run("AdamWOptimizer", [np.float32(0.1), np.array(1), *lists]) == [True]
    assert (lists[0][0] < 1).all()


@pytest.mark.parametrize("step", [0, 3])
def test_preview_adam_matches_onnxs_own(step):
    random = np.random.default_rng(0)
    feeds = {"R": np.array(0.1, "f"), "T": np.array(step)}
    feeds |= {f"{kind}{i}": random.random(i + 2, "f") for kind in "XGVH" for i in range(2)}
    outputs = [f"{kind}{i}_new" for kind in "XVH" for i in range(2)]
    attributes = {"norm_coefficient": 0.1, "norm_coefficient_post": 0.2, "epsilon": 0.01}
    node = node_of("Adam", feeds, outputs, "ai.onnx.preview.training", **attributes)
    model = model_of([node], feeds, outputs)
    found = ort.Session(model).run(None, feeds)
    for a, b in zip(found, ReferenceEvaluator(model).run(None, feeds), strict=True):
        np.testing.assert_allclose(a, b, 2e-5)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(1, [True] * 3), (np.inf, [False, False, True]), (np.nan, [False, True, False])],
)
def test_is_all_finite(value, expected):
    inputs = [np.ones(3, "f"), np.array([0, value], "e")]
    modes = [{}, {"isinf_only": 1}, {"isnan_only": 1}]
    assert [run("IsAllFinite", inputs, **mode)[0] for mode in modes] == expected


def test_mixed_precision_scale():
    inputs = [np.float32(2**-10), np.array([[2**20]], "f"), np.array([2048, 1024], "e")]
    a, b = run("MixedPrecisionScale", inputs, ["a", "b"], to=onnx.TensorProto.FLOAT16)
    assert (a.dtype, a.tolist(), b.tolist()) == (np.float16, [[1024]], [2, 1])
    options = {"to": onnx.TensorProto.BFLOAT16, "fuse_outputs": 1}
    if Version(onnx.__version__) < Version("1.19"):
        with pytest.raises(NotImplementedError, match=r"bfloat16, which needs onnx 1\.19"):
            run("MixedPrecisionScale", inputs, **options)
        return
    (fused,) = run("MixedPrecisionScale", inputs, **options)
    assert (fused.dtype.name, fused.astype("f").tolist()) == ("bfloat16", [1024, 2, 1])


@pytest.mark.parametrize(
    ("node", "error", "message"),
    [
        (node_of("LambOptimizer", ["x"], ["y"]), NotImplementedError, "LambOptimizer"),
        (node_of("Nonsense", ["x"], ["y"], ""), NotImplementedError, "Nonsense"),
        (node_of("ReduceAllL2", ["x"], ["y"], axis=1), ValueError, "ReduceAllL2 .* 'axis'"),
        (node_of("ZeroGradient", ["x"], ["y"]), ValueError, "missing .* 'reset_signal'"),
        (
            node_of("SoftmaxCrossEntropy", ["logit", "label"], ["loss"], reduction="none"),
            ValueError,
            "'none'",
        ),
    ],
)
def test_what_cannot_run_is_named_at_load(node, error, message):
    with pytest.raises(error, match=message):
        ort.Session(model_of([node], ["x"], ["y"]))


def test_bad_files_and_feeds(tmp_path):
    for contents, message in [(b"\xff not a model", "not an ONNX file"), (b"", "no graph")]:
        (tmp_path / "bad.onnx").write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            ort.Session(tmp_path / "bad.onnx")
    session = ort.Session(model_of([node_of("ReduceAllL2", ["x"], ["y"])], ["x"], ["y"]))
    x = np.ones(1, "f")
    for outputs, feeds, message in [
        (None, {}, r"lack \['x'\]"),
        (None, {"x": x, "z": x}, r"no input \['z'\]"),
        (["z"], {"x": x}, r"no value \['z'\]"),
        (None, {"x": np.ones(1, int)}, "x0 has dtype torch.int64"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            session.run(outputs, feeds)


def test_the_digits_example_learns():
    pytest.importorskip("sklearn")
    from examples.digits_onnx import train

    result = train(epochs=6)
    state = result.session.state
    assert result.accuracy > 0.92
    assert 0 < result.skipped < result.steps / 4
    assert state["w1_step"] == 1 + result.steps - result.skipped
    np.testing.assert_array_equal(state["w1_half"], state["w1"].astype(np.float16))


@pytest.mark.parametrize(
    ("op", "others", "expected"),
    [
        ("Transpose", [], np.transpose),
        ("Flatten", [], np.copy),
        ("Unsqueeze", ["zero"], lambda w: w[None]),
        ("Slice", ["zero", "one"], lambda w: w[:1]),
        ("Dropout", [], np.copy),
        ("Sum", [], np.copy),
    ],
)
def test_a_value_taken_from_a_weight_does_not_follow_its_update(op, others, expected):
    weights = np.arange(6, dtype="f").reshape(2, 3)
    state = {"step": np.array(1), "weights": weights, "zero": np.array([0]), "one": np.array([1])}
    state |= {name: np.zeros_like(weights) for name in ("moment_1", "moment_2")}
    feeds = {"eta": np.array(0.5, "f"), "gradients": np.ones_like(weights)}
    nodes = [
        make_node(op, ["weights", *others], ["taken"]),
        node_of("AdamOptimizer", [*feeds, *STATE], NEW),
        make_node("Neg", ["taken"], ["out"]),
    ]
    session = ort.Session(model_of(nodes, feeds, ["out"], state))
    np.testing.assert_array_equal(session.run(None, feeds)[0], -expected(weights))
    np.testing.assert_allclose(session.state["weights"], weights - 0.5, atol=1e-5)


@pytest.mark.parametrize("shapes", [[(4,), (3, 1)], [(), (2, 3, 4)], [(3, 4), (1, 1, 4)]], ids=str)
def test_the_gradient_of_a_where_is_summed_over_what_it_broadcast(shapes):
    """The nodes are those that 1.19.2 builds."""
    a, b = (torch.randn(shape, requires_grad=True) for shape in shapes)
    picks = torch.rand(2, 3, 4) < 0.5
    upstream = torch.randn(picks.shape)
    torch.where(picks, a, b).backward(upstream)
    nodes = [
        make_node("Where", ["picks", "a", "b"], ["y"]),
        make_node("Where", ["picks", "y_grad", "ZeroConstant_Type1"], ["a_grad"]),
        make_node("Where", ["picks", "ZeroConstant_Type1", "y_grad"], ["b_grad"]),
    ]
    feeds = {"picks": picks, "a": a, "b": b, "y_grad": upstream}
    feeds = {name: tensor.detach().numpy() for name, tensor in feeds.items()}
    model = model_of(nodes, feeds, ["a_grad", "b_grad"], {"ZeroConstant_Type1": np.zeros(1, "f")})
    for found, leaf in zip(ort.Session(model).run(None, feeds), (a, b), strict=True):
        torch.testing.assert_close(torch.from_numpy(found), leaf.grad)
