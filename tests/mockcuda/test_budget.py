"""What each public call may ask of a card, at the sizes of real models."""

from typing import NamedTuple

import pytest

from .cases import CASES
from .costs import count


class Budget(NamedTuple):
    kernels: int  # Launches of Triton's.
    operations: int  # Launches of torch's, GEMMs included.
    gemms: float = 0  # In products of the whole head. It must be met exactly.
    uploads: int = 0
    over_ideal: float | None = None  # The modelled time, over the best that torch.compile could do.


BUDGETS = {
    "logits 8192x128256": {
        "cross_entropy": Budget(3, 3, over_ideal=1.05),
        "log_probs": Budget(3, 14),
        "tensor temperature": Budget(3, 22),
        "divergence": Budget(2, 12),
        "top-k teacher": Budget(5, 138),
    },
    "linear 8192x2048x128256": {
        "mean": Budget(9, 41, gemms=3, over_ideal=1.15),
        "half ignored, on the host": Budget(6, 26, gemms=1.5, uploads=3),
        "float32 head": Budget(9, 42, gemms=3, over_ideal=1.15),
        "frozen head": Budget(9, 28, gemms=2, over_ideal=1.15),
        "LoRA of rank 16": Budget(9, 48, gemms=2 + 3 * 16 / 2048),
        "one chunk": Budget(5, 31, gemms=3 / 8),
    },
    "scores 8192x2048x128256": {
        "trained head": Budget(15, 71, gemms=4),
        "room for the logits": Budget(5, 25, gemms=3, over_ideal=1.15),
        "frozen head": Budget(9, 59, gemms=2, over_ideal=1.15),
        "expected to be summed": Budget(9, 70, gemms=3, over_ideal=1.15),
        "32 ids": Budget(15, 312, gemms=4),
        "support of 32": Budget(18, 214, gemms=4),
        "tensor temperature": Budget(15, 79, gemms=4),
    },
    "distillation 8192x2048x128256": {
        "whole teacher": Budget(22, 70, gemms=4),
        "with hard labels": Budget(70, 171, gemms=4),
        "unreduced": Budget(31, 79, gemms=6),
        "top-k teacher": Budget(30, 355, gemms=3, over_ideal=1.15),
        "top k, with hard labels": Budget(80, 593, gemms=3),
        "linear_top_k, 32": Budget(10, 117, gemms=1),
    },
    "adamw Llama 1B": {
        "step": Budget(2, 0, uploads=1),
        "max_grad_norm": Budget(4, 12, uploads=2),
    },
}
HEAD_FLOPS = 2 * 8192 * 2048 * 128256


@pytest.mark.parametrize(
    ("case", "name"), [(case, name) for case, budgets in BUDGETS.items() for name in budgets]
)
def test_a_call_keeps_to_its_budget(card, case, name):
    card.is_dry = True
    budget = BUDGETS[case][name]
    call = CASES[case]()[name]
    found = count(card, call.run)
    assert found.kinds["wait"] == 0
    assert 0 < found.kinds["triton"] <= budget.kernels
    assert found.kinds["torch"] <= budget.operations
    assert found.kinds["upload"] <= budget.uploads
    assert found.total.flops == pytest.approx(budget.gemms * HEAD_FLOPS)
    assert budget.over_ideal is None or found.seconds <= budget.over_ideal * call.ideal


def test_a_tensor_temperature_costs_no_more_than_a_number(card):
    card.is_dry = True
    calls = CASES["scores 8192x2048x128256"]()
    tensor, number = (
        count(card, calls[name].run) for name in ("tensor temperature", "trained head")
    )
    assert tensor.seconds <= 1.05 * number.seconds
