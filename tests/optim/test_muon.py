"""Muon's steps, against the definition in float64 and against torch's own."""

import contextlib
import copy
import io
import math
import pickle
from functools import partial

import pytest
import torch

import fusestep
from fusestep._kernels import use_backend
from fusestep.optim.muon import newton_schulz, waves
from tests.helpers import torch_peak_bytes
from tests.optim.test_checkpoints import assert_same

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
USUAL = (3.4445, -4.775, 2.0315)
LEANEST = {"weight_update": "stochastic", "state_dtype": "8bit"}
SHAPES = [(5, 9), (70, 61), (9, 5), (20, 210), (5, 9), (1, 33)]


def orthogonalised(x, steps=(USUAL,) * 5, eps=1e-7):
    if x.shape[0] > x.shape[1]:
        return orthogonalised(x.T, steps, eps).T
    x = x.double() / x.double().norm().clamp(min=eps)
    for a, b, c in steps:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def exact_step(weight, buffer, grad, group):
    """The new weight and momentum."""
    beta, lr, steps = group["momentum"], float(group["lr"]), group["ns_coefficients"]
    buffer = beta * buffer.double() + (1 - beta) * grad.double()
    x = beta * buffer + (1 - beta) * grad.double() if group["nesterov"] else buffer
    stack = x.flatten(1)[None] if group["flatten"] else x.reshape(-1, *x.shape[-2:])
    steps = steps if isinstance(steps, list) else [steps] * group["ns_steps"]
    x = torch.stack([orthogonalised(matrix, steps) for matrix in stack]).view(weight.shape)
    _, rows, columns = stack.shape
    scale = {
        None: max(1, rows / columns) ** 0.5,
        "match_rms_adamw": 0.2 * max(rows, columns) ** 0.5,
        "spectral_unclamped": (rows / columns) ** 0.5,
    }[group["adjust_lr_fn"]]
    decays = (x * weight >= 0).double() if group["cautious_decay"] else 1
    return weight.double() * (1 - lr * group["weight_decay"] * decays) - lr * scale * x, buffer


def matrices(dtype=F32, shapes=SHAPES):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for param in params_of(optimizer):
            param.grad = torch.randn(param.shape).to(param.dtype)
        optimizer.step()
    return params_of(optimizer), optimizer.state_dict()["state"]


def assert_steps_are_exact(optimizer, allowed, moment_allowed=1e-6):
    """Each starts from the state that the last one left. Errors are relative to the step."""
    (group,) = optimizer.param_groups
    for step in range(2):
        before = list(map(optimizer.full_precision_state, group["params"]))
        train(optimizer, [step])
        for param, old in zip(group["params"], before, strict=True):
            weight, buffer = exact_step(old["master"], old["momentum_buffer"], param.grad, group)
            new = optimizer.full_precision_state(param)
            allowed = allowed if param.is_cpu or param.dtype is F64 else max(allowed, 1e-2)
            assert (new["master"] - weight).norm() <= allowed * (weight - old["master"]).norm()
            assert (new["momentum_buffer"] - buffer).norm() <= moment_allowed * buffer.norm()
            assert new["step"] == step + 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "cautious_decay": True},
        {"ns_steps": 3, "ns_coefficients": [(8.2, -23.6, 17.3), (4.1, -2.9, 0.5), (2, -1.5, 0.5)]},
        {"ns_steps": 12, "adjust_lr_fn": "spectral_unclamped", "momentum": 0.5},
    ],
    ids=["plain", "cautious", "a triple a step", "many steps"],
)
def test_every_option(options, backend, kernel_calls):
    optimizer = fusestep.Muon(matrices(F64), torch.tensor(0.25), **options)
    assert_steps_are_exact(optimizer, 1e-10, 1e-15)
    assert kernel_calls == [(backend, "momentum"), (backend, "descend")] * 2


@pytest.mark.parametrize(
    ("dtype", "options", "allowed", "moment_allowed"),
    [
        (F32, {}, 1e-4, 2e-7),
        (F32, {"gemm_dtype": BF16}, 0.05, 2e-7),
        (torch.float16, {}, 1e-4, 2e-7),
        (BF16, {"weight_update": "split", "state_dtype": BF16}, 1e-4, 4e-3),
        (BF16, LEANEST, 0.05, 0.012),
    ],
    ids=["float32", "bfloat16 GEMMs", "master", "split", "leanest"],
)
def test_every_mode(dtype, options, allowed, moment_allowed, backend):
    assert_steps_are_exact(fusestep.Muon(matrices(dtype), 1.0, **options), allowed, moment_allowed)


@pytest.mark.parametrize("flatten", [True, False])
def test_any_layout_in_waves_smaller_than_a_parameter(flatten, monkeypatch):
    monkeypatch.setitem(waves.WAVE, "cpu", 100)
    params = [torch.randn(6, 5, 3, 4).to(memory_format=torch.channels_last), torch.randn(3, 4, 7)]
    params += [torch.randn(9, 14).T, torch.randn(8, 20)[:, 1::2], torch.randn(2, 4, 7)]
    optimizer = fusestep.Muon([{"params": params, "flatten": flatten}], 0.5)
    assert_steps_are_exact(optimizer, 1e-4)


def test_empty_matrices_and_infinite_weights():
    params = [torch.zeros(0, 4), torch.zeros(3, 0), torch.tensor([[-math.inf, 1.0]])]
    assert train(fusestep.Muon(params), range(2))[0][2][0, 0] == -math.inf


def with_spectrum(shape, spectrum):
    values = spectrum(min(shape))
    left, right = (torch.linalg.qr(torch.randn(side, len(values)))[0] for side in shape)
    return left * values @ right.T


SPECTRA = {
    "flat": torch.ones,
    "steep": lambda count: torch.logspace(0, -4, count),
    "low rank": lambda count: (torch.arange(count) < 3).float(),
    "tiny": lambda count: torch.full((count,), 1e-25),
    "just under eps": lambda count: torch.rand(count) * 1e-8,
    "huge": lambda count: torch.rand(count) * 1e17,
}


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("gemm_dtype", [F32, torch.float16], ids=["a CPU's", "an accelerator's"])
def test_it_is_never_less_accurate_than_torchs(spectrum, gemm_dtype, monkeypatch):
    monkeypatch.setitem(newton_schulz.LEAST_TILE, "cpu", 16)
    for shape in [(1, 100), (50, 50), (35, 150), (130, 67)]:
        grad, errors = with_spectrum(shape, SPECTRA[spectrum]), []
        expected = -(max(1, shape[0] / shape[1]) ** 0.5) * orthogonalised(grad)
        for kind in (partial(fusestep.Muon, gemm_dtype=gemm_dtype), torch.optim.Muon):
            param = torch.zeros(shape)
            param.grad = grad.clone()
            kind([param], 1.0, momentum=0.0).step()
            errors.append((param - expected).norm())
        assert errors[0] <= errors[1] * (0.02 if gemm_dtype is F32 else 1), shape


@pytest.mark.parametrize("size", [0, 1e37])
def test_gradients_whose_norm_float32_cannot_hold(size):
    param = torch.zeros(20, 90)
    param.grad = torch.randn(20, 90) * size
    fusestep.Muon([param], 1.0, momentum=0.0).step()
    torch.testing.assert_close(param, -orthogonalised(param.grad).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("gemm_dtype", [F32, BF16, torch.float16], ids=str)
def test_a_tiny_gradient_grows_through_many_steps(gemm_dtype):
    param = torch.zeros(20, 90)
    param.grad = torch.randn(20, 90) * 1e-28
    fusestep.Muon([param], 1.0, momentum=0.0, ns_steps=50, gemm_dtype=gemm_dtype).step()
    values = torch.linalg.svdvals(param)
    assert values.min() > 0.65 and values.max() < 1.25  # the band that the iteration ends in


def test_float16_keeps_the_digits_of_a_large_gram_matrix(monkeypatch):
    """Its GEMMs are emulated, since most CPUs would take minutes."""

    def multiply(out, a, b, beta=0, alpha=1):
        return out.copy_(out.float().baddbmm_(a.float(), b.float(), beta=beta, alpha=alpha))

    monkeypatch.setattr(newton_schulz, "multiply", multiply)
    errors = []
    for side in (128, 1024):
        grad, steps = torch.randn(side, side), []
        for gemm_dtype in (torch.float16, F32):
            steps.append(torch.zeros(side, side))
            steps[-1].grad = grad
            fusestep.Muon(steps[-1:], 1.0, gemm_dtype=gemm_dtype).step()
        errors.append((steps[0] - steps[1]).norm() / steps[1].norm())
    assert errors[1] < 0.9 * errors[0]  # it falls with the size, unless digits are lost


def test_runs_are_single_steps_if_torch_may_round_float32_gemms():
    def lengths():
        return list(map(len, newton_schulz._runs([USUAL] * 5, torch.ones(1, 2, 8))))

    assert lengths() == [5]
    settings = torch.backends.mkldnn.matmul
    usual, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        assert lengths() == [1] * 5
    finally:
        settings.fp32_precision = usual


def mixed(dtype=F32, **options):
    *hidden, vector = matrices(dtype, [*SHAPES, (4100,)])
    groups = [{"params": hidden}, {"params": [vector], "algorithm": "adamw", "lr": 0.003}]
    return fusestep.Muon(groups, 0.02, **options)


def test_an_adamw_group_steps_exactly_as_adamw_does():
    ours = mixed(BF16, **LEANEST)
    groups = [{"params": copy.deepcopy(group["params"])} for group in ours.param_groups]
    (params, state), (expected, expected_state) = (
        train(optimizer, range(3))
        for optimizer in (ours, fusestep.AdamW(groups, 0.003, weight_decay=0.1, **LEANEST))
    )
    assert_same((params[-1], state[6]), (expected[-1], expected_state[6]))


def test_one_norm_clips_every_group_before_the_momentum(backend):
    optimizer = mixed(max_grad_norm=0.5)
    params, state = train(optimizer, [0])
    norm = torch.cat([param.grad.flatten() for param in params]).double().norm().float()
    torch.testing.assert_close(optimizer.grad_norm, norm)
    torch.testing.assert_close(state[1]["momentum_buffer"], 0.05 * params[1].grad * 0.5 / norm)
    torch.testing.assert_close(state[6]["exp_avg"], 0.1 * params[6].grad * 0.5 / norm)

    before = copy.deepcopy((params, state))
    params[6].grad[0] = math.inf
    with pytest.MonkeyPatch.context() as patch:  # so that the kernels decide, as on a device
        patch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        optimizer.step()
    assert optimizer.step_skipped
    assert_same((params, optimizer.state_dict()["state"]), before)


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_and_a_scheduler(fused):
    results = []
    for scaled in (False, True):
        optimizer = mixed(fused=fused)
        scaler = torch.GradScaler("cpu", enabled=scaled)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        for _ in range(3):
            scaler.scale(sum(param.sin().sum() for param in params_of(optimizer))).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
        results.append(params_of(optimizer))
    assert_same(*results)


def test_stepping_in_backward_and_under_autocast():
    results = []
    for unusual in (False, True):
        optimizer = mixed()
        with torch.autocast("cpu", enabled=unusual):
            with optimizer.step_in_backward() if unusual else contextlib.nullcontext():
                sum(param.sin().sum() for param in params_of(optimizer)).backward()
            optimizer.step()
        results.append(params_of(optimizer))
    torch.testing.assert_close(*results, atol=1e-6, rtol=0)


@pytest.mark.parametrize("options", [{}, {"weight_update": "split"}, LEANEST], ids=str)
def test_resuming_is_bit_for_bit(options):
    first, second, file = mixed(BF16, **options), mixed(BF16), io.BytesIO()
    train(first, range(2))
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for old, new in zip(params_of(first), params_of(second), strict=True):
        new.data.copy_(old)
    unpickled, expected = pickle.loads(pickle.dumps(first)), train(first, range(2, 4))
    assert_same(train(second, range(2, 4)), expected)
    assert_same(train(unpickled, range(2, 4)), expected)


@pytest.mark.parametrize("state_dtype", [None, "8bit"])
def test_torchs_checkpoint_loads(state_dtype):
    theirs = torch.optim.Muon(matrices(), 0.02, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    params = copy.deepcopy(train(theirs, range(2))[0])
    ours, start = fusestep.Muon(params, state_dtype=state_dtype), params[1].detach().clone()
    ours.load_state_dict(theirs.state_dict())
    got, want = (train(optimizer, [2])[0][1] for optimizer in (ours, theirs))
    assert (got - want).norm() < 0.08 * (want - start).norm()

    with pytest.raises(ValueError, match="expected Adam's 'exp_avg'"):
        fusestep.AdamW(params).load_state_dict(ours.state_dict())


def test_random_rounding_is_the_same_on_every_back_end(backend):
    results = []
    for name in (backend, "reference"):
        with use_backend(name):
            results.append(train(fusestep.Muon(matrices(BF16), 0.01, **LEANEST), [0])[1][1])
    codes = [state["momentum_buffer_linear_codes"] for state in results]
    assert (codes[0] != codes[1]).float().mean() < 1e-3


def test_steps_too_small_for_bfloat16_are_right_on_average(backend):
    param = torch.ones(4, 2000, dtype=BF16)
    param.grad = torch.rand_like(param) + 1
    optimizer = fusestep.Muon([param], 0.02, **LEANEST)
    expected = exact_step(param, torch.zeros(()), param.grad, optimizer.param_groups[0])[0]
    optimizer.step()
    assert (1 - param.double().mean()).item() == pytest.approx(1 - expected.mean().item(), rel=0.05)


def test_the_leanest_state_and_the_scratch_are_small(monkeypatch):
    monkeypatch.setitem(waves.WAVE, "cpu", 1 << 14)
    optimizer = fusestep.Muon(matrices(BF16, [(64, 128)] * 40), **LEANEST)
    state = train(optimizer, [0])[1][0]
    assert sum(tensor.nbytes for tensor in state.values()) < 1.1 * 64 * 128
    assert torch_peak_bytes(optimizer.step) < 6 * 4 << 14


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4,), {}, r"parameter norm.weight has shape \[4\], but Muon takes matrices"),
        ((4, 4, 4), {}, 'norm.weight has shape .* "flatten"'),
        ((4, 4), {"algorithm": "adam"}, "algorithm is 'adam'"),
        ((4, 4), {"betas": (0.9, 0.95)}, "betas is for a group"),
        ((4, 4), {"adjust_lr_fn": "rms"}, "adjust_lr_fn is 'rms'"),
        ((4, 4), {"ns_coefficients": (1, 2)}, "expected three numbers"),
        ((4, 4), {"ns_coefficients": [USUAL] * 4}, r"4 triples: expected ns_steps \(5\)"),
        ((4, 4), {"gemm_dtype": "bf16"}, "gemm_dtype is 'bf16'"),
        ((4, 4), {"ns_steps": 100}, "ns_steps is 100"),
        ((4, 4), {"momentum": -0.1}, "momentum is -0.1"),
        ((4, 4), {"algorithm": "adamw", "betas": (0.9, 1)}, r"betas\[1\]"),
    ],
)
def test_bad_groups(shape, options, message):
    group = {"params": [("norm.weight", torch.ones(shape, requires_grad=True))], **options}
    with pytest.raises(ValueError, match=message):
        fusestep.Muon([group])


def test_a_vector_that_is_thawed_later_stops_the_step_before_anything_moves():
    params = [torch.ones(3, 3), torch.ones(3)]
    with pytest.raises(ValueError, match="parameter 1 has shape"):
        train(fusestep.Muon(params), [0])
    assert (params[0] == 1).all()
