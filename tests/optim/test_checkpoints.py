import copy
import io
import pickle
from pathlib import Path

import pytest
import torch

import fusestep

MODES = {
    "float32": (torch.float32, {"amsgrad": True}),
    "float64": (torch.float64, {}),
    "master": (torch.bfloat16, {"max_grad_norm": 1.0}),
    "float16": (torch.float16, {}),
    "stochastic": (torch.bfloat16, {"weight_update": "stochastic", "seed": 7}),
    "narrow moments": (torch.bfloat16, {"state_dtype": torch.bfloat16, "amsgrad": True}),
    "8 bytes": (torch.bfloat16, {"weight_update": "stochastic", "state_dtype": torch.bfloat16}),
}


def build(dtype=torch.float32, kind=fusestep.AdamW, **options):
    params = [torch.linspace(-1, 1, n).to(dtype).requires_grad_() for n in (6, 35)]
    return kind([{"params": [p]} for p in params], lr=0.01, **options)


def params_of(optimizer):
    return [group["params"][0] for group in optimizer.param_groups]


def train(optimizer, steps):
    for step in steps:
        for p in params_of(optimizer):
            p.grad = (torch.arange(p.numel()) * 7 % 11 - 3.0 * step).to(p.dtype)
        optimizer.step()
    return optimizer


def contents(optimizer):
    return copy.deepcopy((params_of(optimizer), optimizer.state_dict()["state"]))


def assert_same(a, b):
    torch.testing.assert_close(a, b, atol=0, rtol=0)


def transfer(source, destination):
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    destination.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for old, new in zip(params_of(source), params_of(destination), strict=True):
        new.data.copy_(old)
    return destination


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("route", ["torch.save", "pickle", "deepcopy"])
def test_resuming_is_bit_for_bit(backend, mode, route):
    dtype, options = MODES[mode]
    first = train(build(dtype, **options), range(3))
    second = {
        "torch.save": lambda: transfer(first, build(dtype)),
        "pickle": lambda: pickle.loads(pickle.dumps(first)),
        "deepcopy": lambda: copy.deepcopy(first),
    }[route]()
    assert_same(contents(train(second, range(3, 6))), contents(train(first, range(3, 6))))


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("fused", [False, True])
def test_checkpoints_pass_to_torch_and_back(name, fused):
    def new(module):
        return build(kind=getattr(module, name), weight_decay=0.1, amsgrad=True, fused=fused)

    ours = train(transfer(train(new(torch.optim), range(2)), new(fusestep)), range(2, 4))
    back = train(transfer(ours, new(torch.optim)), range(4, 6))
    torch.testing.assert_close(contents(back), contents(train(new(torch.optim), range(6))))


def test_a_bfloat16_torch_checkpoint_gains_masters_and_keeps_live_options():
    theirs = train(build(torch.bfloat16, torch.optim.AdamW, eps=0.5), range(2))
    ours = build(torch.bfloat16, max_grad_norm=3.0, seed=9)
    transfer(theirs, ours)  # the model's weights arrive after the optimizer's state
    group = ours.param_groups[0]
    assert (group["eps"], group["max_grad_norm"], group["seed"]) == (0.5, 3.0, 9)
    group["lr"] = 0.0
    state = train(ours, [2]).state[group["params"][0]]
    assert {tensor.dtype for tensor in state.values()} == {torch.float32}
    assert_same(state["master"], params_of(theirs)[0].detach().float())


def test_the_end_of_a_linear_schedule_loads_and_steps_as_in_torch():
    results = []
    for kind in (fusestep.AdamW, torch.optim.AdamW):
        optimizer = build(kind=kind)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, anneal_strategy="linear")
        for step in range(10):
            train(optimizer, [step])
            schedule.step()
        assert optimizer.param_groups[0]["lr"] < 0
        results.append(contents(train(transfer(optimizer, build(kind=kind)), [10])))
    torch.testing.assert_close(*results)


def test_a_loaded_checkpoint_is_not_shared_and_hooks_run():
    source, destination, events = train(build(), range(2)), build(), []
    destination.register_load_state_dict_pre_hook(lambda *_: events.append("before"))
    destination.register_load_state_dict_post_hook(lambda *_: events.append("after"))
    before = contents(source)
    destination.load_state_dict(source.state_dict())
    train(destination, range(2))
    assert_same(contents(source), before)
    assert events == ["before", "after"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c["state"][1].update(exp_avg=torch.ones(3)), r"exp_avg of parameter 1.*\[3\]"),
        (lambda c: c["state"][1].update(master=torch.ones(3)), r"master of parameter 1.*\[35\]"),
        (lambda c: c["state"][1].pop("step"), "lacks 'step'"),
        (lambda c: c["state"].update({1: {"momentum_buffer": 1}}), "expected Adam's"),
        (lambda c: c["param_groups"][1].update(fusestep_version=2), "format version 2"),
        (lambda c: c["param_groups"][1].update(lr=-1), "lr is -1"),
        (lambda c: c["param_groups"][1]["params"].append(2), "has 2 parameters"),
        (lambda c: c["param_groups"].pop(), "has 1 parameter groups"),
        (lambda c: c.pop("state"), "lacks 'state'"),
    ],
)
def test_a_refused_checkpoint_leaves_the_optimizer_as_it_was(damage, message):
    checkpoint = train(build(torch.bfloat16, eps=0.5), range(3)).state_dict()
    damage(checkpoint)
    optimizer = train(build(torch.bfloat16), range(1))
    before = contents(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert_same(contents(optimizer), before)
    assert optimizer.param_groups[0]["eps"] == 1e-8


@pytest.mark.parametrize("mode", MODES)
def test_the_version_1_file_loads_whole(mode):
    """The file holds each mode after three steps. It must never be written again."""
    saved = torch.load(Path(__file__).parent / "data" / "version_1.pt", weights_only=True)[mode]
    optimizer = build(MODES[mode][0])
    optimizer.load_state_dict(saved)
    loaded = optimizer.state_dict()
    assert_same(loaded["state"], saved["state"])
    for found, expected in zip(loaded["param_groups"], saved["param_groups"], strict=True):
        assert expected.pop("fusestep_version") == 1
        assert expected.items() <= found.items()
    assert all(state["step"] == 4 for state in train(optimizer, [3]).state.values())
