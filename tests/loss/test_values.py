"""The loss's numbers, on every back end."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from fusestep import CrossEntropyLoss, cross_entropy
from tests.helpers import DTYPES, assert_loss_matches_torch, assert_ulps, loss_and_grad, working

pytestmark = pytest.mark.usefixtures("backend")


def check(x, target, weight=None, **options):
    assert_loss_matches_torch(cross_entropy, x, target, weight, **options)


def labels(classes, *shape):
    target = torch.randint(classes, shape)
    target.view(-1)[1::4] = -100
    return target


def soft(*shape, dim=1):
    return (torch.randn(shape) * 2).softmax(dim) * (0.5 + torch.rand(shape))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.sweep
def test_every_row_length(dtype, backend):
    interpreted = backend == "gpu" and not torch.cuda.is_available()
    for classes in range(1, 131, 7 if interpreted and dtype is not torch.bfloat16 else 1):
        check((torch.randn(3, classes) * 5).to(dtype), labels(classes, 3), reduction="none")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.sweep
def test_every_row_count(dtype, backend):
    interpreted = backend == "gpu" and not torch.cuda.is_available()
    step = 13 if backend == "gpu" else 1
    for rows in range(0, 131, 43 if interpreted and dtype is not torch.bfloat16 else step):
        check((torch.randn(rows, 5) * 5).to(dtype), labels(5, rows), reduction="none")
        classes = 131 - rows  # every length again, now with enough rows for a bundle
        check((torch.randn(rows, classes) * 5).to(dtype), labels(classes, rows), reduction="sum")
        check((torch.randn(2, 5, rows) * 5).to(dtype), labels(5, 2, rows), reduction="sum")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.needs_compiler
@pytest.mark.sweep
def test_short_rows_with_gaps_between_them(dtype, backend):
    """Rows that share a vector overlap their own steps: that must not show, even in place."""
    lengths = [*range(2, 37), *range(126, 137), *range(1019, 1027)]
    for classes in lengths[:: 13 if backend == "gpu" else 1]:
        memory = (torch.randn(19, classes + 3) * 4).round().to(dtype)
        x, y, before = memory[:, 1:-2], labels(classes, 19), memory.clone()
        check(x, y, reduction="none")
        assert torch.equal(cross_entropy(x, y, return_stats=True)[1].argmax, x.argmax(1))
        before[:, 1:-2] = loss_and_grad(cross_entropy, x, y)[1]
        torch.autograd.grad(cross_entropy(x.requires_grad_(), y, inplace_backward=True), x)
        assert torch.equal(memory, before)


# Each dtype, and each shape, meets both kinds of target.
@pytest.mark.parametrize(
    ("dtype", "dense", "shape"),
    [
        (torch.float32, False, (5, 9001)),
        (torch.float32, True, (9, 131)),
        (torch.float64, False, (9, 131)),
        (torch.float64, True, (37, 11)),
        (torch.bfloat16, False, (37, 11)),
        (torch.bfloat16, True, (5, 9001)),
        (torch.float16, False, (9, 131)),
        (torch.float16, True, (37, 11)),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_all_options_together(dtype, dense, shape):
    rows, classes = shape
    check(
        (torch.randn(shape) * 5).to(dtype),
        soft(*shape).to(dtype) if dense else labels(classes, rows),
        torch.rand(classes) + 0.1,
        sample_weight=torch.rand(rows),
        label_smoothing=0.1,
        logit_scale=0.7,
        softcap=6.0,
        z_loss=0.01,
    )


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "option",
    [
        {},
        {"label_smoothing": 0.2},
        {"label_smoothing": 1.0},
        {"logit_scale": -1.5},
        {"z_loss": 0.1},
    ],
    ids=str,
)
def test_each_option_alone(dense, reduction, option):
    target = soft(7, 75) if dense else labels(75, 7)
    check(torch.randn(7, 75) * 4, target, reduction=reduction, **option)


@pytest.mark.sweep
def test_seeded_random_layouts(backend):
    draw = random.Random(0)
    for _ in range(20 if backend == "gpu" else 300):
        choices = [[3, 9, 40], [1, 2, 9], [1, 3], [1, 2], [2]][: draw.randint(1, 5)]
        shape = [draw.choice(sizes) for sizes in draw.sample(choices, len(choices))]
        order = draw.sample(range(len(shape)), len(shape))
        steps = [draw.choice([1, 1, 2]) for _ in shape]
        base = torch.randn([shape[axis] * steps[axis] + 1 for axis in order]) * 4
        x = base.permute([order.index(axis) for axis in range(len(shape))])
        x = x[tuple(slice(1, None, step) for step in steps)]
        dim = draw.randrange(len(shape))
        rows = shape[:dim] + shape[dim + 1 :]
        target = soft(*shape, dim=dim) if draw.random() < 0.3 else labels(shape[dim], *rows)
        check(x, target, dim=dim - len(shape), reduction=draw.choice(["none", "sum"]))


def at_offset(tensor, offset):
    return tensor.new_empty(tensor.numel() + offset)[offset:].view_as(tensor).copy_(tensor)


@pytest.mark.parametrize(
    ("dtype", "classes"),
    [
        *((torch.bfloat16, n) for n in (7, 37, 304, 1101)),
        (torch.float32, 37),
        (torch.float64, 1101),
    ],
    ids=str,
)
@pytest.mark.needs_compiler
@pytest.mark.sweep
def test_operands_that_start_at_different_offsets(dtype, classes):
    for offset in (1, 2, 7):
        x = at_offset((torch.randn(9, classes) * 4).to(dtype), offset)
        weight = at_offset(torch.rand(classes, dtype=working(dtype)), offset + 1)
        check(x, labels(classes, 9), weight, label_smoothing=0.2)
        check(x, at_offset(soft(9, classes).to(dtype), 2 * offset + 1), reduction="none")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rows_long_enough_to_be_shared_out(dtype):
    x = (torch.randn(2, 3, 40_003) * 4).to(dtype)
    check(x[:, :-1], labels(40_003, 2, 2), dim=-1, label_smoothing=0.1)


def test_swapped_axes_and_strided_labels():
    check(torch.randn(2, 4, 8).transpose(0, 1), torch.randint(8, (4, 4))[:, ::2], dim=2)


def test_broadcast_logits_and_target():
    check(torch.randn(1, 50).expand(9, 50), soft(1, 50).expand(9, 50))


def test_lazily_negated_logits():
    check(torch._neg_view(torch.randn(3, 50)), labels(50, 3))


@pytest.mark.parametrize("target_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bfloat16_logits_with_a_dense_target(target_dtype):
    check((torch.randn(4, 70) * 4).bfloat16(), soft(4, 70).to(target_dtype))


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
def test_narrow_label_dtypes(dtype):
    check(torch.randn(6, 200), torch.tensor([0, 199, 255, 3, 4, 5], dtype=dtype), ignore_index=255)


def test_weights_and_smoothing_combine_as_in_torch():
    x, weight = torch.tensor([[0.0, 0, 0], [1, 0, 1]]), torch.tensor([1.0, 2, 3])
    loss = cross_entropy(x, torch.tensor([0, 1]), weight, label_smoothing=0.1)
    assert loss.item() == pytest.approx(1.5997, abs=1e-4)


def test_sample_weights_share_the_divisor():
    x, y, weights = torch.randn(4, 40), torch.tensor([1, 2, 3, 4]), torch.tensor([0, 0.5, 1, 2])
    expected = (F.cross_entropy(x, y, reduction="none") * weights).sum() / 3.5
    torch.testing.assert_close(cross_entropy(x, y, sample_weight=weights), expected)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_micro_batches_with_a_normalizer_equal_one_batch(as_tensor):
    x, y = torch.randn(12, 40), labels(40, 12)
    count = (y != -100).sum() if as_tensor else int((y != -100).sum())
    parts = [
        loss_and_grad(cross_entropy, x[s], y[s], normalizer=count) for s in (slice(2), slice(2, 12))
    ]
    loss, grad = loss_and_grad(F.cross_entropy, x, y)
    torch.testing.assert_close(parts[0][0] + parts[1][0], loss)
    torch.testing.assert_close(torch.cat([parts[0][1], parts[1][1]]), grad)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("rows", [1, 9])
def test_confident_rows_keep_their_relative_accuracy(dtype, dense, rows):
    x = torch.tensor([[20.0, 0.0]] * rows, dtype=dtype)
    target = torch.tensor([[1.0, 0.0]] * rows, dtype=dtype) if dense else torch.tensor([0] * rows)
    loss, grad = loss_and_grad(cross_entropy, x, target, reduction="none")
    miss = 1 / (1 + math.exp(20))
    assert_ulps(loss, torch.full((rows,), math.log1p(math.exp(-20)), dtype=torch.float64), 16)
    expected = torch.tensor([[-miss, miss]] * rows, dtype=torch.float64)
    assert_ulps(grad, expected, 0.51 if dtype is torch.bfloat16 else 16)


def test_bfloat16_probability_is_not_rounded_before_subtracting():
    x = torch.tensor([[math.log(999), 0.0]], dtype=torch.bfloat16)
    grad = loss_and_grad(cross_entropy, x, torch.tensor([0]))[1]
    assert_ulps(grad[0, 0], -torch.sigmoid(-x[0, 0].double()), 0.51)


@pytest.mark.parametrize("spread", [0.0, 0.01, 3.0, 12.0])
@pytest.mark.needs_compiler
def test_error_is_within_torchs_own_or_a_few_ulp(spread):
    x, y = torch.randn(6, 50_021) * spread + 7, torch.randint(50_021, (6,))
    exact = loss_and_grad(F.cross_entropy, x.double(), y, reduction="none")
    ours = loss_and_grad(cross_entropy, x, y, reduction="none")
    stock = loss_and_grad(F.cross_entropy, x, y, reduction="none")
    for want, got, theirs in zip(exact, ours, stock, strict=True):
        error, limit = (((t - want) / want).abs()[want.abs() > 1e-30].max() for t in (got, theirs))
        assert error <= max(limit, 4 * torch.finfo(torch.float32).eps)


@pytest.mark.parametrize("dense", [False, True])
def test_a_row_that_is_nearly_all_minus_infinity(dense):
    x, y = torch.full((1, 100_000), -math.inf), torch.tensor([50_000])
    x[0, y] = 3.0
    loss, grad = loss_and_grad(cross_entropy, x, F.one_hot(y, 100_000).float() if dense else y)
    assert loss == 0
    assert not grad.any()


@pytest.mark.parametrize("classes", [5, 70, 170])
def test_values_that_are_not_finite_behave_as_in_torch(classes):
    x, y = torch.randn(9, classes), torch.zeros(9, dtype=torch.int64)
    x[0, 1], x[1, -1], x[2], x[3, 0], x[4, 2] = math.nan, math.inf, -math.inf, -math.inf, -math.inf
    x[5, :2] = torch.tensor([3e38, -3e38])
    ours = loss_and_grad(cross_entropy, x, y, reduction="none")
    torch.testing.assert_close(
        ours, loss_and_grad(F.cross_entropy, x, y, reduction="none"), equal_nan=True
    )


@pytest.mark.parametrize("classes", [5, 70, 170])
def test_ignoring_rows_equals_removing_them_whatever_they_hold(classes):
    x, y = torch.randn(13, classes), labels(classes, 13)
    kept = y != -100
    x[~kept] = math.nan
    loss, grad = loss_and_grad(cross_entropy, x, y)
    torch.testing.assert_close((loss, grad[kept]), loss_and_grad(F.cross_entropy, x[kept], y[kept]))
    assert not grad[~kept].any()


@pytest.mark.parametrize("shape", [(0, 5), (9, 5), (3, 70), (3, 0)])
def test_nothing_to_learn(shape):
    x, y = torch.randn(shape), torch.full(shape[:1], -100)
    mean, grad = loss_and_grad(cross_entropy, x, y)
    assert mean.isnan()
    assert grad.shape == shape
    assert not grad.any()
    assert cross_entropy(x, y, reduction="sum") == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(5, 9001), (21, 7), (21, 13), (2, 7, 19)])
def test_stats(dtype, shape):
    x = (torch.randn(shape) * 4).round().to(dtype).requires_grad_()  # rounded, to have ties
    x.data[:, 2] = -math.inf
    y = labels(2, shape[0], *shape[2:])
    loss, stats = cross_entropy(x, y, logit_scale=0.5, return_stats=True)
    z = x.detach().double() * 0.5
    torch.testing.assert_close(loss, F.cross_entropy(z, y).float())
    assert loss.requires_grad
    assert not any(t.requires_grad for t in stats)
    assert stats.entropy.dtype == working(dtype)
    assert_ulps(stats.logsumexp, z.logsumexp(1), 4, scale=1)
    assert_ulps(stats.entropy, torch.special.entr(z.softmax(1)).sum(1), 16)
    assert torch.equal(stats.argmax, z.argmax(1))


def test_module_matches_torchs_and_takes_per_call_options():
    x, y, weight = torch.randn(6, 40), labels(40, 6), torch.rand(40)
    ours, theirs = (
        kind(weight, label_smoothing=0.1) for kind in (CrossEntropyLoss, torch.nn.CrossEntropyLoss)
    )
    torch.testing.assert_close(ours(x, y), theirs(x, y))
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    module = CrossEntropyLoss(z_loss=0.1, normalizer=3)
    assert module(x, y) == cross_entropy(x, y, z_loss=0.1, normalizer=3)
    assert module(x, y, normalizer=5) == cross_entropy(x, y, z_loss=0.1, normalizer=5)
