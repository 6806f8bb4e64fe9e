"""A `TopK` as it really comes: rounded, padded anywhere, with repeats, from a server or a file."""

import io
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fusestep
from fusestep import Head, TopK, divergence, linear_divergence, linear_top_k
from tests.helpers import DTYPES, loss_and_grad
from tests.loss.post_training import with_gradients
from tests.loss.test_top_k import exact


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gap", [18, 50])
def test_a_sure_teacher_has_a_tail(dtype, gap):
    logits = torch.tensor([[0.0, -gap, -gap - 1]])
    by_torch = TopK(*reversed(logits.log_softmax(-1).topk(2)))
    for ids, log_probs in (by_torch, linear_top_k(logits, torch.eye(3), 2)):
        teacher, x = TopK(ids, log_probs.to(dtype)), torch.randn(1, 3).to(dtype)
        loss, grad = loss_and_grad(divergence, x, teacher, beta=1.0)
        assert 0 < loss < 51 and grad.isfinite().all()
        assert loss.item() == pytest.approx(exact(x.double(), teacher, 1.0).item(), rel=1e-6)


@pytest.mark.parametrize("beta", [0.0, 1.0])
def test_a_student_that_masks_what_its_teacher_lacks_agrees_with_it(beta):
    x = torch.tensor([[0.3, -math.inf, 1.0, -math.inf]])
    teacher = TopK(*reversed(x.log_softmax(-1).topk(2)))
    loss, grad = loss_and_grad(divergence, x, teacher, beta=beta)
    assert loss < 1e-12 and grad.abs().max() < 1e-6


@pytest.mark.parametrize("tail", [True, False])
@pytest.mark.parametrize(
    ("ids", "places"),
    [([-1, 0, -1], [1]), ([2, 2, 0], [0, 2]), ([-1, 3, 0, -1, 0, 3], [1, 2])],
    ids=str,
)
def test_padding_and_repeats_anywhere(backend, tail, ids, places):
    ids = torch.tensor([ids])
    log_probs = torch.randn(5).log_softmax(0)[ids].masked_fill(ids < 0, math.nan)
    messy, clean = TopK(ids, log_probs), TopK(ids[:, places], log_probs[:, places])
    leaves = [torch.randn(1, 5)]
    expected = with_gradients(lambda x: exact(x.double(), clean, tail=tail).mean().float(), leaves)
    for loss in (
        lambda x: divergence(x, messy, tail=tail),
        lambda x: linear_divergence(x, torch.eye(5), messy, tail=tail),
    ):
        torch.testing.assert_close(with_gradients(loss, leaves), expected)


@pytest.mark.parametrize("scale", [0.0, -1.5])
def test_the_tail_is_right_under_any_scale(scale):
    teacher = TopK(torch.tensor([[4, -1, 0]] * 2), torch.tensor([[-1.0, 0.0, -2.0]] * 2))
    leaves = [torch.randn(2, 3).double(), torch.randn(7, 3).double()]
    found = with_gradients(lambda x, w: linear_divergence(x, Head(w, None, scale), teacher), leaves)
    expected = with_gradients(lambda x, w: exact(scale * x @ w.T, teacher).mean(), leaves)
    torch.testing.assert_close(found, expected)


def test_a_row_with_no_ids_does_not_count(backend):
    x, head = torch.randn(6, 4), torch.randn(31, 4)
    mask, target = torch.arange(6) % 2 == 0, torch.arange(6)
    teacher = linear_top_k(x.flip(0), head, 3, mask=mask)
    spoilt = x.masked_fill(~mask[:, None], math.nan)
    live = TopK(teacher.ids[mask], teacher.log_probs[mask])

    def expected(head):
        return divergence(x[mask] @ head.T, live, target=target[mask])

    for options in ({}, {"mask": (torch.arange(6) < 5).cpu()}):
        found = with_gradients(
            lambda head, options=options: linear_divergence(
                spoilt, head, teacher, target=target, **options
            ),
            [head],
        )
        torch.testing.assert_close(found, with_gradients(expected, [head]))


def test_without_a_tail_only_differences_matter():
    x, logits = torch.randn(2, 3, 40)
    values, ids = (logits * 3 + 20).topk(5)
    from_logits = divergence(x, TopK(ids, values / 2), tail=False)
    expected = divergence(x.gather(-1, ids), values / 2)
    torch.testing.assert_close(from_logits, expected)
    with pytest.raises(ValueError, match="Logits will do with tail=False"):
        divergence(x, TopK(ids, values))
    with pytest.raises(ValueError, match="holds inf"):
        divergence(x, TopK(ids, values / 0), tail=False)


def test_rows_as_servers_return_them():
    rows = [[None, {5: -0.25, 2: -2.0}], [{7: -0.5}, {}]]
    expected = TopK(
        torch.tensor([[[-1, -1], [5, 2]], [[7, -1], [-1, -1]]]),
        torch.tensor([[[-math.inf] * 2, [-0.25, -2.0]], [[-0.5, -math.inf], [-math.inf] * 2]]),
    )

    def spelt(key, value):
        return [[row and {key(k): value(v) for k, v in row.items()} for row in s] for s in rows]

    for given in (
        rows,
        spelt(int, lambda value: SimpleNamespace(logprob=value, rank=1)),
        spelt(np.int32, np.float16),
        json.loads(json.dumps(spelt(int, lambda value: {"logprob": value}))),
    ):
        torch.testing.assert_close(TopK.from_rows(given), expected, atol=0, rtol=0)
    assert TopK.from_rows([None]).ids.tolist() == [[-1]]


@pytest.mark.parametrize(
    ("rows", "kind", "message"),
    [
        ([[None, None], [None]], ValueError, r"rows\[1\] has rows of shape \[1\]"),
        ([[{1: -1.0}], None], ValueError, r"rows\[1\] has rows of shape \[\]"),
        ([{"the": -1.0}], TypeError, r"rows\[0\] has the key 'the'"),
        ([{1.5: -1.0}], TypeError, "expected a token's id"),
        ([{1: "-1.0"}], TypeError, r"rows\[0\]\[1\] is '-1.0'"),
        ([[(1, -1.0)]], TypeError, r"rows\[0\]\[0\]\[0\] is a int"),
    ],
)
def test_bad_rows_are_named(rows, kind, message):
    with pytest.raises(kind, match=message):
        TopK.from_rows(rows)


def test_numpy_arrays(backend):
    x = torch.randn(2, 9)
    teacher = TopK(*reversed(torch.randn(2, 9).log_softmax(-1).half().topk(3)))
    arrays = TopK(teacher.ids.cpu().numpy().astype("u2"), teacher.log_probs.cpu().numpy())
    arrays = TopK(*(array[:, ::-1] for array in arrays))
    arrays.ids.flags.writeable = False
    for given in (arrays, arrays.to(x.device)):
        torch.testing.assert_close(divergence(x, given), divergence(x, teacher))


def test_results_load_with_torchs_defaults():
    x, target = torch.randn(2, 9), torch.tensor([1, 2])
    top_k = linear_top_k(x, torch.eye(9), 3)
    results = [
        top_k,
        fusestep.log_probs(x, target),
        fusestep.cross_entropy(x, target, return_stats=True)[1],
        divergence(x, top_k, target=target, return_terms=True)[1],
        Head((x, x), softcap=3.0),
    ]
    file = io.BytesIO()
    torch.save([*results, TopK(*(tensor.numpy() for tensor in top_k))], file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert list(map(type, loaded)) == [*map(type, results), TopK]
    torch.testing.assert_close(loaded, [*results, top_k], atol=0, rtol=0)


@pytest.mark.parametrize("masked", [-1e9, -math.inf])
@pytest.mark.parametrize("made", ["by subtraction", "in bfloat16"])
def test_rounding_does_not_set_a_student_apart_from_itself_as_teacher(masked, made):
    logits = torch.randn(200, 50) * 3 - 100
    values, ids = logits.topk(20)
    logits = torch.full_like(logits, masked).scatter(1, ids, values)
    log_probs = values - values.logsumexp(-1, keepdim=True)
    if made == "in bfloat16":
        log_probs = log_probs.bfloat16().float()
    losses = fusestep.divergence(logits, fusestep.TopK(ids, log_probs), reduction="none")
    assert losses.max() < (1e-4 if made == "in bfloat16" else 1e-9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_widened_values_keep_the_least_tail_of_their_16_bits(dtype):
    log_probs, ids = (torch.randn(99, 50) * 9).log_softmax(-1).to(dtype).topk(20)
    student = torch.randn(99, 50)
    narrow, widened = (
        fusestep.divergence(student, fusestep.TopK(ids, values), beta=1, reduction="none")
        for values in (log_probs, log_probs.float())
    )
    torch.testing.assert_close(widened, narrow)
