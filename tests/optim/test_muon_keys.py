"""Each key of a group is obeyed or refused, and a checkpoint of 0.3 resumes as it would have."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, OneCycleLR

import fusestep
from tests.optim.test_checkpoints import assert_same
from tests.optim.test_muon import F64, matrices, params_of, train
from tests.test_released import load


@pytest.mark.parametrize(
    "schedule",
    [lambda o: OneCycleLR(o, 0.1, total_steps=20), lambda o: CyclicLR(o, 0.01, 0.1, 4)],
    ids=["one cycle", "cyclic"],
)
def test_a_cycled_momentum_is_adamws_beta1(schedule):
    def ours(matrix, vector):
        return fusestep.Muon([{"params": [matrix]}, {"params": [vector], "algorithm": "adamw"}])

    def torchs(_, vector):
        return torch.optim.AdamW([vector], weight_decay=0.1)

    vectors = []
    for build in (ours, torchs):
        matrix, vector = matrices(F64, [(3, 4), (7,)])
        optimizer = build(matrix, vector)
        scheduler = schedule(optimizer)
        for step in range(19):
            vector.grad = torch.randn(7, dtype=F64, generator=torch.manual_seed(step))
            optimizer.step()
            scheduler.step()
            optimizer.load_state_dict(optimizer.state_dict())
        vectors.append(vector)
    torch.testing.assert_close(*vectors, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("keys", "arguments", "meant"),
    [
        ({"use_muon": False}, {"momentum": 0.5, "eps": 0.1, "cautious_decay": True}, {}),
        ({"algorithm": "adamw", "momentum": 0.5}, {}, {"betas": (0.5, 0.999)}),
        ({"use_muon": False}, {"adamw_betas": (0.5, 0.6)}, {"betas": (0.5, 0.6)}),
        ({"use_muon": False}, {"adamw_eps": 0.1}, {"eps": 0.1}),
        ({"use_muon": False, "eps": 0.3, "maximize": True}, {"adamw_eps": 0.1}, None),
    ],
)
def test_what_an_adamw_group_takes(keys, arguments, meant):
    meant = {"eps": 0.3, "maximize": True} if meant is None else meant
    ours = fusestep.Muon([{"params": matrices(F64), **keys}], 0.1, **arguments)
    torchs = torch.optim.AdamW(matrices(F64), 0.1, weight_decay=0.1, **meant)
    ours = pickle.loads(pickle.dumps(ours))
    torch.testing.assert_close(train(ours, range(3))[0], train(torchs, range(3))[0])


MUONS = {"cautious_decay": True, "nesterov": True, "ns_steps": 3, "ns_coefficients": (1, 2, 3)}
MUONS |= {"adjust_lr_fn": "original", "gemm_dtype": F64, "flatten": True, "transposed": True}
ADAMWS = {"betas": (0.9, 0.9), "amsgrad": True, "maximize": True, "differentiable": True}


@pytest.mark.parametrize(
    ("algorithm", "key", "value"),
    [("adamw", *pair) for pair in (MUONS | {"parts": 2, "use_muon": True, "momentum": 1}).items()]
    + [("muon", *pair) for pair in (ADAMWS | {"decoupled_weight_decay": False}).items()]
    + [("muon", "parts", parts) for parts in (0, 3, [1, 2], [], "2")],
)
def test_a_key_that_cannot_apply_is_refused_whenever_it_comes(algorithm, key, value):
    (param,) = matrices(shapes=[(4, 6)])
    message = "betas" if key == "momentum" else key
    with pytest.raises(ValueError, match=message):
        fusestep.Muon([{"params": [param], "algorithm": algorithm, key: value}])
    optimizer = fusestep.Muon([{"params": [param], "algorithm": algorithm}])
    optimizer.param_groups[0][key] = value
    with pytest.raises(ValueError, match=message):
        train(optimizer, [0])
    assert not optimizer.state


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"adamw_betas": (0.9, 0.9)}, 'takes "betas"'),
        ({"fused": True}, "as an argument"),
        ({"use_muon": False, "momentum": 0.5, "betas": (0.9, 0.9)}, "disagree"),
    ],
)
def test_keys_in_the_wrong_place(keys, message):
    with pytest.raises(ValueError, match=message):
        fusestep.Muon([{"params": matrices(), **keys}])


@pytest.mark.parametrize(
    ("shape", "keys", "axis", "sizes"),
    [
        ((18, 5), {"parts": 3}, 0, 6),
        ((150, 131), {"parts": [130, 13, 7]}, 0, [130, 13, 7]),
        ((5, 18), {"parts": 3, "transposed": True}, 1, 6),
        ((3, 14, 5), {"parts": 2, "flatten": False}, 1, 7),
        ((3, 5, 14), {"parts": 2, "flatten": False, "transposed": True}, 2, 7),
        ((12, 2, 3), {"parts": 2, "flatten": True}, 0, 6),
        ((5, 20), {"transposed": True}, 1, 20),
    ],
)
def test_parts_and_transposes_step_as_separate_linear_layers_do(shape, keys, axis, sizes):
    def separate(tensor):
        parts = tensor.detach().split(sizes, axis)
        return [(part.mT if keys.get("transposed") else part).clone() for part in parts]

    fused = matrices(shapes=[shape] * 2)
    apart = [part for param in fused for part in separate(param)]
    for param in fused:
        param.grad = torch.randn(shape)
    for part, grad in zip(apart, [g for p in fused for g in separate(p.grad)], strict=True):
        part.grad = grad
    fusestep.Muon([{"params": fused, **keys}], 1.0).step()
    fusestep.Muon([{"params": apart, "flatten": keys.get("flatten")}], 1.0).step()
    found = [part for param in fused for part in separate(param)]
    torch.testing.assert_close(found, apart, atol=1e-4, rtol=0)


def regrouped_model():
    """0.3 gave Muon the actor and the depthwise filters, and had no group for inputs first."""
    torch.manual_seed(0)
    body = nn.Sequential(
        nn.ConvTranspose1d(4, 8, 3),
        nn.Conv1d(8, 8, 3, groups=8),
        nn.Linear(70, 64),
        nn.Linear(64, 8),
    )
    model = nn.ModuleDict({"body": body, "actor": nn.Linear(8, 4), "critic": nn.Linear(8, 2)})
    model.positions = nn.Parameter(torch.randn(2, 3, 8))
    return model


@pytest.mark.parametrize("cycles", [False, True])
def test_a_run_of_0_3_resumes_in_its_own_groups(cycles):
    saved = load("muon_097a349")[f"cycles={cycles}"]
    model = regrouped_model()
    model.load_state_dict(saved["model"])
    groups = fusestep.muon_groups(model)
    groups[0]["parts"] = 2  # which must not spread to the matrices that join this one
    optimizer = fusestep.Muon(groups)
    assert [len(group["params"]) for group in optimizer.param_groups] == [1, 1, 11]
    optimizer.load_state_dict(saved["optimizer"])
    again = fusestep.Muon(fusestep.muon_groups(copy.deepcopy(model)))
    again.load_state_dict(optimizer.state_dict())

    found = train(optimizer, [2])
    assert_same(train(again, [2]), found)
    assert_same(train(saved["pickled"], [2]), found)
    muons = sum(len(group["params"]) for group in optimizer.param_groups[:-1])
    compared = muons if cycles else None  # 0.3 ignored the cycled beta1
    torch.testing.assert_close(found[0][:compared], saved["next"][:compared], atol=1e-5, rtol=0)
    assert ("momentum" in optimizer.param_groups[-1]) == cycles


def test_the_manuals_way_to_resume_a_scheduler_when_the_groups_are_fewer():
    def scheduled(optimizer):
        return LambdaLR(optimizer, lambda step: 0.5**step)

    model = regrouped_model()
    first = fusestep.Muon(fusestep.muon_groups(model, adamw=model["body"][0]))
    scheduler = scheduled(first)
    train(first, [0])
    scheduler.step()
    second = fusestep.Muon(fusestep.muon_groups(copy.deepcopy(model)))
    second.load_state_dict(first.state_dict())
    resumed = scheduled(second)
    second.load_state_dict(first.state_dict())
    resumed.load_state_dict(scheduler.state_dict())
    for step in (1, 2):
        assert_same(train(second, [step]), train(first, [step]))
        resumed.step()
        scheduler.step()


def test_a_refused_checkpoint_leaves_the_groups_as_they_were():
    checkpoint = load("muon_097a349")["cycles=False"]["optimizer"]
    checkpoint["state"][0]["momentum_buffer"] = torch.zeros(3)
    optimizer = fusestep.Muon(fusestep.muon_groups(regrouped_model()))
    groups, params = optimizer.param_groups, params_of(optimizer)
    with pytest.raises(ValueError, match="momentum_buffer"):
        optimizer.load_state_dict(checkpoint)
    assert optimizer.param_groups is groups
    assert list(map(id, params_of(optimizer))) == list(map(id, params))
