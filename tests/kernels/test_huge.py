"""Tensors past 2^31 elements. Run with `pytest -m slow`."""

import math

import pytest
import torch

import fusestep
from tests.helpers import loss_and_grad

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("huge")]  # one at a time, for memory


@pytest.fixture(autouse=True)
def _fast_back_ends_only(backend):
    if backend == "reference" or (backend == "gpu" and not torch.cuda.is_available()):
        pytest.skip("too slow or too large on this back end")
    yield
    torch.cuda.empty_cache()


def test_the_last_rows_equal_the_same_rows_alone():
    x = torch.zeros(16_400, 131_072, dtype=torch.bfloat16)
    x[-3:] = torch.randn(3, 131_072) * 4
    y = torch.randint(131_072, (16_400,))
    loss, grad = loss_and_grad(fusestep.cross_entropy, x, y, reduction="none")
    alone = loss_and_grad(fusestep.cross_entropy, x[-3:].clone(), y[-3:], reduction="none")
    assert torch.equal(loss[-3:], alone[0])
    assert torch.equal(grad[-3:], alone[1])


def test_the_last_rows_scores_and_divergences():
    x = torch.zeros(16_400, 131_072, dtype=torch.bfloat16)
    x[-3:] = torch.randn(3, 131_072) * 4
    y, teacher = torch.randint(131_072, (16_400,)), torch.randn(131_072).bfloat16()

    def objective(x):
        scores = fusestep.log_probs(x, y[-len(x) :], ids=y[: len(x), None] * 0 + 7)
        return scores.entropy + scores.selected[:, 0]

    def distance(x):
        return fusestep.divergence(x, teacher.expand_as(x), beta=0.5, reduction="none")

    for function in (objective, distance):
        last = [result[-3:].clone() for result in loss_and_grad(function, x)]
        assert all(map(torch.equal, last, loss_and_grad(function, x[-3:].clone())))


def test_one_row_of_more_than_2_to_the_31_classes():
    classes = 2**31 + 40
    x, y = torch.zeros(1, classes, dtype=torch.bfloat16, requires_grad=True), classes - 2
    x.data[0, y] = 20.0
    loss, stats = fusestep.cross_entropy(x, torch.tensor([y]), return_stats=True)
    loss.backward()
    rest = (classes - 1) * math.exp(-20)
    assert loss.item() == pytest.approx(math.log1p(rest), rel=1e-6)
    assert stats.argmax.item() == y
    assert x.grad[0, y].item() == pytest.approx(-rest / (1 + rest), rel=2**-8)
    assert x.grad[0, 0] == x.grad[0, -1] == x.grad[0, y - 2**31] > 0


def test_adam_reaches_the_last_element():
    param = torch.zeros(2**31 + 8, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = fusestep.Adam(
        [param], 0.5, weight_update="stochastic", state_dtype=torch.bfloat16, max_grad_norm=math.inf
    )
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(2**15.5)
    assert param[0] == param[-1] == param[-9] == -0.5


def test_a_head_of_more_than_2_to_the_31_weights():
    head = torch.zeros(256_000, 12_288, dtype=torch.bfloat16)
    head[-2:] = torch.randn(2, 12_288)
    x = (torch.randn(2, 12_288) / 16).bfloat16()
    y = torch.tensor([255_999, 255_998])
    found = loss_and_grad(fusestep.linear_cross_entropy, x, head, y)

    def expected(x):
        logits = torch.cat([x.new_zeros(2, 255_998), x @ head[-2:].double().T], dim=1)
        return torch.nn.functional.cross_entropy(logits, y)

    for got, want in zip(found, loss_and_grad(expected, x.double()), strict=True):
        assert (got - want).norm() <= 2**-6 * want.norm()
