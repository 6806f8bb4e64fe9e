"""Muon's momentum in linear 8-bit codes."""

import math

import pytest
import torch

import fusestep
from tests.optim.test_muon import train
from tests.test_released import load


def momentum(optimizer):
    (param,) = optimizer.param_groups[0]["params"]
    return optimizer.full_precision_state(param)["momentum_buffer"]


def test_each_element_goes_to_the_nearest_unit_of_its_block(backend):
    param = torch.zeros(70, 61)
    param.grad = torch.randn(70, 61) * torch.logspace(-33, 36, 70)[:, None]
    param.grad[30:34] = torch.tensor([0.0, 127, -127.001, 128])[:, None]
    optimizer = fusestep.Muon([param], momentum=0.0, ns_steps=0, state_dtype="8bit")
    optimizer.step()
    blocks = zip(momentum(optimizer).split(32, 1), param.grad.double().split(32, 1), strict=True)
    for found, exact in blocks:
        unit = (exact.abs().amax(1, keepdim=True) / 127).log2().ceil().exp2()
        assert ((found - exact).abs() <= unit.where(exact.abs() < unit, 0.50001 * unit)).all()
        assert ((found / unit).nan_to_num().frac() == 0).all()


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_what_is_not_finite_stays_so(bad, backend):
    param = torch.zeros(64, 64)
    param.grad = torch.ones(64, 64)
    param.grad[3, 5] = bad
    optimizer = fusestep.Muon([param], ns_steps=0, state_dtype="8bit")
    optimizer.step()
    assert (~momentum(optimizer).isfinite()).nonzero().tolist() == [[3, 5]]


@pytest.mark.parametrize("beta", [0.95, 0.999])
def test_it_decays_without_a_gradient(beta):
    param = torch.zeros(64, 64)
    param.grad = torch.rand(64, 64) + 1
    optimizer = fusestep.Muon([param], momentum=beta, ns_steps=0, state_dtype="8bit")
    optimizer.step()
    start = momentum(optimizer)
    param.grad.zero_()
    for _ in range(50):
        optimizer.step()
    kept_each_step = (momentum(optimizer).sum() / start.sum()).item() ** (1 / 50)
    assert 1 - kept_each_step == pytest.approx(1 - beta, rel=0.05)


def test_it_decays_beside_elements_that_keep_their_gradients(backend):
    param = torch.zeros(64, 64)
    param.grad = torch.ones(64, 64)
    optimizer = fusestep.Muon([param], momentum=0.9, ns_steps=0, state_dtype="8bit")
    optimizer.step()
    param.grad[:, ::8] = 0
    for _ in range(30):
        optimizer.step()
    assert momentum(optimizer)[:, ::8].mean().item() == pytest.approx(0.1 * 0.9**30, rel=0.3)


def test_the_codes_of_0_3_are_converted():
    saved = load("muon_bytes_097a349")
    loaded = fusestep.Muon([torch.zeros(70, 61)])
    loaded.load_state_dict(saved["checkpoint"])
    assert torch.equal(momentum(saved["pickled"]), saved["momentum"])
    assert (momentum(loaded) - saved["momentum"]).norm() < 0.005 * saved["momentum"].norm()
    states = [train(optimizer, [2])[1][0] for optimizer in (loaded, saved["pickled"])]
    assert states[0].keys() == {"momentum_buffer_linear_codes", "moment_scales", "step"}
    torch.testing.assert_close(*states, atol=0, rtol=0)
