import math

import numpy as np
import pytest
import torch

from fusestep import ort
from tests.helpers import DTYPES, assert_ulps, working

# Which of eta, the moments, the gradients and the norm are 16-bit.
COMBINATIONS = ["0000", "1100", "0100", "0011", "0010", "1111", "1110", "0111", "0110"]


def specified(eta, t, w, g, m, v, scale, norm, mode, corrected):
    a, b, decay, epsilon, clip = (float(np.float32(x)) for x in (0.9, 0.999, 0.1, 1e-3, 2.0))
    g = g / (norm / clip if norm > scale * clip else scale)
    m, v = a * m + (1 - a) * g, b * v + (1 - b) * g * g
    A, B = (1 - a**t, 1 - b**t) if corrected else (1, 1)
    if mode == 0:
        delta = -eta * (m / A / ((v / B).sqrt() + epsilon) + decay * w)
    else:
        u = eta * math.sqrt(B) / A * m / (v.sqrt() + epsilon)
        delta = -u - eta * decay * (w - u)
    return m, v, w + delta, delta, w + delta


@pytest.mark.parametrize(
    ("half", "combination"),
    [
        *((torch.float16, combination) for combination in COMBINATIONS),
        *((torch.bfloat16, combination) for combination in ("1100", "0011", "1111")),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_every_type_combination_against_float64(backend, half, combination):
    eta_type, moment_type, grad_type, norm_type = (
        half if narrow == "1" else torch.float32 for narrow in combination
    )
    for mode, corrected, norm in [(0, 1, 100.0), (1, 1, 1000.0), (0, 0, 1000.0), (1, 0, 100.0)]:
        eta, norm = torch.tensor(0.3, dtype=eta_type), torch.tensor([norm], dtype=norm_type)
        w, g = torch.randn(1031), (torch.randn(1031) * 128).to(grad_type)
        m, v = torch.randn(1031).to(moment_type), (torch.rand(1031) + 0.01).to(moment_type)
        step, copy = torch.tensor([3], device="cpu"), torch.full((1031,), math.nan, dtype=half)
        wide = (t.double() for t in (w, g, m, v))
        expected = specified(eta.item(), 3, *wide, 128.0, norm.item(), mode, corrected)
        outputs = ort.adam_optimizer(
            *(eta, step, w, g, m, v, copy, torch.tensor(128.0), norm, True),
            lambda_=0.1,
            epsilon=1e-3,
            max_norm_clip=2.0,
            weight_decay_mode=mode,
            do_bias_correction=corrected,
            write_delta=True,
        )
        assert all(a is b for a, b in zip(outputs, (step, m, v, w, g, copy), strict=True))
        assert step.item() == 4
        for found, exact in zip(outputs[1:], expected, strict=True):
            if found.dtype is half:
                assert_ulps(found, exact, 0.501, scale=1e-3)
            else:
                assert_ulps(found, exact, 4, scale=0.5)


# Each dtype meets both kinds of target and both shapes.
@pytest.mark.parametrize(
    ("dtype", "dense", "shape"),
    [
        (dtype, dense, (19, 13) if dense == index % 2 else (2, 3, 1003))
        for index, dtype in enumerate(DTYPES)
        for dense in (False, True)
    ],
    ids=str,
)
@pytest.mark.sweep
def test_losses_against_float64(backend, dtype, dense, shape):
    x, y = (torch.randn(shape) * 6).to(dtype), torch.randint(shape[-1], shape[:-1])
    if dense:
        label = torch.rand(shape).to(dtype) / shape[-1]
        t, weights, arguments = label.double(), torch.ones(y.shape), (label,)
        forward, grad = ort.softmax_cross_entropy, ort.softmax_cross_entropy_grad
    else:
        t, weights = torch.nn.functional.one_hot(y, shape[-1]), torch.rand(y.shape)
        arguments = (y.int(), weights)
        forward, grad = ort.sparse_softmax_cross_entropy, ort.sparse_softmax_cross_entropy_grad
    loss, log_prob = forward(x, *arguments)
    exact, shares = (
        x.double().log_softmax(-1),
        (weights.double() / weights.double().sum())[..., None],
    )
    ulps = 8 if dtype is working(dtype) else 0.501
    assert loss.dtype == log_prob.dtype == dtype
    assert_ulps(log_prob, exact, ulps, scale=1 if dtype is torch.float64 else 1e-3)
    assert_ulps(loss, -(shares * t * exact).sum(), ulps)
    expected = 300.0 * shares * (log_prob.double().exp() - t)
    cancelled = 300.0 * shares * t * (1 if dtype is working(dtype) else 1e-3)
    assert_ulps(grad(300.0, log_prob, *arguments), expected, ulps, scale=cancelled)


def test_a_confident_row_keeps_its_gradient(backend):
    x, y, one_hot = torch.tensor([[20.0, 0.0]]), torch.tensor([0]), torch.tensor([[1.0, 0.0]])
    log_prob = ort.sparse_softmax_cross_entropy(x, y)[1]
    expected = torch.tensor([[-1.0, 1.0]]).double() * math.exp(-20)
    assert_ulps(ort.sparse_softmax_cross_entropy_grad(1.0, log_prob, y), expected, 16)
    assert_ulps(ort.softmax_cross_entropy_grad(1.0, log_prob, one_hot), expected, 16)


def adam_arguments():
    names = ("weights", "gradients", "moment_1", "moment_2")
    return {"eta": 0.1, "step": np.array(1), **{name: np.ones(4, "f") for name in names}}


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.filterwarnings("error")
def test_numpy_arrays_of_every_kind():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    x = read_only(np.arange(12).reshape(3, 4).astype(bfloat16))
    loss, log_prob = ort.sparse_softmax_cross_entropy(x, np.array([3, 2, 1], ">i8")[::-1])
    assert (type(loss), loss.dtype, log_prob.dtype) == (np.ndarray, bfloat16, bfloat16)
    assert float(loss) == pytest.approx(1.4402, abs=4e-3)

    weights, copy = np.ones(8, "f"), np.zeros(4, bfloat16)
    arguments = adam_arguments() | {"weights": weights[::-2], "step": 1}
    read_only(arguments["gradients"])
    outputs = ort.adam_optimizer(**arguments, mixed_precision_weights=copy, do_bias_correction=0)
    assert (outputs.step_new, outputs.gradients_new) == (2, None)
    np.testing.assert_allclose(weights, [1, 0.9] * 4)
    np.testing.assert_equal(copy, np.full(4, 0.9, bfloat16))


@pytest.mark.parametrize(
    ("norm", "moment"), [(math.nan, 1.0), (math.inf, 0.9), (1.0, 1.0), (2.0, 0.95)]
)
def test_edges_of_the_norm(norm, moment):
    outputs = ort.adam_optimizer(**adam_arguments(), grad_norm=norm)
    np.testing.assert_allclose(outputs.moment_1_new, moment, 1e-6)


def test_a_skipped_update_changes_nothing():
    arguments = adam_arguments()
    ort.adam_optimizer(**arguments, do_update=np.array([False]), write_delta=True)
    np.testing.assert_equal(arguments, adam_arguments())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"moment_2": read_only(a["moment_2"])}, "moment_2 is read-only"),
        (lambda a: {"step": read_only(a["step"])}, "step is read-only"),
        (lambda a: {"moment_2": a["moment_1"]}, "moment_1 and moment_2 overlap"),
        (lambda a: {"moment_2": a["weights"][::-1]}, "moment_2 and weights overlap"),
        (lambda a: {"gradients": a["weights"]}, "weights and gradients overlap"),
        (lambda a: {"gradients": np.ones(5, "f")}, r"gradients has shape \[5\]: expected \[4\]"),
        (lambda a: {"weights": np.ones(4, "e")}, "weights has dtype torch.float16"),
        (lambda a: {"moment_2": np.ones(4, "e")}, "moment_2 has dtype torch.float16"),
        (
            lambda a: {"mixed_precision_weights": np.ones(4, "f")},
            "mixed_precision_weights has dtype",
        ),
        (lambda a: {"step": 1.0}, "step has dtype"),
        (lambda a: {"loss_scale": np.ones(2, "f")}, r"loss_scale has shape \[2\]"),
        (lambda a: {"weight_decay_mode": 2}, "weight_decay_mode is 2"),
        (lambda a: {"max_norm_clip": 0}, "max_norm_clip is 0"),
        (lambda a: {"alpha": -1}, "alpha is -1"),
    ],
)
def test_bad_adam_input_is_refused_and_nothing_is_written(change, message):
    arguments = adam_arguments()
    with pytest.raises((ValueError, TypeError), match=message):
        ort.adam_optimizer(**arguments | change(arguments))
    np.testing.assert_equal(arguments, adam_arguments())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"label": np.array([0, 3])}, IndexError, "label 3"),
        ({"label": np.array([-100, 0])}, IndexError, "label -100"),
        ({"label": np.zeros((2, 1), int)}, ValueError, r"label has shape \[2, 1\]"),
        ({"label": np.zeros(2, "f")}, TypeError, "label has dtype"),
        ({"weight": np.ones(3, "f")}, ValueError, r"weight has shape \[3\]"),
        ({"reduction": "none"}, ValueError, "reduction is 'none'"),
    ],
)
def test_bad_loss_input_is_refused(change, error, message):
    x, arguments = np.zeros((2, 3), "f"), {"label": np.array([0, 1]), **change}
    with pytest.raises(error, match=message):
        ort.sparse_softmax_cross_entropy(x, **arguments)
    with pytest.raises(error, match=message):
        ort.sparse_softmax_cross_entropy_grad(1.0, x, **arguments)
