"""What the recorded models leave out: values against onnxruntime, gradients against differences."""

import itertools

import numpy as np
import pytest

from fusestep import ort

pytest.importorskip("onnx")
import onnx

from tests.ort.graphs import model_of

MS, RANDOM = "com.microsoft", np.random.default_rng(0)


def node(op, inputs, outputs, domain="", **attributes):
    return onnx.helper.make_node(op, inputs.split(), outputs.split(), domain=domain, **attributes)


def model(nodes, feeds, outputs, opset):
    built = model_of(nodes, feeds, outputs)
    built.opset_import[0].version, built.ir_version = opset, 9
    for value in built.graph.input:
        value.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(
            feeds[value.name].dtype
        )
    return built


def check(forward, backward, opset=19, constants=None, **shapes):
    """`forward` makes y. `backward` makes the gradient d{name} of each input from y_grad."""
    onnxruntime = pytest.importorskip("onnxruntime")

    def run(nodes, outputs, feeds, dtype=np.float64, session=ort.Session):
        feeds = {name: x.astype(dtype) for name, x in feeds.items()} | (constants or {})
        return session(model(nodes, feeds, outputs, opset).SerializeToString()).run(None, feeds)

    feeds = {name: RANDOM.normal(size=shape) for name, shape in shapes.items()}
    (y,), (expected,) = (
        run([forward], ["y"], feeds, np.float32, session)
        for session in (ort.Session, onnxruntime.InferenceSession)
    )
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(y, expected, 1e-5, 1e-5)
    dy = RANDOM.normal(size=y.shape)
    for name in (output[1:] for output in backward.output):
        (grad,) = run([forward, backward], [f"d{name}"], feeds | {"y_grad": dy})
        move = 1e-7 * RANDOM.normal(size=shapes[name])
        up, down = (run([forward], ["y"], feeds | {name: feeds[name] + m}) for m in (move, -move))
        assert grad.shape == move.shape
        assert (grad * move).sum() == pytest.approx((dy * (up[0] - down[0])).sum() / 2, 1e-5, 0)


PADDINGS = [{}, {"pads": [1, 1, 1, 1]}, {"pads": [0, 1, 2, 0]}]
PADDINGS += [{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"auto_pad": "VALID"}]


@pytest.mark.parametrize("padding", PADDINGS, ids=str)
def test_windows(padding):
    window = {"kernel_shape": [3, 2], "strides": [2, 1], **padding}
    forward = node("Conv", "x w b", "y", group=2, **window)
    backward = node("ConvGrad", "y_grad x w", "dx dw db", MS, group=2, **window)
    check(forward, backward, x=(2, 4, 8, 7), w=(6, 2, 3, 2), b=(6,))
    for ceil_mode, counts in itertools.product((0, 1)[: 2 - ("auto_pad" in padding)], (0, 1)):
        pool = {"ceil_mode": ceil_mode, **window}
        forward = node("MaxPool", "x", "y at", **pool)
        check(forward, node("MaxPoolGrad", "y_grad at", "dx", **pool), x=(2, 3, 8, 7))
        pool["count_include_pad"] = counts
        backward = node("AveragePoolGrad", "y_grad", "dx", **pool)
        check(node("AveragePool", "x", "y", **pool), backward, x=(2, 3, 8, 7))


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        (("BiasGelu", "x b"), ("BiasGeluGrad_dX", "y_grad x b")),
        (("FastGelu", "x b"), ("BiasFastGeluGrad_dX", "y_grad x b")),
        (("FastGelu", "x"), ("FastGeluGrad", "y_grad x")),
    ],
    ids=str,
)
def test_gelus(forward, backward):
    check(node(*forward, "y", MS), node(*backward, "dx", MS), x=(3, 7), b=(7,))


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize(("opset", "suffix"), [(12, ""), (13, "_13")])
def test_softmaxes_cover_the_axes_of_their_opset(op, opset, suffix):
    backward = node(f"{op}Grad{suffix}", "y_grad y", "dx", MS, axis=1)
    check(node(op, "x", "y", axis=1), backward, opset, x=(2, 3, 5))


def test_a_quotient_that_broadcasts():
    check(
        node("Div", "a b", "y"), node("DivGrad", "y_grad a b", "da db", MS), a=(3, 1, 5), b=(2, 1)
    )


def test_a_backward_slice_and_repeated_negative_indices():
    bounds = {"shape": [4, 7], "starts": [-2], "ends": [-99], "axes": [-1], "steps": [-2]}
    constants = {name: np.array(v) for name, v in (bounds | {"at": [[1, -6], [3, 0]]}).items()}
    backward = node("SliceGrad", "y_grad shape starts ends axes steps", "dx", MS)
    check(node("Slice", "x starts ends axes steps", "y"), backward, 19, constants, x=(4, 7))
    backward = node("GatherGrad", "shape at y_grad", "dx", MS, axis=-1)
    check(node("Gather", "x at", "y", axis=-1), backward, 19, constants, x=(4, 7))


def test_the_axes_of_a_broadcast():
    feeds = {"a": np.array([2, 1, 4, 1]), "b": np.array([3, 1, 1])}
    nodes = [node("BroadcastGradientArgs", "a b", "of_a of_b", MS)]
    found = ort.Session(model(nodes, feeds, ["of_a", "of_b"], 17)).run(None, feeds)
    assert [axes.tolist() for axes in found] == [[1], [2, 0]]


def test_dropout_draws_a_new_mask_for_each_run_and_its_gradient_uses_that():
    feeds = {
        "x": np.ones(10_000, np.float32),
        "p": np.array(0.25, np.float32),
        "on": np.array(True),
    }
    nodes = [
        node("Dropout", "x p on", "y mask", seed=1),
        node("DropoutGrad", "x mask p on", "dx", MS),
    ]
    session = ort.Session(model(nodes, feeds, ["y", "dx"], 17))
    (y, dx), (later, _) = session.run(None, feeds), session.run(None, feeds)
    assert np.unique(y) == pytest.approx([0, 4 / 3])
    assert y.mean() == pytest.approx(1, abs=0.03)
    assert (y == dx).all() and (y != later).any()
    assert (np.array(session.run(None, feeds | {"on": np.array(False)})) == 1).all()


def test_every_missing_operator_is_named_at_once():
    nodes = [node("LambOptimizer", "x", "a", MS), node("Relu", "a", "b"), node("Unheard", "b", "y")]
    with pytest.raises(NotImplementedError, match=r"LambOptimizer \(com.microsoft\), Unheard$"):
        ort.Session(model_of(nodes, ["x"], ["y"]))


def test_a_transposed_convolution_gives_each_group_its_bias():
    feeds = {"x": np.ones((1, 2, 1, 1)), "w": np.ones((2, 1, 1, 1)), "b": np.array([1.0, 2.0])}
    built = model([node("ConvTranspose", "x w b", "y", group=2)], feeds, ["y"], 17)
    assert ort.Session(built).run(None, feeds)[0].ravel().tolist() == [2, 3]


def test_the_older_trainers_sgd_group_and_pass_through():
    nodes = [
        node("PassThrough", "eta g", "rate grad", MS),
        node("SGDOptimizer", "rate w grad", "new change", MS),
        node("Group", "new change", "done", MS),
    ]
    feeds = {"eta": np.array(0.5), "g": np.array([2.0, -4.0])}
    session = ort.Session(model_of(nodes, feeds, ["change", "done"], {"w": np.ones(2)}))
    for _ in range(2):
        assert [x.tolist() for x in session.run(None, feeds)] == [[-1, 2], [True]]
    assert (session.state["w"].tolist(), feeds["g"].tolist()) == ([-1, 5], [2, -4])


def test_a_scatter_whose_gradient_onnx_runtime_gets_wrong_is_refused():
    nodes = [
        node("ScatterElements", "x at u", "y", reduction="mul"),
        node("ScatterElements", "y_grad at zeros", "dx"),
    ]
    with pytest.raises(ValueError, match=r"'mul'.*wrong gradient"):
        ort.Session(model_of(nodes, ["x", "at", "u", "y_grad", "zeros"], ["dx"]))
