import math
from functools import partial

import mpmath
import pytest
import torch

from fusestep import Head, divergence, linear_divergence
from tests.helpers import DTYPES, assert_ulps
from tests.loss.post_training import (
    assert_close_to_float64,
    head_logits,
    torch_divergence,
    with_gradients,
)

BETAS = [0, 0.3, 1]


def pair(*shape, noise=1.5):
    x = torch.randn(shape) * 3
    return x, x + noise * torch.randn(shape)


def compare(x, teacher, ulps=48, **options):
    ours, exact = (lambda x, f=f: f(x, teacher, **options) for f in (divergence, torch_divergence))
    assert_close_to_float64(ours, exact, [x], ulps)


@pytest.mark.parametrize(
    ("dtype", "beta"),
    [*((d, 0.3) for d in DTYPES), (torch.float32, 0), (torch.float32, 1)],
    ids=str,
)
def test_values_and_gradients(backend, dtype, beta, kernel_calls):
    x, teacher = (t.to(dtype) for t in pair(2, 2, 1031))
    mask = torch.tensor([[1, 0], [1, 1]])
    x[0, 1] = teacher[0, 1] = math.nan
    compare(x, teacher, beta=beta, temperature=1.7, mask=mask, reduction="none")
    assert kernel_calls == [(backend, "divergence_forward"), (backend, "divergence_backward")]


@pytest.mark.parametrize("layout", ["narrow", "transposed", "strided", "other dtype", "one row"])
def test_layouts(backend, layout):
    x, teacher = {
        "narrow": lambda: pair(19, 7),
        "transposed": lambda: [t.T for t in pair(45, 19)],
        "strided": lambda: (torch.randn(3, 400)[:, 1::2], torch.randn(200).expand(3, 200)),
        "other dtype": lambda: (torch.randn(3, 1031), torch.randn(3, 1034).bfloat16()[:, 3:]),
        "one row": lambda: pair(1031),
    }[layout]()
    mask = torch.arange(x.shape[:-1].numel()).view(x.shape[:-1]) % 3 != 1
    compare(x, teacher, beta=0.3, mask=mask, reduction="none")


@pytest.mark.parametrize("options", [{}, {"reduction": "sum"}, {"normalizer": 7}], ids=str)
@pytest.mark.parametrize("mask", [None, [True, False, True]], ids=str)
def test_reductions(options, mask):
    compare(*pair(3, 1031), mask=mask and torch.tensor(mask), **options)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize(("rows", "normalizer"), [(3, None), (3, 0), (0, None)])
def test_the_mean_of_no_rows_is_0(linear, rows, normalizer):
    x, head = torch.full((rows, 1031), math.nan, requires_grad=True), torch.eye(1031)
    operands = (x, head, x, head) if linear else (x, x)
    function, mask = (
        linear_divergence if linear else divergence,
        torch.zeros(rows, dtype=torch.bool),
    )
    loss = function(*operands, mask=mask, normalizer=normalizer)
    loss.backward()
    assert loss == 0 and not x.grad.any()


def exactly(x, teacher, beta):
    """A row's divergence and gradient, where float64's own rounding would hide the error."""
    with mpmath.workdps(80):
        s, t = ([mpmath.exp(v) for v in y.tolist()] for y in (x, teacher))
        s, t = ([v / total for v in p] for p, total in ((s, sum(s)), (t, sum(t))))
        beta, pairs = mpmath.mpf(beta), list(zip(s, t, strict=True))
        mixture = [beta * b + (1 - beta) * a for a, b in pairs]
        own = [a * mpmath.log(a / m) for a, m in zip(s, mixture, strict=True)]
        other = sum(b * mpmath.log(b / m) for b, m in zip(t, mixture, strict=True))
        value = (beta or 1) * other + (1 - beta or 1) * sum(own)
        grad = [(1 - beta or 1) * (o - a * sum(own)) for o, a in zip(own, s, strict=True)]
        grad = grad if beta else [a - b for a, b in pairs]
        return x.new_tensor(list(map(float, [value, *grad])), dtype=torch.float64).split(
            [1, len(s)]
        )


def assert_relatively_accurate(x, teacher, beta, ulps):
    x = x.detach().requires_grad_()
    values = divergence(x, teacher, beta=beta, reduction="none")
    for row, (value, grad) in enumerate(
        zip(values, torch.autograd.grad(values.sum(), x)[0], strict=True)
    ):
        want, want_grad = exactly(x[row], teacher[row], beta)
        assert_ulps(value, want[0], ulps)
        assert_ulps(grad, want_grad, ulps, scale=want_grad.abs().max())


@pytest.mark.parametrize("beta", [*BETAS, 1e-6, 1 - 1e-6])
def test_near_agreement(backend, beta):
    x = torch.randn(7, 131) * 3
    teacher = x + torch.logspace(0, -6, 7)[:, None] * torch.randn(7, 131)
    teacher[1::2] += 5  # a constant, which makes the logits' difference inexact
    assert_relatively_accurate(x, teacher, beta, 16)


@pytest.mark.parametrize("beta", [1e-6, 0.1, 0.49, 0.5, 0.51, 0.999])
def test_every_ratio_of_the_two_sides(backend, beta):
    """Rows of two classes, so that no error hides in a sum. The formula changes along the way."""
    gaps = torch.logspace(-3, 1.3, 40)
    teacher = torch.tensor([0.0, -3.0]).expand(80, 2)
    x = teacher + torch.cat([gaps, -gaps])[:, None] * torch.tensor([0.0, 1.0])
    assert_relatively_accurate(x, teacher, beta, 32)


def test_near_agreement_in_float64(backend):
    x = torch.randn(3, 131, dtype=torch.float64) * 3
    assert_relatively_accurate(x, x + 1e-10 * torch.randn_like(x) + 5, 0.3, 32)


@pytest.mark.parametrize("beta", BETAS)
def test_confident_rows(backend, beta):
    x, teacher = torch.zeros(2, 4, 131)
    x[:, 0], teacher[:, 0] = torch.tensor([[30.0, 30.0, 0.0, 25.0], [31.0, 0.0, 30.0, 25.001]])
    assert_relatively_accurate(x, teacher, beta, 64)


@pytest.mark.parametrize("beta", BETAS)
def test_equal_distributions_give_0_and_nothing_is_negative(backend, beta):
    x = (torch.randn(8, 131) * 300).round() / 64
    teacher = torch.cat([x[:2], x[2:4] + 3, x[4:].nextafter(x[4:] + torch.randn(4, 131))])
    values, grad = with_gradients(
        partial(divergence, teacher_input=teacher, beta=beta, reduction="none"), [x]
    )
    assert not values[:4].any() and not grad[:4].any()
    assert ((values >= 0) & (values < 1e-11)).all()


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("masked", [-math.inf, torch.finfo(torch.float32).min])
def test_masked_classes(backend, beta, masked):
    x, teacher = (t / 2 for t in pair(2, 1031))  # the temperature doubles them, and the mask
    x[:, :600] = teacher[:, :600] = masked
    if beta != 1:
        teacher[0, 700:900] = masked
    if beta != 0:
        x[0, 800:1000] = masked
    compare(x, teacher, beta=beta, temperature=0.5, reduction="none")


def test_disjoint_supports_and_nan(backend):
    x, teacher = torch.full((2, 3, 131), -math.inf)
    x[:, 0] = teacher[:, 1] = 0
    x[1, 5] = teacher[2, 5] = math.nan
    for beta, expected in ((0, math.inf), (0.5, math.log(2)), (1, math.inf)):
        values = divergence(x, teacher, beta=beta, reduction="none")
        assert values[0].item() == pytest.approx(expected) and values[1:].isnan().all()


def test_the_entropy_and_the_teacher_get_no_gradient(backend):
    x, teacher = (t.requires_grad_() for t in pair(3, 1031))
    mask = torch.tensor([True, False, True])
    loss, entropy = divergence(x, teacher, temperature=2.0, mask=mask, return_entropy=True)
    loss.backward()
    expected = torch.distributions.Categorical(logits=x / 2).entropy() * mask
    torch.testing.assert_close(entropy, expected)
    assert teacher.grad is None and not entropy.requires_grad


def test_a_float64_teacher_is_not_rounded():
    x = torch.randn(1, 131)
    teacher = x.double() + 1e-9 * torch.randn(1, 131)
    assert_ulps(divergence(x, teacher, beta=0.3), exactly(x[0], teacher[0], 0.3)[0][0], 32)


def heads_problem(dtype=torch.float32, rows=(3, 4)):
    student = [torch.randn(*rows, 6), torch.randn(1031, 6), torch.randn(1031)]
    teacher = [torch.randn(*rows, 9), torch.randn(1031, 9) / 2, torch.randn(1031)]
    return *([t.to(dtype) for t in side] for side in (student, teacher)), torch.rand(rows) < 0.7


@pytest.mark.parametrize(
    ("reduction", "scratch"), [("mean", None), ("mean", 40_000), ("none", 40_000)]
)
def test_heads_with_every_option(backend, reduction, scratch):
    leaves, (y, *other), mask = heads_problem()
    options = {"beta": 0.3, "temperature": 1.7, "mask": mask, "reduction": reduction}
    leaves[0][~mask] = y[~mask] = math.nan

    def ours(x, *head):
        heads = Head(*head, 0.8, 5.0), Head(*other, 1.3, 7.0)
        return linear_divergence(x, heads[0], y, heads[1], max_scratch_bytes=scratch, **options)

    def exact(x, *head):
        teacher = head_logits(y.double(), Head(*(t.double() for t in other), 1.3, 7.0))
        logits = head_logits(x.where(mask[..., None], 0), Head(*head, 0.8, 5.0))
        return torch_divergence(logits, teacher, **options)

    for found, expected in zip(
        with_gradients(ours, leaves),
        with_gradients(exact, [t.double() for t in leaves]),
        strict=True,
    ):
        assert (found - expected).abs().max() <= 2e-6 * expected.abs().max()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("beta", [0, 1])
def test_16_bit_gemms_are_no_less_accurate_than_unfused(dtype, beta):
    (x, head, _), (y, other, _), _ = heads_problem(dtype, (64,))
    options = {"beta": beta, "reduction": "none"}

    def unfused(x, head):
        return torch_divergence((x @ head.T).double(), y.to(x) @ other.to(x).T, **options)

    def ours(x, head):
        return linear_divergence(
            x, head, y, other, gemm_dtype=dtype, max_scratch_bytes=99_000, **options
        )

    exact = with_gradients(unfused, [x.double(), head.double()])
    results = [with_gradients(function, [x, head]) for function in (ours, unfused)]
    for a, b, want in zip(*results, exact, strict=True):
        assert (a - want).norm() <= 1.05 * (b - want).norm()
    if dtype is torch.float16:  # as on CUDA, the logits were not rounded
        assert_ulps(results[0][0], exact[0], 64)


def test_a_mean_takes_four_gemms_on_the_rows_that_count():
    x, head = torch.randn(10, 4, requires_grad=True), torch.randn(1031, 4, requires_grad=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        linear_divergence(x, head, x.flip(0), head, mask=torch.arange(10) < 3).backward()
    gemms = [event.input_shapes[1:3] for event in profile.events() if event.name == "aten::addmm_"]
    assert [a[0] * a[1] * b[1] for a, b in gemms] == [3 * 4 * 1031] * 4


X = torch.zeros(2, 5, device="cpu")


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize(
    ("teacher", "options", "error", "message"),
    [
        (X[:, :4], {}, ValueError, "the student has 5 classes and the teacher 4"),
        (X[:1], {}, ValueError, r"input has the rows \[2\] and teacher_input \[1\]"),
        (X.long(), {}, TypeError, "teacher_input has dtype torch.int64"),
        (X, {"beta": 1.5}, ValueError, "beta is 1.5: expected 0 to 1"),
        (X, {"beta": math.nan}, ValueError, "beta is nan"),
        (X, {"temperature": -1}, ValueError, "temperature is -1"),
        (X, {"mask": X[:, 0]}, TypeError, r"mask has dtype torch.float32: .*mask.bool\(\)"),
        (X, {"mask": X.bool()}, ValueError, r"mask has shape \[2, 5\]: expected \[2\]"),
        (X, {"reduction": "batchmean"}, ValueError, "reduction is 'batchmean'"),
        (X, {"reduction": "sum", "normalizer": 2}, ValueError, "normalizer replaces"),
    ],
)
def test_errors(linear, teacher, options, error, message):
    with pytest.raises(error, match=message):
        if linear:
            linear_divergence(X, torch.eye(5), teacher, torch.eye(teacher.shape[1]), **options)
        else:
            divergence(X, teacher, **options)
