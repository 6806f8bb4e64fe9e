"""`ema_decay` and `ema_weights`, against the recurrence in float64."""

import contextlib
import copy
import math
import pickle

import pytest
import torch

import fusestep
from fusestep.optim import in_backward
from tests.helpers import assert_ulps
from tests.optim.test_checkpoints import assert_same, build, contents, params_of, train, transfer

BF16 = torch.bfloat16
MODES = {
    "float32": (fusestep.AdamW, torch.float32, {}),
    "float64": (fusestep.Adam, torch.float64, {}),
    "master": (fusestep.AdamW, BF16, {}),
    "split, 8-bit": (fusestep.AdamW, BF16, {"weight_update": "split", "state_dtype": "8bit"}),
    "stochastic": (fusestep.AdamW, BF16, {"weight_update": "stochastic"}),
    "Muon": (fusestep.Muon, BF16, {}),
}
# Each mode compiles kernels of its own. Muon's has masters too.
each_mode = pytest.mark.parametrize(
    "mode",
    [pytest.param(m, marks=[pytest.mark.slow] * (m in ("float64", "master"))) for m in MODES],
)


def matrices(dtype):
    """One is large enough for 8-bit moments, and one is transposed."""
    torch.manual_seed(0)
    values = torch.randn(99, 43), torch.randn(5, 7).T, torch.randn(3, 1)
    return [value.to(dtype).requires_grad_() for value in values]


def read(optimizer, params, key):
    return [optimizer.full_precision_state(param, key)[key] for param in params]


@each_mode
def test_it_follows_the_masters_with_or_without_a_gradient(backend, mode):
    kind, dtype, options = MODES[mode]
    params, plain_params = matrices(dtype), matrices(dtype)
    optimizer = kind(params, 0.05, ema_decay=0.9, skip_above=1e3, **options)
    plain = kind(plain_params, 0.05, skip_above=1e3, **options)
    exact = [param.detach().double().clone() for param in params]
    # The decay, the parameters that have a gradient, and the size of that gradient.
    for decay, moving, size in [(0.9, (0, 1), 1), (0.9, (0,), 1e4), (0.25, (1, 2), 1)]:
        optimizer.param_groups[0]["ema_decay"] = decay
        for index, (param, twin) in enumerate(zip(params, plain_params, strict=True)):
            param.grad = twin.grad = torch.randn_like(param) * size if index in moving else None
        optimizer.step()
        plain.step()
        assert optimizer.step_skipped == (size > 1)
        if size == 1:
            for average, master in zip(exact, read(optimizer, params, "master"), strict=True):
                average.mul_(decay).add_(master.double(), alpha=1 - decay)
        for found, expected in zip(read(optimizer, params, "ema"), exact, strict=True):
            assert found.dtype is torch.promote_types(dtype, torch.float32)
            assert_ulps(found, expected, 2, scale=0.25)
    assert_same(params, plain_params)


def test_edge_decays_infinite_weights_and_complex_ones(backend):
    params = [torch.tensor([-math.inf, 1e-8, 3.0]) for _ in range(3)] + [torch.full((2,), 1 + 2j)]
    start = copy.deepcopy(params)
    decays = (0, 1, 0.5, 0.5)
    groups = [{"params": [p], "ema_decay": d} for p, d in zip(params, decays, strict=True)]
    optimizer = fusestep.Adam(groups, 0.5)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    found = read(optimizer, params, "ema")
    assert_same(found[:2], [params[0], start[1]])
    torch.testing.assert_close(found[2:], [(params[i] + start[i]) / 2 for i in (2, 3)])


def test_a_weight_at_rest_may_be_in_a_graph_that_is_yet_to_run():
    optimizer = train(build(ema_decay=0.5), [0])
    resting = params_of(optimizer)[0]
    resting.grad, loss = None, resting.square().sum()
    optimizer.step()
    loss.backward()
    assert_same(resting.grad, 2 * resting.detach())


@pytest.mark.parametrize("kind", [fusestep.AdamW, fusestep.Muon])
@pytest.mark.parametrize("bucket", [0, 100, 1 << 20])
def test_in_backward_each_average_advances_once(monkeypatch, kind, bucket):
    monkeypatch.setattr(in_backward, "BUCKET_BYTES", bucket)
    results = []
    for inside in (True, False):
        params = matrices(BF16)
        optimizer = kind(params, 0.05, ema_decay=0.5)
        for used in (params, params[1:], params[:1]):
            with optimizer.step_in_backward() if inside else contextlib.nullcontext():
                sum(param.sin().sum() for param in used).backward()
            optimizer.step()  # a trainer calls it in either case
            optimizer.zero_grad()
        results.append([optimizer.state[param] for param in params])
    assert_same(*results)


def test_it_resumes_bit_for_bit_and_survives_conversion():
    first = train(build(BF16, ema_decay=0.75, skip_above=1e9), range(2))
    resumed = transfer(first, build(BF16)), pickle.loads(pickle.dumps(first))
    train(first, range(2, 4))
    for second in resumed:
        assert_same(contents(train(second, range(2, 4))), contents(first))
        assert second.param_groups[0]["skip_above"] == 1e9
    before = read(first, params_of(first), "ema")
    first.convert_state(weight_update="stochastic")
    assert_same(read(first, params_of(first), "ema"), before)


def test_without_it_nothing_more_is_stored_and_such_a_checkpoint_starts_one():
    first = train(build(BF16), range(2))
    saved = first.state_dict()
    assert saved["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq", "master"}
    assert not saved["param_groups"][0].keys() & {"ema_decay", "skip_above"}
    second = transfer(first, build(BF16, ema_decay=1.0))  # the weights arrive after the state
    start = read(first, params_of(first), "master")
    assert_same(read(train(second, [2]), params_of(second), "ema"), start)
    for group in second.param_groups:
        group["ema_decay"] = None
    assert train(second, [3]).state_dict()["state"][0].keys() == saved["state"][0].keys()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("weight_update", ["master", "split"])
def test_the_model_holds_its_average_and_gets_every_bit_back(weight_update, compiled):
    optimizer = train(build(BF16, ema_decay=0.5, weight_update=weight_update), range(3))
    params, before = params_of(optimizer), contents(optimizer)
    meaning = list(map(optimizer.full_precision_state, params))

    def doubled():
        with optimizer.ema_weights():
            return params[1] * 2

    found = torch.compile(doubled, backend="eager")() if compiled else doubled()
    assert_same(found, 2 * meaning[1]["ema"].bfloat16())
    assert not torch.equal(found, 2 * params[1])
    with pytest.raises(ZeroDivisionError), optimizer.ema_weights():
        assert_same(list(map(optimizer.full_precision_state, params)), meaning)
        params[0].data.zero_()
        raise ZeroDivisionError
    assert_same(contents(optimizer), before)


def test_only_the_named_keys_are_decoded(monkeypatch):
    optimizer = train(build(BF16, sizes=(4100,), weight_update="split", state_dtype="8bit"), [0])
    (param,) = params_of(optimizer)
    everything = optimizer.full_precision_state(param)
    assert_same(
        optimizer.full_precision_state(param, "exp_avg_sq", "step"),
        {key: everything[key] for key in ("exp_avg_sq", "step")},
    )
    monkeypatch.setattr("fusestep.optim.byte_moments.decode", None)
    assert_same(optimizer.full_precision_state(param, "master"), {"master": everything["master"]})
    with pytest.raises(ValueError, match="has no 'ema'"):
        optimizer.full_precision_state(param, "ema")


def averaged_layer():
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(1)
    optimizer = fusestep.Adam(layer.parameters(), lr=0.5, ema_decay=0.75)
    layer.weight.grad = torch.ones(1, 1)
    optimizer.step()
    return layer, optimizer


def test_autocast_does_not_keep_the_other_weights():
    layer, optimizer = averaged_layer()
    with torch.autocast("cpu"):
        before = layer(torch.ones(1)).item()
        with optimizer.ema_weights():
            inside = layer(torch.ones(1)).item()
            with pytest.raises(RuntimeError, match="inside ema_weights"):
                copy.deepcopy((layer, optimizer))
        assert (before, inside, layer(torch.ones(1)).item()) == (0.5, 0.875, 0.5)


def test_a_parameter_without_a_gradient_loses_its_average_too():
    layer, optimizer = averaged_layer()
    optimizer.zero_grad()
    optimizer.param_groups[0]["ema_decay"] = None
    optimizer.step()
    assert "ema" not in optimizer.state[layer.weight]
