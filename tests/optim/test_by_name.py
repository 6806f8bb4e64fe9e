"""Checkpoints whose parameters are matched by name."""

import pytest
import torch

import fusestep


def named(order, prefix=""):
    return [(prefix + name, torch.nn.Parameter(torch.ones(2))) for name in order]


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod."])
def test_a_wrappers_prefix_is_no_other_name(prefix):
    saved = fusestep.AdamW(params := named("ab", prefix))
    for value, (_, param) in zip((1.0, 100.0), params, strict=True):
        param.grad = torch.full((2,), value)
    saved.step()
    optimizer = fusestep.AdamW(params := named("ba"))
    optimizer.load_state_dict(saved.state_dict())
    assert optimizer.state[dict(params)["a"]]["exp_avg"].tolist() == pytest.approx([0.1, 0.1])
    assert optimizer.param_groups[0]["param_names"] == ["a", "b"]


def test_groups_are_not_reordered_under_a_scheduler():
    saved, optimizer = (
        fusestep.AdamW([{"params": [pair]} for pair in named(order)]) for order in ("ab", "ba")
    )
    torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step: 1, lambda step: 0.5])
    with pytest.raises(ValueError, match="in another order"):
        optimizer.load_state_dict(saved.state_dict())


def test_groups_that_differ_in_an_unsaved_option_are_not_joined():
    a, b = named("ab")
    optimizer = fusestep.AdamW([{"params": [a]}, {"params": [b], "ema_decay": 0.9}])
    with pytest.raises(ValueError, match="whose ema_decay differs"):
        optimizer.load_state_dict(torch.optim.AdamW([a, b]).state_dict())


def test_a_group_that_is_added_after_a_load_has_the_loaded_limit():
    optimizer = fusestep.AdamW(named("a"))
    optimizer.load_state_dict(fusestep.AdamW(named("a"), skip_above=5.0).state_dict())
    optimizer.add_param_group({"params": named("b")})
    assert optimizer.param_groups[1]["skip_above"] == 5
