"""`reporting` and `skip_above`, against norms of copies in float64."""

import contextlib
import math
import weakref

import pytest
import torch

import fusestep
from fusestep.optim import in_backward
from tests.helpers import assert_ulps, torch_peak_bytes
from tests.optim.test_average import MODES, each_mode, matrices, read
from tests.optim.test_checkpoints import assert_same, build, contents, params_of, train


def norms(tensors):
    return torch.stack([tensor.double().norm() for tensor in tensors])


def columns(report):
    return report.grad_norm, report.update_norm, report.weight_norm


@each_mode
def test_its_norms_are_those_of_copies_and_no_bit_changes(backend, mode):
    kind, dtype, options = MODES[mode]
    options = options | {"lr": 0.05, "max_grad_norm": 1.0, "skip_above": 1e3}
    params, plain_params = matrices(dtype), matrices(dtype)
    optimizer = kind(zip("abc", params, strict=True), **options)
    plain = kind(plain_params, **options)
    for size in (1, 1e25):  # the square of the second overflows float32, and it is skipped
        for param, twin in zip(params[:2], plain_params, strict=False):
            param.grad = twin.grad = torch.randn_like(param) * size
        before = read(optimizer, params[:2], "master")
        with optimizer.reporting() as report:
            optimizer.step()
        plain.step()
        after = read(optimizer, params[:2], "master")
        changes = [new.double() - old for new, old in zip(after, before, strict=True)]
        assert report.names == ["a", "b"]
        assert report.update_norm.all() == (size == 1)
        expected = [param.grad for param in params[:2]], changes, after
        for found, tensors in zip(columns(report), expected, strict=True):
            assert found.device == params[0].device
            assert_ulps(found, norms(tensors), 8 if dtype is torch.float64 else 1)
    assert_same(params, plain_params)
    assert_same(read(optimizer, params, "master"), read(plain, plain_params, "master"))


def test_long_and_empty_tensors_of_mixed_dtypes_keep_their_order(backend):
    sizes = {70_001: torch.float32, 0: torch.float32, 9: torch.bfloat16, 5: torch.float32}
    params = [torch.randn(size).to(dtype) for size, dtype in sizes.items()]
    optimizer = fusestep.AdamW(params)
    for param in params:
        param.grad = torch.randn_like(param)
    with optimizer.reporting() as report:
        optimizer.step()
    assert report.names == ["0", "1", "2", "3"]
    assert_ulps(report.grad_norm, norms(param.grad for param in params), 1)


def test_it_copies_no_weight():
    optimizer = train(build(sizes=(1 << 18,)), [0])
    with optimizer.reporting():
        assert torch_peak_bytes(optimizer.step) < 1 << 14


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("overflows", [False, True])
def test_under_a_scaler_it_is_unscaled_and_names_what_is_not_finite_first(fused, overflows):
    good, bad = (torch.ones(4, requires_grad=True) for _ in range(2))
    optimizer = fusestep.Adam([("good", good), ("bad", bad)], 0.25, fused=fused, skip_above=7.0)
    scaler, slope = torch.amp.GradScaler("cpu"), math.inf if overflows else 1.0
    scaler.scale((3 * good + slope * bad).sum()).backward()
    with optimizer.reporting() as report:
        scaler.step(optimizer)
        optimizer.zero_grad()
    update, weight = (0.0, 2.0) if overflows else (0.5, 1.5)
    expected = torch.tensor([[6, 2 * slope], [update] * 2, [weight] * 2])
    torch.testing.assert_close(torch.stack(columns(report)), expected)
    first = str(report).splitlines()[1]
    assert first.startswith("bad" if overflows else "good")
    assert first.endswith("not finite") == overflows


def test_in_backward_it_is_the_same_and_holds_no_gradient(monkeypatch):
    monkeypatch.setattr(in_backward, "BUCKET_BYTES", 100)
    reports, gradients, held = [], [], []
    for inside in (False, True):
        params = matrices(torch.float32)
        optimizer = fusestep.AdamW(params)
        params[1].register_post_accumulate_grad_hook(
            lambda param: gradients.append(weakref.ref(param.grad))
        )
        params[0].register_hook(lambda _: held.append(gradients[-1]() is not None))
        with optimizer.reporting() as report:
            with optimizer.step_in_backward() if inside else contextlib.nullcontext():
                sum(param.sin().sum() for param in params).backward()
            optimizer.step()
        reports.append(columns(report))
    assert held == [True, False]
    assert_same(*reports)


def test_a_spike_is_skipped_by_its_norm_before_clipping():
    for limits in ({}, {"max_grad_norm": 0.1}):
        optimizer = build(sizes=(4,), skip_above=2.0, **limits)
        (param,) = params_of(optimizer)
        for size, skipped in [(1.0, False), (1.001, True), (math.nan, True), (0.5, False)]:
            before, param.grad = contents(optimizer), torch.full((4,), size)
            optimizer.step()
            assert optimizer.step_skipped == skipped
            assert optimizer.grad_norm.item() == pytest.approx(2 * size, nan_ok=True)
            if skipped:
                assert_same(contents(optimizer), before)
        assert optimizer.state[param]["step"] == 2


@pytest.mark.parametrize("as_tensor", [False, True])
def test_groups_that_differ_in_their_rate_share_a_launch(backend, kernel_calls, as_tensor):
    results = []
    for kind in (fusestep.AdamW, torch.optim.AdamW):
        params = [torch.ones(5, 2), torch.ones(3), torch.ones(4, 2).T, torch.ones(7), torch.ones(1)]
        rates = [torch.tensor(i / 8) if as_tensor else i / 8 for i in range(5)]
        groups = [
            {"params": [param], "lr": rate, "weight_decay": index % 2 / 4}
            for index, (param, rate) in enumerate(zip(params, rates, strict=True))
        ]
        for param in params:
            param.grad = torch.ones(param.shape)
        kind(groups, foreach=False).step()
        results.append(params)
    torch.testing.assert_close(*results)
    assert len(kernel_calls) == 3  # one for each decay, and one for the transposed parameter


@pytest.mark.parametrize("zeroes_first", [False, True])
def test_a_scalers_skip_is_reported_inside_the_block(zeroes_first):
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = fusestep.Adam([weight])
    scaler = torch.amp.GradScaler("cpu")
    with optimizer.reporting() as report:
        for factor in (1.0, torch.inf):
            scaler.scale((weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            if zeroes_first:
                optimizer.zero_grad(set_to_none=False)
            assert report.grad_norm.tolist() == [2 * factor]


def test_a_scalers_skip_is_not_reported_from_gradients_that_the_model_has_zeroed():
    model = torch.nn.Linear(4, 1)
    optimizer = fusestep.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(4)).sum() * torch.inf).backward()
    with pytest.raises(RuntimeError, match="zeroed before"), optimizer.reporting():
        scaler.step(optimizer)
        model.zero_grad(set_to_none=False)
