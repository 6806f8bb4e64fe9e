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


def test_the_cases_of_fusestep_check(monkeypatch):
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
