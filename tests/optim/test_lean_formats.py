"""Split masters and 8-bit moments."""

import math

import pytest
import torch

import fusestep
from fusestep._kernels import use_backend
from tests.helpers import DTYPES, assert_ulps

BF16 = torch.bfloat16


def step(optimizer, *grads):
    for param, grad in zip(optimizer.param_groups[0]["params"], grads, strict=True):
        param.grad = grad.to(param.dtype)
    optimizer.step()


def state_bytes(optimizer, param):
    return sum(tensor.nbytes for tensor in optimizer.state[param].values()) / param.numel()


@pytest.mark.parametrize("state_dtype", [None, BF16, "8bit"], ids=str)
@pytest.mark.needs_compiler
def test_a_split_master_takes_the_whole_masters_steps(backend, state_dtype):
    starts = [torch.randn(shape).to(BF16) for shape in ((67, 131), 5, (2, 3, 4, 5))]
    starts[2] = starts[2].contiguous(memory_format=torch.channels_last)
    whole, split = ([p.clone() for p in starts] for _ in range(2))
    first = fusestep.AdamW(whole, 1e-3, state_dtype=state_dtype)
    second = fusestep.AdamW(split, 1e-3, state_dtype=state_dtype, weight_update="split")
    for _ in range(3):
        grads = list(map(torch.randn_like, starts))
        step(first, *grads)
        step(second, *grads)
    for a, b in zip(whole, split, strict=True):
        master = first.state[a]["master"]
        assert torch.equal(second.full_precision_state(b)["master"], master)
        assert torch.equal((b.float() - master).abs(), (a.float() - master).abs())
    expected = {None: 10, BF16: 6, "8bit": 4.08}[state_dtype]
    assert state_bytes(second, split[0]) == pytest.approx(expected, abs=0.01)


def test_outside_writes_win_over_a_split_master(backend):
    param = torch.randn(600).to(BF16)
    optimizer = fusestep.Adam([param], 1e-3, weight_update="split")
    step(optimizer, torch.randn(600))
    low = optimizer.state[param]["master_low_bits"]
    low[:12] = torch.tensor([-0x8000, 0x7FFF]).repeat_interleave(6)
    written = torch.tensor([0.0, -0.0, 7.0, -1.0, math.inf, math.nan], dtype=BF16).repeat(100)
    param.copy_(written)
    optimizer.param_groups[0]["lr"] = 0.0
    step(optimizer, torch.zeros(600))
    torch.testing.assert_close(param, written, atol=0, rtol=0, equal_nan=True)


def test_split_is_for_bfloat16():
    with pytest.raises(ValueError, match="float16, but weight_update='split'"):
        fusestep.Adam([torch.ones(1).half().requires_grad_()], weight_update="split")


@pytest.mark.parametrize(
    ("shape", "gains"),
    [
        ((4096,), True),
        ((100_003,), True),
        ((200, 21), True),
        ((200, 41), True),
        ((64, 16, 3, 3), True),
        ((4095,), False),
        ((200, 33), False),
        ((5000, 2), False),
        ((0, 64), False),
    ],
)
def test_moments_take_2_1_bytes_or_stay_in_float32(shape, gains):
    param = torch.zeros(shape, dtype=BF16)
    optimizer = fusestep.Adam([param], weight_update="stochastic", state_dtype="8bit")
    step(optimizer, torch.ones(shape))
    if gains:
        assert state_bytes(optimizer, param) <= 2.1
    else:
        assert optimizer.state[param]["exp_avg_sq"].dtype is torch.float32


def assert_next_to(found, exact, block_size, least_share):
    """Within a code of `exact`: an eighth of it, or a share of the largest in its block."""
    assert ((found - exact).abs() <= exact.abs() / 8 + block_size * least_share).all()


@pytest.mark.parametrize(
    "dtype", [*DTYPES, pytest.param(torch.complex64, marks=pytest.mark.slow)], ids=str
)
def test_a_step_from_8_bit_moments_is_exact_and_then_rounded(backend, dtype):
    def new(shape):
        return torch.randn(shape, dtype=dtype if dtype.is_complex else None).to(dtype)

    # Ragged rows that cross the kernels' pieces; a short last block; and two other layouts.
    params = [new((430, 77)), new(4129), new((96, 64)).t(), new(4097 + 64)[1:].view(65, 64)]
    # The interpreter is slow, and tests/compiled crosses the pieces without a GPU.
    if backend == "gpu" and not (dtype is BF16 and torch.cuda.is_available()):
        params[0] = params[0][:54]
    options = {"lr": 0.01, "amsgrad": dtype is not BF16, "betas": (0.8, 0.9)}
    ours = fusestep.AdamW(params, state_dtype="8bit", **options)
    step(ours, *(new(p.shape) for p in params))
    before = [ours.full_precision_state(p) for p in params]
    wide_dtype = torch.cdouble if dtype.is_complex else torch.double
    wide = [state.pop("master").to(wide_dtype) for state in before]
    theirs = torch.optim.AdamW(wide, **options, foreach=False)
    for w, state in zip(wide, before, strict=True):
        theirs.state[w] = {k: t if k == "step" else t.to(wide_dtype) for k, t in state.items()}
    grads = [new(p.shape) for p in params]
    step(ours, *grads)
    step(theirs, *grads)
    real = torch.view_as_real if dtype.is_complex else torch.detach
    for param, w in zip(params, wide, strict=True):
        assert state_bytes(ours, param) < (6.5 if dtype.is_complex else 7.2)
        found = ours.full_precision_state(param)
        assert_ulps(real(found.pop("master")), real(w), 4, scale=0.1)
        for key in found.keys() - {"step"}:
            exact = real(theirs.state[w][key])
            share = 2**-17 if key == "exp_avg" else 2**-30
            assert_next_to(real(found[key]), exact, exact.abs().max(), share)


def test_every_back_end_writes_the_same_codes(backend):
    """With betas of 0 the moments are exact, so any difference is the format's."""
    grad = (torch.randn(70, 100) * 10 ** torch.empty(70, 100).uniform_(-7, 1)).to(BF16)
    grad *= 10 ** torch.linspace(-12, 12, 70)[:, None]
    grad[0], grad[1, :40], grad[2, 0], grad[3, 99], grad[4, 5] = 0, 0, math.inf, math.nan, 1e30
    found = []
    for name in (backend, "reference"):
        with use_backend(name):
            param = torch.zeros_like(grad)
            optimizer = fusestep.Adam([param], betas=(0.0, 0.0), state_dtype="8bit", seed=11)
            step(optimizer, grad)
            found.append(optimizer.full_precision_state(param))
    for key in ("exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(*(state[key] for state in found), atol=0, rtol=0, equal_nan=True)
    m, v = found[0]["exp_avg"], found[0]["exp_avg_sq"]
    assert (m[2, 0], v[4, 5], m[3, 99].isnan(), v[3, 99].isnan()) == (math.inf, math.inf, 1, 1)
    assert not v[0].any() and not m[1, :40].any()
    assert (v[5:][grad[5:].abs() > 1e-18] > 0).all()


def test_codes_are_unbiased_down_to_the_subnormals():
    row = 1.3 * 0.66 ** torch.arange(32.0) * torch.tensor([1, -1]).repeat(16)
    param = torch.zeros(20_000, 32)
    optimizer = fusestep.Adam([param], state_dtype="8bit")
    step(optimizer, row.expand_as(param))
    state = optimizer.full_precision_state(param)
    for found, exact in [
        (state["exp_avg"], 0.1 * row),
        (state["exp_avg_sq"][:, :26], 0.001 * row[:26] ** 2),  # the rest are at the floor
    ]:
        error = found.double() - exact
        assert (error.mean(0).abs() < 4.5 * error.std(0) / len(error) ** 0.5).all()


def beside_float32(steps, gradient, shape=(64, 64), **options):
    """Gives each run's optimizer and parameter after every step."""
    params = [torch.zeros(shape), torch.zeros(shape)]
    ours = fusestep.Adam(params[:1], state_dtype="8bit", **options)
    theirs = torch.optim.Adam(params[1:], fused=True, **options)
    for index in range(steps):
        params[0].grad = params[1].grad = gradient(index)
        ours.step()
        theirs.step()
        yield ours, theirs, *params


def test_it_follows_float32_for_gradients_of_any_size():
    sizes, drift = 10 ** torch.linspace(-7, 12, 64)[:, None], torch.randn(64, 64) / 2
    *_, (_, _, found, exact) = beside_float32(300, lambda _: (torch.randn(64, 64) + drift) * sizes)
    assert ((found - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.1
    # Noise in a second moment raises the mean of its inverse root. Seeds differ by 0.001 here.
    assert (found * exact).sum() / exact.square().sum() == pytest.approx(1.01, abs=0.005)


def test_a_silent_element_decays_beside_busy_ones_and_wakes():
    def gradient(index):
        grad = torch.randn(64, 64)
        grad[:, ::2] *= not 200 <= index < 3200
        return grad

    for index, (ours, theirs, found, exact) in enumerate(beside_float32(3250, gradient)):
        if index == 400:
            asleep = found[:, ::2].clone(), exact[:, ::2].clone()
        if index == 3199:
            held = ours.full_precision_state(found)["exp_avg_sq"]
            truth = theirs.state[exact]["exp_avg_sq"]
            for half in (slice(0, None, 2), slice(1, None, 2)):
                assert held[:, half].mean() / truth[:, half].mean() == pytest.approx(1, abs=0.03)
            assert (found[:, ::2] - asleep[0]).abs().max() < 1e-6
    moved, expected = found[:, ::2] - asleep[0], exact[:, ::2] - asleep[1]
    assert (moved - expected).norm() / expected.norm() < 0.2


@pytest.mark.parametrize("lasts", [1, 200])
def test_an_outlier_does_not_make_its_neighbours_jump(lasts):
    def gradient(index):
        grad = torch.randn(64, 64)
        grad[:, 3] *= 1e6 if 20 <= index < 20 + lasts else 1
        return grad

    last, largest = torch.zeros(2, 64, 64), torch.zeros(2)
    for index, (_, _, *params) in enumerate(beside_float32(220, gradient)):
        now = torch.stack(params)
        if index >= 20:
            largest = largest.maximum((now - last)[:, :, 4:32].abs().amax((1, 2)))
        last = now
    assert largest[0] < 1.5 * largest[1]


def test_a_skipped_step_leaves_the_codes_alone(backend):
    param = torch.randn(64, 65).to(BF16)
    options = {"weight_update": "split", "state_dtype": "8bit", "max_grad_norm": math.inf}
    optimizer = fusestep.AdamW([param], **options)
    step(optimizer, torch.randn(64, 65))
    tensors = [param, *optimizer.state[param].values()]
    before = [tensor.clone() for tensor in tensors]
    step(optimizer, torch.full((64, 65), math.inf))
    assert all(map(torch.equal, tensors, before))


def test_threads_do_not_change_the_codes():
    results, threads, grad = [], torch.get_num_threads(), torch.randn(3001, 77)
    for count in (1, 3):
        torch.set_num_threads(count)
        param = torch.zeros(3001, 77)
        optimizer = fusestep.Adam([param], state_dtype="8bit")
        step(optimizer, grad)
        results.append(optimizer.state[param])
    torch.set_num_threads(threads)
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("key", ["exp_avg_codes", "moment_scales", "master_low_bits"])
def test_state_that_was_replaced_is_checked(key):
    param = torch.zeros(64, 64, dtype=BF16)
    optimizer = fusestep.Adam([param], weight_update="split", state_dtype="8bit")
    step(optimizer, torch.ones(64, 64))
    good, before = optimizer.state[param][key], param.clone()
    for bad, message in [(good[:5], "has shape"), (good.float(), "has dtype")]:
        optimizer.state[param][key] = bad
        with pytest.raises(ValueError, match=f"{key} of parameter 0 {message}"):
            optimizer.step()
    assert torch.equal(param, before)


@pytest.mark.parametrize("keys", [["exp_avg", "exp_avg_sq"], ["exp_avg"]], ids=len)
def test_moments_assigned_under_torchs_keys_replace_the_codes(keys):
    """With these betas and gradients, every moment is a code exactly."""
    params = torch.zeros(64, 64), torch.zeros(64, 64)
    ours = fusestep.Adam(params[:1], betas=(0.5, 0.5), state_dtype="8bit")
    theirs = torch.optim.Adam(params[1:], betas=(0.5, 0.5))
    for optimizer, param in zip((ours, theirs), params, strict=True):
        step(optimizer, torch.full((64, 64), 2.0))
        optimizer.state[param].update({key: torch.zeros(64, 64) for key in keys})
    assert not ours.full_precision_state(params[0])["exp_avg"].any()
    for optimizer in (ours, theirs):
        step(optimizer, torch.full((64, 64), -1.0))
    expected = {"master": params[1], **theirs.state[params[1]]}
    torch.testing.assert_close(ours.full_precision_state(params[0]), expected, atol=0, rtol=1e-6)
    assert state_bytes(ours, params[0]) <= 2.1


def test_an_assigned_master_replaces_the_low_bits():
    param = torch.ones(5, dtype=BF16)
    optimizer = fusestep.Adam([param], lr=0.0, weight_update="split")
    step(optimizer, torch.ones(5))
    optimizer.state[param]["master"] = master = torch.full((5,), 1.001)
    step(optimizer, torch.ones(5))
    assert torch.equal(optimizer.full_precision_state(param)["master"], master)


def test_a_seed_of_none_gives_each_optimizer_its_own_noise():
    params = [torch.ones(3000, dtype=BF16) for _ in range(3)]
    optimizers = [fusestep.Adam([p], weight_update="stochastic", seed=None) for p in params]
    optimizers[2].load_state_dict(optimizers[0].state_dict())
    for optimizer in optimizers:
        step(optimizer, torch.ones(3000))
    assert torch.equal(params[0], params[2])
    assert torch.corrcoef(torch.stack(params[:2]).float())[0, 1].abs() < 4 / 3000**0.5
