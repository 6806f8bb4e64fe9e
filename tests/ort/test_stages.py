"""Whole graphs, in which onnxruntime's stages take turns with our operators."""

from unittest import mock

import numpy as np
import pytest
import torch
from packaging.version import Version

from fusestep import ort

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
parser = pytest.importorskip("onnx.parser")

NEEDS_NARROW_TYPES = pytest.mark.skipif(
    Version(onnx.__version__) < Version("1.19"), reason="it holds them as integers"
)
ONE = np.ones(2, "f")


def session(text, opset=17):
    header = f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1]>'
    return ort.Session(parser.parse_model(f"{header} graph {text}"))


def test_standard_nodes_share_as_few_runs_as_their_order_allows(monkeypatch):
    built = mock.Mock(wraps=onnxruntime.InferenceSession)
    monkeypatch.setattr(onnxruntime, "InferenceSession", built)
    graph = session("""(float[2] x) => (float[2] y) {
        a = Neg(x)  b = com.microsoft.TanhGrad(a, x)
        c = Exp(x)  d = com.microsoft.SigmoidGrad(c, x)
        e = Neg(b)  y = Add(e, d)
    }""")
    for _ in range(2):
        (y,) = graph.run(None, {"x": ONE / 2})
    assert y == pytest.approx([0.375 + np.exp(0.5) / 4] * 2)
    assert built.call_count == 2
    options = built.call_args.args[1]
    assert options.intra_op_num_threads == torch.get_num_threads()
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"


def test_reads_keep_their_side_of_an_update():
    graph = session("""(float[2] x) => (float[2] old, float[2] new) <float[2] total = {1, 1}> {
        late = com.microsoft.TanhGrad(x, x)
        old = Add(total, late)
        sum = com.microsoft.InPlaceAccumulator(total, x)
        new = Neg(total)
    }""")
    for turn in (1, 2):
        assert [x[0] for x in graph.run(None, {"x": ONE})] == [turn, -turn - 1]


def test_onnxruntime_changes_no_feed():
    graph = session("""(float[3, 2] x, float[2] m, float[2] v) => (float[3, 2] y, float[2] new) {
        y, new, other = BatchNormalization<training_mode = 1>(x, v, v, m, v)
    }""")
    feeds = {"x": np.arange(6, dtype="f").reshape(3, 2), "m": ONE * 0, "v": ONE.copy()}
    assert graph.run(None, feeds)[1] == pytest.approx([0.2, 0.3])
    assert (feeds["m"].tolist(), feeds["v"].tolist()) == ([0, 0], [1, 1])


@pytest.mark.parametrize("step", ["Add", "com.microsoft.InPlaceAccumulator"])
def test_a_loop_with_no_condition(step):
    graph = session(f"""(float[2] x, int64 n) => (float[2] last, float[3, 2] all) {{
        last, all = Loop<body = turn (int64 i, bool on, float[2] a)
                => (bool go, float[2] b, float[2] c) {{
            go = Identity(on)  b = {step}(a, x)  c = Identity(b)
        }}>(n, , x)
    }}""")
    last, scanned = graph.run(None, {"x": ONE, "n": 3})
    assert (last.tolist(), scanned.tolist()) == ([4, 4], [[2, 2], [3, 3], [4, 4]])


def test_an_update_inside_an_if():
    graph = session("""(float[2] x, bool on) => (float[2] y) <float[2] total = {0, 0}> {
        y = If<
            then_branch = yes () => (float[2] a) { a = com.microsoft.InPlaceAccumulator(total, x) },
            else_branch = no () => (float[2] b) { b = Neg(total) }
        >(on)
    }""")
    assert [graph.run(None, {"x": ONE, "on": on})[0][0] for on in (True, False, True)] == [1, -1, 2]


def test_a_sequence_grows_at_its_end():
    graph = session("""(float[2] x) => (float[6] y) {
        empty = SequenceEmpty()  one = SequenceInsert(empty, x)
        minus = Neg(x)  zero = Add(x, minus)
        two = SequenceInsert(one, minus)  end = SequenceLength(two)
        three = SequenceInsert(two, zero, end)  y = ConcatFromSequence<axis = 0>(three)
    }""")
    assert graph.run(None, {"x": ONE})[0].tolist() == [1, 1, -1, -1, 0, 0]


def test_a_dtype_with_no_checked_kernel_is_refused():
    graph = session("""(double[1, 1, 2] x) => (double[1, 1, 2] y) {
        a = Erf(x)  y = LpPool<kernel_shape = [1]>(a)
    }""")
    with pytest.raises(NotImplementedError, match=r"LpPool node .* cannot run on .*float64"):
        graph.run(None, {"x": [[[1, 2]]]})


def test_float16_overflows_between_two_nodes_of_one_stage():
    graph = session("(float16[2] x) => (float16[2] y) { square = Mul(x, x)  y = Div(square, x) }")
    assert graph.run(None, {"x": [1e-4, 300]})[0].tolist() == [0, np.inf]


def test_a_scan_rounds_its_16_bit_state_at_each_turn():
    graph = session("""(float16 start, float16[4] x) => (float16 last, float16[4] all) {
        last, all = Scan<
            num_scan_inputs = 1, scan_input_directions = [1],
            body = turn (float16 a, float16 b) => (float16 c, float16 d) {
                c = Add(a, b)  d = Neg(c)
            }
        >(start, x)
    }""")
    last, scanned = graph.run(None, {"start": 2048, "x": [4, 1, 1, 1]})
    assert (last, scanned.tolist()) == (2052, [-2048, -2048, -2048, -2052])


@NEEDS_NARROW_TYPES
def test_float8_keeps_its_values_from_stage_to_stage():
    text = """(float[2] x) => (float[2] y) {
        codes = Cast<to = 17>(x)  scale = com.microsoft.ReduceAllL2(x)
        y = DequantizeLinear(codes, scale)
    }"""
    assert session(text, 21).run(None, {"x": [3, 4]})[0].tolist() == [15, 20]


def test_the_newest_opset_a_functions_default_and_a_choice_of_bools():
    text = """(float[2] x, bool[2] on) => (float[2] y, bool[2] z) {
        y = own.Leak(x)  z = Where(on, on, on)
    }
    <domain: "own", opset_import: ["": OPSET]>
    Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    newest = onnx.defs.onnx_opset_version()
    graph = session(text.replace("OPSET", str(newest)), f'{newest}, "own": 1')
    y, z = graph.run(None, {"x": [-1, 1], "on": [True, False]})
    assert (y.tolist(), z.tolist()) == ([-0.5, 1], [True, False])


def test_state_is_still_state_after_an_if_and_an_erasure():
    graph = session("""(float[2] x, bool on, float rate) => (bool[1] done) <float[2] w = {0, 0}> {
        same = If<
            then_branch = yes () => (float[2] a) { a = com.microsoft.InPlaceAccumulator(w, x) },
            else_branch = no () => (float[2] b) { b = Neg(x) }
        >(on)
        both = SequenceConstruct(same, x)  weights = SequenceErase(both)
        grads = SequenceConstruct(x)  done = com.microsoft.SGDOptimizerV2(rate, weights, grads)
    }""")
    graph.run(None, {"x": ONE, "on": True, "rate": 3})
    assert graph.state["w"].tolist() == [-2, -2]


NOISE = {
    "RandomNormalLike<mean = 3.0, scale = 2.0": (3, 2),
    "RandomUniformLike<high = 4.0, low = 1.0": (2.5, 0.75**0.5),
    "Bernoulli<dtype = 1": (0.25, 0.1875**0.5),
}


@pytest.mark.parametrize("seed", ["", ", seed = 5.0"])
@pytest.mark.parametrize("operator", NOISE)
def test_noise_repeats_by_its_seed_and_changes_from_run_to_run(operator, seed):
    def runs(torchs_seed):
        graph = session(f"(float[N] x) => (float[N] y) {{ y = {operator}{seed}>(x) }}")
        torch.manual_seed(torchs_seed)
        return np.array([graph.run(None, {"x": np.full(5000, 0.25, "f")})[0] for _ in range(2)])

    first = runs(0)
    assert (first.mean(), first.std()) == pytest.approx(NOISE[operator], rel=0.05)
    assert (first[0] != first[1]).any() and (first == runs(0)).all()
    assert (first == runs(1)).all() == bool(seed)


def test_sums_and_squares_of_float16_are_taken_in_float32():
    graph = session(
        """(float16[1, 2] x, float16[2] w, int64[N] at, float16[N] g)
        => (float16[1, 2] y, float16[2] total) {
        y = SimplifiedLayerNormalization(x, w)
        shape = Shape(w)  total = com.microsoft.GatherGrad(shape, at, g)
    }"""
    )
    feeds = {"x": [[300, -300]], "w": [1, 2], "at": [0] * 4096, "g": [1] * 4096}
    y, total = graph.run(None, feeds)
    assert (y.dtype, y.tolist(), total.tolist()) == (np.float16, [[1, -2]], [4096, 0])


def test_a_recurrent_layer_runs_once_on_torchs_fused_one():
    graph = session("""(float[5, 3, 4] x, float[1, 8, 4] w, float[1, 8, 2] r)
        => (float[5, 3, 4] dx) {
        y, h, c, cells, gates = com.microsoft.LSTMTraining<hidden_size = 2>(x, w, r)
        dx = com.microsoft.LSTMGrad<hidden_size = 2>(x, w, r, , , , y, cells, gates, y)
    }""")
    shapes = {"x": (5, 3, 4), "w": (1, 8, 4), "r": (1, 8, 2)}
    with torch.profiler.profile() as profile:
        graph.run(None, {name: np.ones(shape, "f") for name, shape in shapes.items()})
    assert [event.name for event in profile.events()].count("aten::lstm") == 1
