"""The compiled Adam gives the same bits wherever an element lies, and the CPU's values."""

import math

import pytest
import torch

import fusestep
from fusestep._kernels import gpu, use_backend
from tests.helpers import DTYPES, assert_ulps
from tests.loss.test_values import at_offset
from tests.ptxsim.driver import settings

F32, F64, BF16, F16 = DTYPES

MODES = [
    (F32, {}),
    (F64, {"amsgrad": True}),
    (F16, {"max_grad_norm": 1.0}),
    (BF16, {"amsgrad": True, "maximize": True}),
    (BF16, {"weight_update": "split"}),
    (BF16, {"weight_update": "stochastic"}),
    (BF16, {"weight_update": "stochastic", "state_dtype": BF16, "seed": 2**63 - 1}),
    (BF16, {"weight_update": "stochastic", "state_dtype": "8bit", "seed": 2**31 + 1}),
    (BF16, {"weight_update": "split", "state_dtype": "8bit", "amsgrad": True, "seed": 1}),
    (F32, {"state_dtype": "8bit"}),
    (F16, {"state_dtype": "8bit"}),
]
SHAPES = [(n,) for n in (*range(1, 140), 4096, 4097, 16_384, 16_399, 32_768, 70_001)]
SHAPES += [(200, 21), (130, 64), (77, 431)]


def trained(backend, dtype, options, as_views, exact):
    """With `exact`, the moments are the gradient and its square, however products are fused."""
    torch.manual_seed(0)
    sizes = [math.prod(shape) for shape in SHAPES]
    parts = torch.randn(sum(sizes)).to(dtype).split(sizes)
    params = [(p if as_views else p.clone()).view(s) for p, s in zip(parts, SHAPES, strict=True)]
    numbers = {"betas": (0.0, 0.0), "weight_decay": 0} if exact else {"weight_decay": 0.1}
    optimizer = fusestep.AdamW(params, 0.125, **numbers, **options)
    with use_backend(backend):
        for _ in range(2):
            for k, param in enumerate(params):
                param.grad = at_offset(torch.randn_like(param), as_views * k % 9)
            optimizer.step()
    states = [optimizer.full_precision_state(p) | {"param": p} for p in params]
    return {key: torch.cat([state[key].flatten() for state in states]) for key in states[0]}


def assert_equals_the_cpu_back_end(dtype, options, as_views):
    for exact in (True, False):
        got, want = (trained(name, dtype, options, as_views, exact) for name in ("gpu", "cpu"))
        for key in want:
            if exact and key.endswith(("avg", "sq", "step")) and "max_grad_norm" not in options:
                assert torch.equal(got[key], want[key]), key
                continue
            # A last bit may tip a rounding. Noise from another hash would tip a third of them.
            room = 8 * torch.finfo(F64 if dtype is F64 else F32).eps * (want[key].abs() + 1)
            tips = (
                "state_dtype" in options
                or got[key].itemsize == 2
                or "stochastic" in options.values()
            )
            assert ((got[key] - want[key]).abs() > room).float().mean() <= 1e-3 * tips, key
            assert ((got[key] - want[key]).abs() <= want[key].abs() / 7 + 0.03).all(), key


@pytest.mark.slow
@pytest.mark.parametrize("as_views", [False, True])
@pytest.mark.parametrize(("dtype", "options"), MODES, ids=str)
def test_every_mode_equals_the_cpu_back_end(dtype, options, as_views):
    assert_equals_the_cpu_back_end(dtype, options, as_views)


def test_8_bit_moments_in_views_of_one_buffer_equal_the_cpu_back_end():
    assert_equals_the_cpu_back_end(*MODES[7], as_views=True)


def trained_in_pieces(length, dtype, **options):
    """The float32 weights and moments of 600 elements."""
    torch.manual_seed(0)
    params = [part.clone() for part in torch.randn(600).to(dtype).split(length)]
    optimizer = fusestep.AdamW(params, **options)
    for grad in torch.randn(3, 600).to(dtype):
        for param, part in zip(params, grad.split(length), strict=True):
            param.grad = part.clone()
        optimizer.step()
    states = [{"master": param} | optimizer.full_precision_state(param) for param in params]
    keys = "master", "exp_avg", "exp_avg_sq"
    return torch.cat([state[key] for key in keys for state in states])


@pytest.mark.parametrize("contract", [False, True])
def test_an_elements_bits_do_not_depend_on_its_place(contract, monkeypatch):
    """A tensor's edges and its body are compiled apart, and could get different fused products."""
    monkeypatch.setattr(settings, "contract", contract)
    assert torch.equal(trained_in_pieces(600, F32), trained_in_pieces(6, F32))
    whole = trained_in_pieces(600, BF16)
    assert torch.equal(whole, trained_in_pieces(6, BF16))
    for length in (600, 6):
        assert torch.equal(whole, trained_in_pieces(length, BF16, weight_update="split"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_norm_of_many_pieces(dtype):
    grads = [at_offset(torch.randn(n).to(dtype), n % 7) for n in (*range(1, 70), 100_003)] * 130
    total = gpu.sum_of_squares(grads)
    want = math.fsum(torch.cat(grads[:70]).double().square().tolist()) * 130
    assert_ulps(total, torch.tensor(want, dtype=F64), 8)
