import copy
import io
import itertools
import pickle
from collections import UserDict, UserList
from decimal import Decimal
from enum import StrEnum
from fractions import Fraction
from pathlib import Path

import numpy as np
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


def build(dtype=torch.float32, kind=fusestep.AdamW, sizes=(6, 35), **options):
    params = [torch.linspace(-1, 1, n).to(dtype).requires_grad_() for n in sizes]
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


@pytest.mark.parametrize(
    ("mode", "route"),
    [
        *itertools.product(MODES, ["torch.save"]),
        # Both carry the state as it is, whatever the mode.
        *itertools.product(["master", "8 bytes"], ["pickle", "deepcopy"]),
    ],
)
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


def named(*groups, **options):
    model = torch.nn.ParameterDict([(name, torch.ones(9).bfloat16()) for name in "".join(groups)])
    groups = [{"params": [(name, model[name]) for name in names]} for names in groups]
    return model, fusestep.AdamW(groups, **options)


def step_by_name(model, optimizer):
    for name, param in model.items():
        param.grad = torch.arange(9).bfloat16() - ord(name) % 8
    optimizer.step()
    return {name: (param, optimizer.state[param]) for name, param in model.items()}


@pytest.mark.parametrize("groups", [("ba", "c"), ("c", "b", "a"), ("cab",)])
def test_named_parameters_load_by_name_in_the_checkpoints_groups(groups):
    first, second = named("ab", "c", weight_update="stochastic"), named(*groups)
    first[1].param_groups[1]["lr"] = 0.1
    step_by_name(*first)
    second[0].load_state_dict(first[0].state_dict())
    second[1].load_state_dict(first[1].state_dict())
    assert second[1].state_dict()["param_groups"] == first[1].state_dict()["param_groups"]
    assert_same(step_by_name(*second), step_by_name(*first))


def test_names_stay_with_their_parameters_through_torchs_set_state_dict():
    from torch.distributed.checkpoint import state_dict as by_name

    first, second = named("abc"), named("cab")
    step_by_name(*first)
    second[0].load_state_dict(first[0].state_dict())
    by_name.set_optimizer_state_dict(*second, by_name.get_optimizer_state_dict(*first))
    assert second[1].param_groups[0]["param_names"] == ["c", "a", "b"]
    assert_same(step_by_name(*second), step_by_name(*first))


def test_other_names_load_by_position_as_in_torch():
    first, second = named("ab"), named("xy")
    step_by_name(*first)
    second[1].load_state_dict(first[1].state_dict())
    assert_same(second[1].state[second[0]["y"]], first[1].state[first[0]["b"]])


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


def test_options_of_other_libraries_types_are_stored_as_plain_values():
    class Number(float):  # as ruamel.yaml has
        pass

    options = {
        "betas": UserList([Number(0.5), np.float32(0.75)]),  # a sequence, as OmegaConf has
        "eps": Decimal("0.125"),
        "weight_decay": Fraction(1, 4),
        "amsgrad": np.True_,
        "seed": np.int64(3),
        "weight_update": StrEnum("Update", {"HALVES": "split"}).HALVES,
    }
    first = build(torch.bfloat16, **options)
    first.param_groups[1]["notes"] = UserDict(layers=np.arange(2))
    torch.optim.lr_scheduler.LambdaLR(first, np.cos)
    second = transfer(train(first, [0]), build(torch.bfloat16))
    expected = {"betas": [0.5, 0.75], "eps": 0.125, "weight_decay": 0.25, "amsgrad": True}
    expected |= {"seed": 3, "weight_update": "split", "notes": {"layers": [0, 1]}}
    assert {key: second.param_groups[1][key] for key in expected} == expected
    assert_same(contents(train(second, [1])), contents(train(first, [1])))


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
        (lambda c: c["param_groups"][1].update(fusestep_version=3), "format version 3"),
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


LEAN = {
    "master": {"weight_update": "master", "state_dtype": None},
    "split": {"weight_update": "split", "state_dtype": None},
    "split, 8-bit": {"weight_update": "split", "state_dtype": "8bit"},
    "stochastic, 8-bit": {"weight_update": "stochastic", "state_dtype": "8bit"},
}


def lean(mode, steps=range(3), **options):
    return train(build(torch.bfloat16, sizes=(6, 4100), **LEAN[mode], **options), steps)


@pytest.mark.parametrize("mode", [*LEAN][1:])
def test_lean_modes_resume_bit_for_bit(mode):
    first = lean(mode, amsgrad=True)
    resumed = transfer(first, lean("master", ())), pickle.loads(pickle.dumps(first))
    train(first, range(3, 6))
    for second in resumed:
        assert_same(contents(train(second, range(3, 6))), contents(first))


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(LEAN, 2)))
def test_a_run_resumes_in_another_mode(old, new):
    first = lean(old)
    now, at_the_step = (transfer(first, lean(new, ())) for _ in range(2))
    now.convert_state(**LEAN[new])
    assert now.state[params_of(now)[1]].keys() == lean(new).state_dict()["state"][1].keys()
    found, expected = (o.full_precision_state(params_of(o)[1]) for o in (now, first))
    if "stochastic" in new:
        expected["master"] = params_of(first)[1].detach().float()
    torch.testing.assert_close(found.pop("master"), expected.pop("master"), atol=0, rtol=2**-23)
    rounds = "8-bit" in new and "8-bit" not in old
    torch.testing.assert_close(found, expected, atol=1e-5 * rounds, rtol=rounds / 16)
    for group in at_the_step.param_groups:
        group.update(LEAN[new])
    assert_same(contents(train(now, [3])), contents(train(at_the_step, [3])))


def test_a_mode_that_changed_since_the_last_step_loads():
    first = lean("master")
    for group in first.param_groups:
        group.update(LEAN["split, 8-bit"])
    second = transfer(first, lean("master", ()))
    first.load_state_dict(first.state_dict())
    assert_same(contents(train(second, [3])), contents(train(first, [3])))


def test_a_master_that_is_a_tie_survives_conversion():
    optimizer = lean("master")
    param = params_of(optimizer)[0]
    ties = torch.tensor([1, 3, -1, -3, 5, 7]) / 256
    optimizer.state[param]["master"] = master = ties + ties.sign()
    param.data.copy_(master)
    for mode in ("split", "master"):
        optimizer.convert_state(weight_update=mode)
        found = optimizer.full_precision_state(param)["master"]
        torch.testing.assert_close(found, master, atol=0, rtol=2**-23)


def test_full_precision_state_is_a_copy_of_what_the_next_step_would_see():
    optimizer = lean("master", ())
    param = params_of(optimizer)[1]
    assert not optimizer.full_precision_state(param)["exp_avg"].any()
    assert not optimizer.state
    train(optimizer, [0])
    param.data[0], before = 7.0, copy.deepcopy(optimizer.state[param])
    state = optimizer.full_precision_state(param)
    assert state["master"][0] == 7
    assert_same(state["master"][1:], before["master"][1:])
    for tensor in state.values():
        tensor.zero_()
    assert_same(optimizer.state[param], before)
    with pytest.raises(ValueError, match="not one of"):
        optimizer.full_precision_state(torch.ones(1))


def test_a_refused_conversion_changes_nothing():
    optimizer = train(build(torch.float16), [0])
    with pytest.raises(ValueError, match="float16"):
        optimizer.convert_state(weight_update="split")
    with pytest.raises(TypeError, match="lr"):
        optimizer.convert_state(lr=1)
    assert optimizer.param_groups[0]["weight_update"] == "master"


@pytest.mark.parametrize("mode", [*LEAN][1:])
def test_the_version_2_file_keeps_its_meaning(mode):
    """It holds each mode after three steps, and what it stood for. Never write it again."""
    saved = torch.load(Path(__file__).parent / "data" / "version_2.pt", weights_only=True)[mode]
    optimizer = lean("master", ())
    optimizer.load_state_dict(saved["optimizer"])
    for param, value in zip(params_of(optimizer), saved["params"], strict=True):
        param.data.copy_(value)
    assert_same(list(map(optimizer.full_precision_state, params_of(optimizer))), saved["meaning"])
