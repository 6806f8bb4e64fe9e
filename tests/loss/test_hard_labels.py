"""A divergence with a `target`: each row is a mix of that and a cross-entropy."""

import math

import pytest
import torch
import torch.nn.functional as F

from fusestep import Head, TopK, divergence, linear_divergence
from tests.helpers import torch_peak_bytes
from tests.loss.post_training import (
    assert_close_to_float64,
    head_logits,
    torch_divergence,
    with_gradients,
)
from tests.loss.test_top_k import exact, teacher_for

MIX = (0.7, 1.9)


def labels_for(*rows, classes):
    target = torch.randint(classes, rows)
    target.view(-1)[1::4] = -100
    return target


def exact_terms(logits, teacher, target, **options):
    if isinstance(teacher, TopK):
        soft = exact(logits, teacher, **options)
    else:
        soft = torch_divergence(logits, teacher, reduction="none", **options)
    hard = F.cross_entropy(logits.flatten(0, -2), target.flatten(), reduction="none")
    return soft, hard.view(target.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_whole", [True, False])
def test_on_logits(backend, kernel_calls, dtype, is_whole):
    x = (torch.randn(2, 3, 301) * 4).to(dtype)
    teacher = (torch.randn_like(x) * 4) if is_whole else teacher_for(2, 3, 301)
    target, before = labels_for(2, 3, classes=301), x.clone()
    options = {"beta": 0.3, "temperature": 2.0}

    def expected(x):
        soft, hard = exact_terms(x, teacher, target, **options)
        return MIX[0] * soft + MIX[1] * hard

    assert_close_to_float64(
        lambda x: divergence(x, teacher, target=target, mix=MIX, reduction="none", **options),
        expected,
        [x],
        32,
    )
    assert torch.equal(x, before)
    assert {(backend, "divergence_backward"), (backend, "loss_backward")} <= set(kernel_calls)


@pytest.mark.parametrize(("reduction", "gemms"), [("mean", 3), ("none", 4)])
@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize("mix", [MIX, (0.0, 2.0), (2.0, 0.0)], ids=str)
def test_on_a_head_with_every_option(products, reduction, gemms, is_whole, mix):
    leaves = [torch.randn(shape).double() for shape in [(3, 7, 5), (203, 5), (203,)]]
    target, mask = labels_for(3, 7, classes=203), torch.rand(3, 7) < 0.8
    whole = torch.randn(3, 7, 5).double(), torch.randn(203, 5).double()
    teacher = whole if is_whole else [teacher_for(3, 7, 203)]
    options = {"beta": 0.5, "temperature": 2.0}

    def reduced(rows):
        return rows * mask if reduction == "none" else (rows * mask).sum() / mask.sum()

    def terms(x, weight, bias):
        logits = head_logits(x, Head(weight, bias, -0.7, 3.0))
        reference = F.linear(*whole) if is_whole else teacher[0]
        return [*map(reduced, exact_terms(logits, reference, target, **options))]

    def ours(x, weight, bias):
        loss, _, logged = linear_divergence(
            x.masked_fill(~mask[..., None], math.nan),
            Head(weight, bias, -0.7, 3.0),
            *teacher,
            target=target.masked_fill(~mask, 999),
            mix=mix,
            mask=mask,
            reduction=reduction,
            return_entropy=True,
            return_terms=True,
            max_scratch_bytes=40_000,
            **options,
        )
        assert not logged.divergence.requires_grad
        torch.testing.assert_close([*logged], terms(*leaves))
        return loss

    def expected(*leaves):
        soft, hard = terms(*leaves)
        return mix[0] * soft + mix[1] * hard

    found = with_gradients(ours, leaves)
    teachers_gemms = (gemms - 2) * is_whole
    assert sum(products) == (gemms + teachers_gemms) * mask.sum() * 5 * 203
    torch.testing.assert_close(found, with_gradients(expected, leaves), atol=1e-12, rtol=1e-10)


@pytest.mark.parametrize("is_whole", [True, False])
def test_second_derivatives_hooks_and_compile(is_whole):
    x, weight = (torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (3, 11))
    teacher = torch.randn(3, 11).double() if is_whole else teacher_for(3, 11, k=4)
    heads = (teacher, torch.eye(11).double()) if is_whole else (teacher,)
    target = labels_for(3, classes=11)

    def loss(x, weight, share=0.3):
        options = {"target": target, "mix": (share, 1 - share), "beta": 0.5}
        on_logits = divergence(x @ weight.T, teacher, **options)
        return on_logits + linear_divergence(x, weight, *heads, **options)

    assert torch.autograd.gradgradcheck(loss, (x, weight))
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for share in (0.3, 0.6):
        with torch.autograd.graph.save_on_cpu():
            expected = torch.autograd.grad(loss(x, weight, share), (x, weight))
        found = torch.autograd.grad(compiled(x, weight, share), (x, weight))
        torch.testing.assert_close(found, expected)


def test_a_term_of_weight_0_may_be_infinite():
    x = torch.tensor([[0.0, 1.0, -math.inf]], requires_grad=True)
    loss = divergence(x, torch.zeros(1, 3), target=torch.tensor([1]), mix=(0, 1))
    expected = F.cross_entropy(x, torch.tensor([1]))
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, x)) for y in (loss, expected)))


def test_scratch_stays_within_its_budget(no_kept_buffers):
    x, weight = torch.randn(600, 8, requires_grad=True), torch.randn(8000, 8, requires_grad=True)
    options = {"target": labels_for(600, classes=8000), "max_scratch_bytes": 4 << 20}
    peak = torch_peak_bytes(lambda: linear_divergence(x, weight, x, weight, **options).backward())
    assert peak <= (4 << 20) + weight.nbytes + x.nbytes


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"mix": (0.5, 0.5)}, ValueError, "expected a target"),
        ({"return_terms": True}, ValueError, "expected a target"),
        ({"target": [0, 1], "mix": 0.5}, TypeError, "expected two numbers"),
        ({"target": [0, 1], "mix": (1, -1)}, ValueError, "at least 0"),
        ({"target": [0, 4]}, IndexError, r"label 4 at position \[1\]"),
        ({"target": [0]}, ValueError, r"target has shape \[1\]"),
        ({"target": [0.0, 1.0]}, TypeError, "expected integer classes"),
    ],
)
def test_bad_arguments(options, kind, message):
    if "target" in options:
        options = options | {"target": torch.tensor(options["target"])}
    x = torch.ones(2, 4)
    with pytest.raises(kind, match=message):
        divergence(x, x, **options)
    with pytest.raises(kind, match=message):
        linear_divergence(x, torch.eye(4), x, torch.eye(4), **options)
