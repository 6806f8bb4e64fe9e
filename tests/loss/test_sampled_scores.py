"""Scores as a sampler saw them: over its `support`, and at each row's own temperature."""

import math

import pytest
import torch
import torch.nn.functional as F

from fusestep import Head, linear_cross_entropy, linear_log_probs, log_probs
from fusestep._kernels.reference import slices
from tests.loss.post_training import assert_close_to_float64, with_gradients


def sampled(*rows, classes):
    """A target with an ignored row; a support with padding; and ids, of which one is padding.

    The support repeats a class, as vLLM's does, and its last row is all padding.
    """
    support = torch.rand(*rows, classes).argsort()[..., :9]
    support[..., 3:].masked_fill_(torch.rand(*rows, 6) < 0.4, -1)
    target, ids = support[..., 1].clone(), F.pad(support[..., [2, 1, 2]], (0, 1), value=-1)
    target.view(-1)[1] = -100
    support[..., 4] = support[..., 1]
    support[(-1,) * len(rows)] = -1
    return target, support, ids


def exact(logits, target, temperature, ids, support=None):
    """Every field of `Scores`, a row at a time."""
    z, rows = logits / torch.as_tensor(temperature).double()[..., None], []
    for place in torch.ones(target.shape).nonzero().tolist():
        place = tuple(place)
        classes = range(z.shape[-1]) if support is None else support[place].tolist()
        kept = sorted(set(classes) - {-1}) or list(range(z.shape[-1]))
        few = z[place][kept]
        logs = dict(zip(kept, few.log_softmax(0), strict=True)) | {-1: few.sum() * 0}
        fields = [
            logs.get(int(target[place]), logs[-1]),
            -(few.softmax(0) * few.log_softmax(0)).sum(),
        ]
        fields += [few.logsumexp(0), torch.stack([logs[i] for i in ids[place].tolist()])]
        fields += [
            torch.tensor(kept[few.argmax()]),
            few.mean(),
            few.softmax(0).square().sum().log(),
        ]
        rows.append([field * (target[place] != -100) for field in fields])
    return [
        torch.stack(field).view(*target.shape, *field[0].shape) for field in zip(*rows, strict=True)
    ]


@pytest.mark.parametrize(
    ("dtype", "truncated", "per_row"),
    [
        (torch.float32, True, False),
        (torch.bfloat16, True, True),
        (torch.float32, False, True),
        (torch.bfloat16, False, True),
    ],
    ids=str,
)
def test_on_logits(dtype, truncated, per_row, backend, kernel_calls, monkeypatch):
    monkeypatch.setattr(slices, "LEAST_SLICE", 400)
    x, (target, support, ids) = (torch.randn(2, 3, 101) * 3).to(dtype), sampled(2, 3, classes=101)
    options = {"temperature": torch.tensor([[0.5], [1.3]]) if per_row else 0.7, "ids": ids}
    options["support"] = support if truncated else None
    assert_close_to_float64(
        lambda x: log_probs(x, target, **options), lambda x: exact(x, target, **options), [x], 64
    )
    assert set(kernel_calls) == {(backend, "loss_forward"), (backend, "loss_backward")}
    found = log_probs(x, target, moments=True, **options)[4:]
    torch.testing.assert_close(found, exact(x.double(), target, **options)[4:], check_dtype=False)


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("learns_temperature", [False, True])
def test_on_a_head_with_every_option(truncated, learns_temperature):
    leaves = [torch.randn(shape).double() for shape in [(13, 5), (53, 5), (53,)]]
    (target, support, ids), temperatures = sampled(13, classes=53), torch.rand(13).double() + 0.5
    options, ignored = {"ids": ids, "support": support if truncated else None}, target == -100

    def ours(x, weight, bias, temperature=temperatures):
        x, head = x.masked_fill(ignored[:, None], math.nan), Head(weight, bias, 0.7, 3.0)
        temperature = temperature.masked_fill(ignored, 0)[:, None]
        return linear_log_probs(
            x, head, target, temperature=temperature, max_scratch_bytes=9000, **options
        )

    def expected(x, weight, bias, temperature=temperatures):
        return exact(
            3 * torch.tanh(0.7 * F.linear(x, weight, bias) / 3), target, temperature, **options
        )

    leaves += [temperatures] * learns_temperature
    torch.testing.assert_close(
        *(with_gradients(f, leaves) for f in (ours, expected)), atol=1e-12, rtol=1e-10
    )


@pytest.mark.parametrize("truncated", [False, True])
def test_second_derivatives_and_compile(truncated):
    x, weight = (torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (3, 11))
    (target, support, _), temperature = sampled(3, classes=11), torch.rand(3) + 0.5

    def loss(x, weight):
        scores = linear_log_probs(
            x, weight, target, temperature=temperature, support=support if truncated else None
        )
        return (scores.log_prob + scores.entropy).sum()

    assert torch.autograd.gradgradcheck(loss, (x, weight))
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(with_gradients(f, [x, weight]) for f in (compiled, loss)))


def test_ids_need_no_target_and_score_minus_infinity_outside_the_support():
    x, ids = torch.randn(2, 5), torch.tensor([[4, 0], [1, -1]])
    for scores in (
        log_probs(x, ids=ids, ignore_index=0),
        linear_log_probs(x, torch.eye(5), ids=ids),
    ):
        assert scores.log_prob is None
        torch.testing.assert_close(
            scores.selected, x.log_softmax(1).gather(1, ids % 5) * (ids >= 0)
        )
    found = log_probs(x, ids=ids, support=torch.tensor([[-1, 4], [-1, -1]])).selected
    assert found.tolist() == [[0, -math.inf], [0, 0]]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        (
            {"support": [[0, 1], [0, 1]]},
            ValueError,
            r"2 at position \[1\], which is not in that row's",
        ),
        ({"support": [[1, 4], [0, 2]]}, IndexError, r"support holds 4 at position \[0, 1\]"),
        ({"support": [1, 2]}, ValueError, "one more axis"),
        ({"temperature": [1.0, 0.0]}, ValueError, r"temperature holds 0.0 at position \[1\]"),
        ({"temperature": [1.0, 1.0, 1.0]}, ValueError, "broadcasts to the rows"),
    ],
)
def test_bad_arguments(options, kind, message):
    options, target = (
        {key: torch.tensor(value) for key, value in options.items()},
        torch.tensor([1, 2]),
    )
    with pytest.raises(kind, match=message):
        log_probs(torch.ones(2, 4), target, **options)
    with pytest.raises(kind, match=message):
        linear_log_probs(torch.ones(2, 3), torch.ones(4, 3), target, **options)


def test_a_temperature_for_each_sequence_cannot_pass_for_one_for_each_token():
    x, target = torch.ones(3, 3, 4), torch.ones(3, 3).long()
    with pytest.raises(ValueError, match=r"One for each sequence is \(batch, 1\)"):
        log_probs(x, target, temperature=torch.tensor([0.5, 1.0, 2.0]))


@pytest.mark.parametrize(
    ("shape", "softcap"),
    [((9, 5), 3.0), ((11, 45), None), ((9, 131), None), ((3, 2100), None), ((3, 2100), 3.0)],
    ids=str,
)
@pytest.mark.needs_compiler
def test_each_rows_temperature_in_every_layout_of_the_kernels(shape, softcap, backend):
    target, _, ids = sampled(shape[0], classes=max(shape[1], 9))
    target, ids = target.clamp(max=shape[1] - 1), ids.clamp(max=shape[1] - 1)
    options = {"temperature": torch.rand(shape[0]) + 0.5, "ids": ids}
    head = Head(torch.eye(shape[1]), softcap=softcap)

    def expected(x):
        return exact(x if softcap is None else softcap * (x / softcap).tanh(), target, **options)

    x = torch.randn(shape) * 3
    assert_close_to_float64(
        lambda x: linear_log_probs(x, head, target, **options), expected, [x], 64
    )
    if softcap is None:
        across = x.T.contiguous().T
        assert_close_to_float64(lambda x: log_probs(x, target, **options), expected, [across], 64)


def test_linear_cross_entropy_takes_a_head():
    x, head, target = (
        torch.randn(4, 3),
        Head(torch.randn(9, 3), torch.randn(9), 0.5, 2.0),
        torch.arange(4),
    )
    logits = 2 * torch.tanh(0.5 * F.linear(x, head.weight, head.bias) / 2)
    torch.testing.assert_close(
        linear_cross_entropy(x, head, target), F.cross_entropy(logits, target)
    )
    with pytest.raises(ValueError, match="not as keywords"):
        linear_cross_entropy(x, head, target, softcap=5.0)
    with pytest.raises(TypeError, match="multiply the input by it"):
        linear_cross_entropy(x, head.weight, target, logit_scale=torch.ones(1, requires_grad=True))
