"""Each refusal holds inside a compiled function too, where a `with` may be traced and not run."""

import copy

import pytest
import torch

import fusestep
from tests.optim.test_checkpoints import assert_same


def in_backward(optimizer, weight):
    with optimizer.step_in_backward():
        weight.sin().sum().backward()


def scaled_in_backward(optimizer, weight):
    with optimizer.step_in_backward():
        (weight.sum() * torch.full((), 8.0)).backward()


def unseen_backward(optimizer, weight):
    with optimizer.step_in_backward():
        weight.sum()


def nested_in_backward(optimizer, weight):
    with optimizer.step_in_backward():
        in_backward(optimizer, weight)


def nested_reports(optimizer, weight):
    with optimizer.reporting(), optimizer.reporting():
        optimizer.step()


def averaged(action):
    def run(optimizer, weight):
        with optimizer.ema_weights():
            action(optimizer, weight)

    return run


def step(optimizer, weight):
    optimizer.step()


def step_with(**options):
    def run(optimizer, weight):
        optimizer.param_groups[0].update(options)
        optimizer.step()

    return run


def sparse_step(optimizer, weight):
    weight.grad = weight.grad.to_sparse()
    optimizer.step()


def step_of_shared_memory(optimizer, weight):
    optimizer.param_groups[1]["params"][0].data = weight.data[1:]
    in_backward(optimizer, weight)


EMA = {"ema_decay": 0.5}
REFUSALS = [
    ({"max_grad_norm": 1.0}, in_backward, "with max_grad_norm"),
    ({"skip_above": 9.0}, in_backward, "with skip_above"),
    ({}, scaled_in_backward, "loss scaler"),
    ({}, unseen_backward, "did not see backward"),
    ({}, nested_in_backward, "step_in_backward is open already"),
    ({}, step_of_shared_memory, "overlap in memory"),
    ({}, nested_reports, "reporting is open already"),
    ({}, averaged(step), "no group has an ema_decay"),
    (EMA, averaged(step), "step cannot be used inside"),
    (EMA, averaged(in_backward), "step_in_backward cannot be used inside"),
    (EMA, averaged(averaged(step)), "ema_weights cannot be used inside"),
    (EMA, averaged(lambda o, _: o.load_state_dict(o.state_dict())), "load_state_dict cannot"),
    (EMA, averaged(lambda o, _: o.convert_state(state_dtype="8bit")), "convert_state cannot"),
    ({}, step_with(ema_decay=1.5), "ema_decay is 1.5"),
    ({}, step_with(skip_above=0), "skip_above is 0"),
    ({}, step_with(skip_above=1.0), "skip_above differs"),
    ({}, step_with(lr=-2), "lr is -2"),
    ({}, sparse_step, "is sparse"),
]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("options", "run", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_it_raises_and_changes_nothing(options, run, message, compiled):
    weight, other = (torch.ones(3, requires_grad=True) for _ in range(2))
    optimizer = fusestep.AdamW([{"params": [weight]}, {"params": [other]}], 0.1, **options)
    weight.grad = torch.ones(3)
    optimizer.step()
    before = copy.deepcopy((weight, optimizer.state[weight]))
    torch.compiler.reset()
    with pytest.raises((RuntimeError, ValueError), match=message):
        (torch.compile(run, backend="eager") if compiled else run)(optimizer, weight)
    assert_same((weight, optimizer.state[weight]), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_parameter_made_in_inference_mode(dtype):
    with torch.inference_mode():
        param = torch.ones(4, dtype=dtype)
        param.grad = torch.ones_like(param)
    optimizer = fusestep.Adam([param], 0.5)
    with pytest.raises(RuntimeError, match="parameter 0 was made in inference mode"):
        optimizer.step()
    assert param.tolist() == [1] * 4
    assert not optimizer.state
