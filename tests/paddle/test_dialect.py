"""The dialect and the converter, on every back end, where real Paddle is not needed."""

import itertools
import math

import numpy as np
import pytest
import torch

from fusestep import paddle
from fusestep.parity.exact import evaluate
from tests.helpers import assert_ulps, loss_and_grad

X, W, T = [[1.0, 2, 3], [1, 0, -1]], [1.0, 2, 3], [[0.2, 0.3, 0.5], [1, 0, 0]]


def converted(x, label, weight=None, **options):
    namespace = {}
    exec(paddle.to_torch(**options), namespace)
    return namespace["cross_entropy"](x, label, weight)


def fused(x, label, weight=None, emulate="cpu", **options):
    return paddle.cross_entropy(x, label, weight, emulate=emulate, **options)


@pytest.mark.parametrize("function", [fused, converted])
@pytest.mark.parametrize(
    ("x", "label", "weight", "options", "expected"),
    [
        (X, [2, -100], None, {}, 0.2038),
        (X, [1, 1], None, {"ignore_index": 1}, 0),
        (X, [1, 1], [0.0, 0, 0], {}, 0),
        (X, T, W, {"soft_label": True}, 0.8955),
        (X, T, W, {"soft_label": True, "reduction": "sum"}, 2.9551),
        (X, [2, 1], W, {"label_smoothing": 0.1}, 0.8750),
        (X, [2, 1], None, {"label_smoothing": 0.1, "ignore_index": 1}, 0.3192),
        (X, T, None, {"soft_label": True, "ignore_index": 0}, 0.3788),
        ([[0.0, 0, 0], [1, 0, 1]], [0, 1], W, {"label_smoothing": 0.1}, 1.5481),
        ([[0.0, -100]], [1], None, {}, 64),
        ([[0.0, -100]], [1], None, {"emulate": "gpu"}, 100),
        ([[0.0, -math.inf]], [1], None, {}, 64),
        ([[0.0, -math.inf]], [[1.0, 0]], None, {"soft_label": True}, 0),
        ([[[1.0, 2], [5, 3]]], [[0, 0]], None, {}, 0.7201),
        ([[0.0, 1]], [0], None, {"use_softmax": False}, 1e20),
    ],
)
def test_values_observed_in_paddle(backend, function, x, label, weight, options, expected):
    tensors = [None if values is None else torch.tensor(values) for values in (x, label, weight)]
    loss = function(*tensors, **{"emulate": "cpu", **options})
    assert loss.item() == pytest.approx(expected, abs=1e-4, rel=1e-6)


@pytest.mark.parametrize(("shape", "axis"), [((3, 4500), -1), ((20, 5), -1), ((2, 9, 9), 1)])
@pytest.mark.sweep
def test_against_the_float64_evaluation(backend, shape, axis):
    x, weight = torch.randn(shape, dtype=torch.float64) * 30, torch.rand(shape[axis]).double()
    hard = torch.randint(shape[axis], x.select(axis, 0).shape)
    labels = [(hard, {"ignore_index": 1}), (hard, {"label_smoothing": 0.1})]
    labels.append((torch.rand_like(x) / shape[axis], {"soft_label": True}))
    for (label, options), reduction in itertools.product(labels, ["mean", "none"]):
        options = {**options, "axis": axis, "reduction": reduction}
        upstream = torch.randn_like(fused(x, label, weight, **options))
        loss, grad = loss_and_grad(fused, x, label, weight, upstream=upstream, **options)
        exact = evaluate(*(t.cpu().numpy() for t in (x, label, weight, upstream)), options)
        assert_ulps(loss, torch.tensor(np.array(exact["loss"])), 16, scale=1)
        assert_ulps(grad, torch.tensor(exact["gradient"]), 16, scale=grad.abs().max())


def test_a_long_mean_loses_no_precision():
    x, label = torch.zeros(10**6, 2, dtype=torch.float64), torch.zeros(10**6, dtype=torch.int64)
    assert fused(x, label, x.new_tensor([0.1, 1])).item() == pytest.approx(
        math.log(2), rel=1e-13, abs=0
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_follows_the_gpu(backend, dtype):
    x, label = (torch.randn(5, 40) * 30).to(dtype), torch.randint(40, (5,))
    loss = fused(x, label, emulate="gpu", reduction="none")
    assert loss.dtype == dtype
    assert_ulps(
        loss,
        torch.nn.functional.cross_entropy(x.double(), label, reduction="none"),
        0.51,
        scale=1e-6,
    )
    with pytest.raises(RuntimeError, match="emulate='gpu'"):
        fused(x, label)


def test_gpu_smoothing_constants_have_the_labels_dtype():
    x, label = torch.randn(4, 3).double(), torch.rand(4, 3).double()
    e = float(np.float32(0.1))
    expected = -(((1 - e) * label + e / 3) * x.log_softmax(-1)).sum()
    for function in (fused, converted):
        loss = function(x, label, label_smoothing=0.1, reduction="sum", emulate="gpu")
        assert loss.item() == pytest.approx(expected.item(), rel=1e-14, abs=0)


@pytest.mark.parametrize("function", [fused, converted])
def test_zero_probabilities_have_paddles_unguarded_gradient(function):
    x, label = torch.tensor([[0.0, 0, 1]]), torch.tensor([[0.5, 0, 0.5]])
    grad = loss_and_grad(function, x, label, soft_label=True, use_softmax=False)[1]
    torch.testing.assert_close(grad, torch.tensor([[-math.inf, math.nan, -0.5]]), equal_nan=True)


def test_every_autograd_route_gives_paddles_gradient():
    x, label = torch.randn(4, 5) * 50, torch.rand(4, 5)
    weight = torch.rand(5, requires_grad=True)
    expected = loss_and_grad(fused, x, label, weight.detach(), soft_label=True)[1]
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        loss_and_grad(compiled, x, label, weight.detach(), soft_label=True)[1], expected
    )
    torch.testing.assert_close(torch.func.grad(fused)(x, label, weight, soft_label=True), expected)
    a, b = (
        torch.autograd.grad(f(x, label, weight, soft_label=True), weight)
        for f in (fused, converted)
    )
    torch.testing.assert_close(a, b)


def test_the_returned_softmax_is_differentiable():
    x, label = torch.randn(3, 4, dtype=torch.float64, requires_grad=True), torch.zeros(3, 1).long()
    assert torch.autograd.gradcheck(
        lambda x: paddle.softmax_with_cross_entropy(x, label, return_softmax=True), x
    )


@pytest.mark.parametrize(
    ("label", "options", "error", "message"),
    [
        ([2, 3], {}, IndexError, "label 3"),
        ([2, 3], {"use_softmax": False}, IndexError, "label 3"),
        ([2, -100], {"label_smoothing": 0.1}, ValueError, "label -100"),
        ([[2], [1]], {"label_smoothing": 0.1}, ValueError, r"label has shape \[2, 1\]"),
        ([2.0, 1], {}, RuntimeError, "label has dtype"),
        (T, {"soft_label": True, "ignore_index": 1}, ValueError, "ignore_index is 1"),
        ([2, 1], {"axis": 2}, ValueError, "axis is 2"),
        ([2, 1], {"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
        ([2, 1], {"weight": torch.ones(2)}, ValueError, r"weight has shape \[2\]"),
        ([2, 1], {"emulate": "tpu"}, ValueError, "emulate is 'tpu'"),
    ],
)
def test_what_paddle_rejects(label, options, error, message):
    with pytest.raises(error, match=message):
        paddle.cross_entropy(torch.tensor(X), target=torch.tensor(label), **options)


def test_converted_source_holds_only_its_own_path():
    source = paddle.to_torch(reduction="sum", emulate="gpu")
    assert [line for line in source.splitlines() if "import" in line] == ["import torch"]
    assert not any(word in source for word in ("epsilon", "clamp", "divisor", "logsumexp"))
    assert "# Unlike torch" in paddle.to_torch()
    with pytest.raises(TypeError, match="axis is"):
        paddle.to_torch(axis="0); import os; (0")
