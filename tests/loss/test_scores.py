import math
from functools import partial

import pytest
import torch

import fusestep
from fusestep import Head, linear_log_probs, log_probs
from fusestep._kernels import cpu
from tests.helpers import DTYPES, assert_ulps
from tests.loss.post_training import (
    assert_close_to_float64,
    head_logits,
    torch_scores,
    with_gradients,
)


def labels_and_ids(rows, classes):
    """With ignored rows, padding, a class that comes twice, and the target among the ids."""
    target, ids = torch.randint(classes, rows), torch.randint(classes, (*rows, 5))
    ids[..., 1], ids[..., 2], ids[..., 4] = target, ids[..., 3], -1
    target.view(-1)[1::4] = -100
    return target, ids


def compare(x, target, used=None, ulps=48, **options):
    ours, exact = (partial(f, target=target, **options) for f in (log_probs, torch_scores))
    assert_close_to_float64(ours, exact, [x], ulps, used)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_all_four_outputs_together(backend, dtype, kernel_calls):
    x, (target, ids) = (torch.randn(2, 3, 1031) * 3).to(dtype), labels_and_ids((2, 3), 1031)
    x[0, 1] = math.nan  # an ignored row
    compare(x, target, ids=ids, temperature=0.7)
    assert kernel_calls == [(backend, "loss_forward"), (backend, "loss_backward")]


@pytest.mark.parametrize("used", [[0], [1], [2], [3], [1, 3]], ids=str)
def test_outputs_alone(backend, used):
    target, ids = labels_and_ids((6,), 1031)
    compare(torch.randn(6, 1031) * 3, target, used, ids=ids, temperature=0.7)


@pytest.mark.parametrize("layout", ["narrow", "transposed", "strided", "one row", "no rows"])
def test_layouts(backend, layout):
    x = {
        "narrow": torch.randn(19, 7),
        "transposed": torch.randn(45, 19).T,
        "strided": torch.randn(3, 400)[:, 1::2],
        "one row": torch.randn(1031),
        "no rows": torch.randn(0, 5),
    }[layout].mul_(3)
    target, ids = labels_and_ids(x.shape[:-1], x.shape[-1])
    compare(x, target, ids=ids, temperature=0.7)


def test_an_unused_output_costs_no_backward_work(monkeypatch):
    extras, backward = [], cpu.loss_backward
    monkeypatch.setattr(
        cpu, "loss_backward", lambda *a, **k: extras.append(k["extra"]) or backward(*a, **k)
    )
    monkeypatch.setattr(fusestep.loss.rows.selection.Selection, "backward", None)
    x, (target, ids) = torch.randn(4, 1031, requires_grad=True), labels_and_ids((4,), 1031)
    for name in ("log_prob", "logsumexp", "entropy"):
        getattr(log_probs(x, target, ids=ids, temperature=0.7), name).sum().backward()
    assert extras[0] is None and extras[1].extra_slope is None and extras[2].extra_slope is not None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_confident_rows_keep_their_relative_accuracy(backend, dtype):
    x, miss = torch.tensor([[20.0, 0.0]], dtype=dtype, requires_grad=True), 1 / (1 + math.exp(20))
    scores = log_probs(x, torch.tensor([0]), ids=torch.tensor([[0, 0]]))
    cases = [(scores.log_prob, -miss, miss), (scores.entropy, 21 * miss, -20 * miss)]
    for output, value, slope in [*cases, (scores.selected.sum(-1), -2 * miss, 2 * miss)]:
        assert output.item() == pytest.approx(value, rel=1e-6, abs=0)
        (grad,) = torch.autograd.grad(output, x, retain_graph=True)
        assert_ulps(grad, torch.tensor([[slope, -slope]]), 8 if dtype is torch.float32 else 0.51)


def test_classes_at_minus_infinity(backend):
    x, (target, ids) = torch.randn(4, 1031) * 3, labels_and_ids((4,), 500)
    x[:, 500:], ids[0, 0] = -math.inf, 700
    compare(x, target, [0, 1, 2], ids=ids, temperature=0.7)
    assert log_probs(x, target, ids=ids, temperature=0.7).selected[0, 0] == -math.inf


@pytest.mark.parametrize("linear", [False, True])
def test_detached_fields(backend, linear):
    x, head = torch.randn(6, 4, requires_grad=True), Head(torch.randn(1031, 4), None, 0.5, 3.0)
    target, logits = labels_and_ids((6,), 1031)[0], head_logits(x, head)
    function = partial(linear_log_probs, x, head) if linear else partial(log_probs, logits)
    scores, z, live = function(target, temperature=0.7, moments=True), logits / 0.7, target >= 0
    expected = [z.argmax(-1), z.mean(-1), z.softmax(-1).square().sum(-1).log()]
    torch.testing.assert_close(list(scores[4:]), [value * live for value in expected])
    assert scores.selected is None and not any(field.requires_grad for field in scores[4:])


@pytest.mark.parametrize("scratch", [None, 20_000])
def test_a_head_with_every_option(backend, scratch):
    leaves = [torch.randn(3, 4, 6), torch.randn(1031, 6), torch.randn(1031)]
    target, ids = labels_and_ids((3, 4), 1031)
    leaves[0][0, 1], options = math.nan, {"ids": ids, "temperature": 0.7}

    def ours(x, *head):
        return linear_log_probs(
            x, Head(*head, 0.8, 5.0), target, max_scratch_bytes=scratch, **options
        )

    def exact(x, *head):
        logits = head_logits(x.where(target[..., None] >= 0, 0), Head(*head, 0.8, 5.0))
        return torch_scores(logits, target, **options)

    assert_close_to_float64(ours, exact, leaves, 128)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_gemms_are_no_less_accurate_than_unfused(dtype):
    leaves = [torch.randn(64, 16).to(dtype), (torch.randn(1031, 16) / 2).to(dtype)]
    target, ids = labels_and_ids((64,), 1031)
    options = {"ids": ids, "temperature": 0.7}

    def unfused(x, weight):
        return torch_scores((x @ weight.T).double(), target, **options)

    ours = partial(
        linear_log_probs, target=target, gemm_dtype=dtype, max_scratch_bytes=50_000, **options
    )
    exact = with_gradients(unfused, [leaf.double() for leaf in leaves])
    for a, b, want in zip(
        with_gradients(ours, leaves), with_gradients(unfused, leaves), exact, strict=True
    ):
        assert (a - want).norm() <= 1.05 * (b - want).norm()


def test_ignored_rows_skip_the_gemms():
    x, head = torch.randn(10, 4, requires_grad=True), torch.randn(1031, 4, requires_grad=True)
    target = torch.tensor([1, 2, 3] + [-100] * 7)
    with torch.profiler.profile(with_flops=True, record_shapes=True) as profile:
        linear_log_probs(x, head, target).log_prob.sum().backward()
    gemms = [event.input_shapes[1:3] for event in profile.events() if event.name == "aten::addmm_"]
    assert [a[0] * a[1] * b[1] for a, b in gemms] == [
        3 * 4 * 1031
    ] * 3  # Its logits are few, and kept.


X, Y = torch.zeros(2, 3, 5, device="cpu"), torch.zeros(2, 3, dtype=torch.long, device="cpu")


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": 0}, ValueError, "temperature is 0: expected a finite number above 0"),
        ({"temperature": math.nan}, ValueError, "temperature is nan"),
        ({"temperature": "1"}, TypeError, "temperature is"),
        ({"ids": Y[..., None] + 5}, IndexError, r"ids holds 5 at position \[0, 0, 0\]"),
        ({"ids": Y[..., None] - 2}, IndexError, "ids holds -2 .* or -1 as padding"),
        ({"ids": Y}, ValueError, r"ids has shape \[2, 3\]: expected \[2, 3\] and one more axis"),
        ({"ids": X}, TypeError, "ids has dtype torch.float32"),
        ({"target": Y + 5}, IndexError, r"label 5 at position \[0, 0\]"),
        ({"target": Y[0]}, ValueError, r"target has shape \[3\]: expected \[2, 3\]"),
        ({"target": X}, TypeError, "target has dtype torch.float32"),
        ({"ignore_index": None}, TypeError, "ignore_index is None"),
    ],
)
def test_errors(linear, options, error, message):
    function = partial(linear_log_probs, X, torch.eye(5)) if linear else partial(log_probs, X)
    with pytest.raises(error, match=message):
        function(**{"target": Y, **options})


@pytest.mark.parametrize(
    ("head", "error", "message"),
    [
        (torch.nn.Linear(5, 5), TypeError, r"head is a Linear: .*Head\(module.weight"),
        (torch.eye(4), ValueError, r"input has shape \[2, 3, 5\] and head's weight \[4, 4\]"),
        (X, ValueError, r"expected \(classes, features\)"),
        (Head(torch.eye(5), torch.ones(4)), ValueError, r"head's bias has shape \[4\]"),
        (Head(torch.eye(5), softcap=0.0), ValueError, "head's softcap is 0.0"),
        (Head(torch.eye(5), logit_scale=math.inf), ValueError, "head's logit_scale is inf"),
    ],
)
def test_bad_heads(head, error, message):
    with pytest.raises(error, match=message):
        linear_log_probs(X, head, Y)
