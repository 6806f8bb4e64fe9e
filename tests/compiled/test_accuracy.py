"""The losses keep their accuracy when the approximate instructions are at their worst."""

import pytest
import torch

import fusestep
from fusestep import check
from tests.helpers import assert_loss_matches_torch
from tests.loss.post_training import assert_close_to_float64, torch_divergence, torch_scores
from tests.ptxsim.driver import settings

CLASSES = 131072
ROWS = torch.stack([torch.linspace(0, top, CLASSES) for top in (1e-3, 1, 3, -1)])
TARGET = torch.tensor([0, 70_001, CLASSES - 1, 5])


@pytest.fixture(autouse=True, params=["high", "low"])
def _worst_approximations(request, monkeypatch):
    monkeypatch.setattr(settings, "approximation", request.param)


# Each takes seconds to compile, and differs only in its dtype from a case that is not listed.
IN_ANOTHER_DTYPE = {
    "cross-entropy, wide rows, float16",
    "cross-entropy, narrow rows, float32",
    "cross-entropy, narrow rows, float64",
    "cross-entropy, classes on axis 1, float64",
    "cross-entropy, classes on axis 1, float16",
    "cross-entropy, dense target, float64",
    "cross-entropy, dense target, bfloat16",
    "Adam and gradient norm, float64",
    "Adam and gradient norm, float16",
    "token scores, float32",
    "divergence at beta 0, float32",
    "divergence at beta 0.5, float32",
    "divergence at beta 1, bfloat16",
}


@pytest.mark.parametrize("repeats", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_cases_of_fusestep_check(repeats, monkeypatch):
    cases = dict(check._checks())
    assert cases.keys() > IN_ANOTHER_DTYPE
    chosen = [(name, case) for name, case in cases.items() if (name in IN_ANOTHER_DTYPE) == repeats]
    monkeypatch.setattr(check, "_checks", lambda: chosen)
    monkeypatch.setattr(check, "_device_for", lambda backend: "cpu")
    assert check.run_checks("gpu") == 0


def test_logits_that_rise_along_the_row():
    """Each is a new maximum. Rescaling the sum for each would add up the exponentials' errors."""
    assert_loss_matches_torch(fusestep.cross_entropy, ROWS, TARGET, reduction="none")


def test_scores_of_rising_logits():
    ours, exact = (lambda x, f=f: f(x, TARGET) for f in (fusestep.log_probs, torch_scores))
    assert_close_to_float64(ours, exact, [ROWS], 16)


def test_the_divergence_of_rising_logits():
    ours, exact = (
        lambda x, f=f: f(x, ROWS.roll(1, 0), beta=0.5, reduction="none")
        for f in (fusestep.divergence, torch_divergence)
    )
    assert_close_to_float64(ours, exact, [ROWS], 32)
