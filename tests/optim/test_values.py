"""The optimizer's numbers, on every back end."""

import math
from functools import partial

import pytest
import torch

import fusestep
from fusestep._kernels import use_backend
from tests.helpers import DTYPES, assert_ulps, working

pytestmark = pytest.mark.usefixtures("backend")
BF16 = torch.bfloat16


def parameters(shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def weights_of(optimizer, params):
    return [optimizer.state[p].get("master", p) for p in params]


def compare(params, name="AdamW", steps=4, has_grad=lambda step, i: True, layout=None, **options):
    """Steps ours beside torch's in float64, and compares weights and moments."""
    wide = [
        p.detach().to(torch.cdouble if p.is_complex() else torch.double, copy=True) for p in params
    ]
    options = {"lr": 0.1, **options}
    ours = getattr(fusestep, name)(params, **options)
    limit = options.pop("max_grad_norm", None)
    theirs = getattr(torch.optim, name)(wide, **options, foreach=False)
    for step in range(steps):
        for index, (p, w) in enumerate(zip(params, wide, strict=True)):
            grad = torch.randn(p.shape, dtype=p.dtype) * (4, 0.1, 1)[step % 3]
            p.grad = (layout(grad) if layout else grad) if has_grad(step, index) else None
            w.grad = None if p.grad is None else grad.to(w.dtype, copy=True)
        if limit is not None:
            norm = torch.nn.utils.clip_grad_norm_(wide, limit)
        ours.step()
        theirs.step()
        if limit is not None:
            assert_ulps(ours.grad_norm, norm, 4)
    for p, weight, w in zip(params, weights_of(ours, params), wide, strict=True):
        real = torch.view_as_real if p.is_complex() else torch.detach
        assert_ulps(real(weight), real(w), 8, scale=0.1 * steps if p.dtype != torch.double else 20)
        assert torch.equal(p, weight.to(p.dtype))
        for key, expected in theirs.state[w].items():
            found = ours.state[p][key]
            if key == "step":
                assert found.item() == expected.item()
            elif p.numel():
                assert real(found).dtype == working(real(p).dtype)
                assert_ulps(real(found), real(expected), 8, scale=real(expected).abs().max() + 0.1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_length(dtype, backend):
    interpreted = backend == "gpu" and not torch.cuda.is_available()
    lengths = range(0, 131, 7 if interpreted and dtype is not BF16 else 1)
    compare(parameters(lengths, dtype), steps=1 if backend == "gpu" else 3, max_grad_norm=5.0)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.3, "maximize": True},
        {"amsgrad": True, "betas": (0.5, 0.6), "eps": 0.1},
        {"betas": (0.0, 0.0), "weight_decay": 0},
        {"max_grad_norm": 20.0, "weight_decay": 0.1},
    ],
    ids=str,
)
def test_options(name, options):
    compare(parameters([(), (3, 5), (2100,)]), name, **options)


def test_adam_with_decoupled_decay():
    compare(parameters([9]), "Adam", weight_decay=0.3, decoupled_weight_decay=True)


def test_tensor_learning_rate():
    compare(parameters([9]), lr=torch.tensor(0.125))


def test_tensors_of_many_pieces():
    compare(parameters([70_001, 3, 0, 33_000]), steps=2, max_grad_norm=1.0)


def test_each_parameter_counts_its_own_steps():
    params = [p for dtype in DTYPES for p in parameters([5, 6], dtype)]
    compare(params, steps=5, has_grad=lambda step, index: index % 2 == 0 or step % 2 == 0)


def test_complex_parameters():
    compare([torch.randn(3, 5, dtype=torch.complex64, requires_grad=True)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_strides(dtype):
    def new(*shape):
        return torch.randn(shape).to(dtype)

    shared = new(4, 12)
    views = [new(6, 4).t(), shared[:, :6], shared[:, 6:], new(3000)[1:]]
    views.append(new(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))
    params = [view.detach().requires_grad_() for view in views]
    compare(params, max_grad_norm=1.0)
    compare(params, layout=lambda g: g.transpose(0, -1).contiguous().transpose(0, -1))
    compare(params, layout=lambda g: torch.stack([g, g], -1)[..., 1], max_grad_norm=1.0)


def test_a_float32_gradient_for_a_bfloat16_parameter():
    (param,) = parameters([40], torch.bfloat16)
    param.grad_dtype = torch.float32
    param.grad = torch.randn(40)
    optimizer = fusestep.Adam([param])
    optimizer.step()
    assert_ulps(optimizer.state[param]["exp_avg"], 0.1 * param.grad.double(), 2)


def test_small_updates_do_not_vanish_in_bfloat16(backend):
    steps = 100 if backend == "gpu" else 1000
    param = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = fusestep.Adam([param], lr=1e-4)
    for _ in range(steps):
        optimizer.step()
    assert param.item() == pytest.approx(1 - steps * 1e-4, abs=2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_outside_writes_win_over_the_master(dtype):
    (param,) = parameters([40], dtype)
    param.grad = torch.ones_like(param)
    optimizer = fusestep.Adam([param], lr=1e-4)
    optimizer.step()
    expected = optimizer.state[param]["master"].clone()
    param.data[::2] = expected[::2] = 7.0
    optimizer.step()
    assert_ulps(optimizer.state[param]["master"], expected.double() - 1e-4, 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_norm_that_is_not_finite_skips_the_step(dtype, bad):
    params = parameters([5, 100], dtype)
    optimizer = fusestep.AdamW([{"params": [p]} for p in params], max_grad_norm=math.inf)
    for p in params:
        p.grad = torch.randn_like(p)
    optimizer.step()
    assert not optimizer.step_skipped
    tensors = [*params, *(t for state in optimizer.state.values() for t in state.values())]
    before = [t.detach().clone() for t in tensors]
    params[1].grad[-1] = bad
    optimizer.step()
    assert optimizer.step_skipped
    assert not optimizer.grad_norm.isfinite()
    assert all(map(torch.equal, tensors, before))


def test_clipping_survives_huge_gradients_and_leaves_them_alone():
    (param,) = parameters([4])
    param.grad = torch.full((4,), 1e30)
    optimizer = fusestep.Adam([param], max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(2e30)
    assert torch.equal(param.grad, torch.full((4,), 1e30))
    torch.testing.assert_close(optimizer.state[param]["exp_avg"], torch.full((4,), 0.05))


@pytest.mark.parametrize("weight_decay", [0, 0.01])
@pytest.mark.parametrize(
    ("dtype", "weight_update"),
    [*((dtype, "master") for dtype in DTYPES), (BF16, "split"), (BF16, "stochastic")],
    ids=str,
)
def test_an_infinite_weight_stays_infinite(dtype, weight_update, weight_decay):
    """A bias of -inf bans a class."""
    start = torch.tensor([-math.inf, math.inf, 1.0], dtype=dtype).repeat(11)
    ours, theirs = start.clone(), start.double().clone()
    for kind, param in [
        (partial(fusestep.AdamW, weight_update=weight_update), ours),
        (torch.optim.AdamW, theirs),
    ]:
        param.grad = torch.tensor([0.0, 1.0, 1.0]).repeat(11).to(param.dtype)
        optimizer = kind([param], 0.125, (0.5, 0.75), weight_decay=weight_decay)
        optimizer.step()
        optimizer.step()
    assert_ulps(ours, theirs, 2)


def stochastic_step(params, lr=1e-3, **options):
    for p in params:
        p.grad = torch.ones_like(p)
    optimizer = fusestep.Adam(
        params, lr, weight_update="stochastic", state_dtype=torch.bfloat16, **options
    )
    optimizer.step()
    return optimizer


def ones(count):
    return torch.ones(count, dtype=torch.bfloat16, requires_grad=True)


def test_random_rounding_is_unbiased_and_independent():
    count = 40_000
    a, b = ones(count), ones(count)
    optimizer = stochastic_step([a, b])
    state = optimizer.state[a]
    assert sum(t.nbytes for t in (a, a.grad, *state.values()) if t.ndim) == 8 * count
    errors = []
    for found, exact in [
        (a, 0.999),
        (b, 0.999),
        (state["exp_avg"], 0.1),
        (state["exp_avg_sq"], 1e-3),
    ]:
        low, high = found.detach().double().unique().tolist()
        assert low < exact < high < low * (1 + 2**-7)
        error = found.detach().double() - exact
        assert error.mean().abs() < 4 * error.std() / count**0.5
        errors.append(error)
    errors.append(errors[0].roll(1))  # neighbours
    first = a.detach().double()
    a.data.fill_(1)
    optimizer.step()  # and the next step
    errors.append(a.detach().double() - first.mean())
    correlations = torch.corrcoef(torch.stack(errors)) - torch.eye(len(errors))
    assert correlations.abs().max() < 4 / count**0.5


def test_rounding_noise_depends_on_the_seed_alone_and_not_on_the_back_end():
    a, b, c = ones(3000), ones(3000), ones(3000)
    torch.manual_seed(1)
    ours = stochastic_step([a], seed=2**63 + 5)
    torch.manual_seed(2)
    with use_backend("reference"):
        theirs = stochastic_step([b], seed=2**63 + 5)
    stochastic_step([c], seed=5)
    assert (a != b).sum() <= 1  # a last-bit difference in float32 can tip one in 65536
    assert (ours.state[a]["exp_avg_sq"] != theirs.state[b]["exp_avg_sq"]).sum() <= 1
    assert (a != c).sum() > 500


def test_a_bfloat16_second_moment_decays():
    param = ones(4096)
    optimizer = stochastic_step([param])
    start = optimizer.state[param]["exp_avg_sq"].double().mean()
    param.grad.zero_()
    for _ in range(20):
        optimizer.step()
    ratio = optimizer.state[param]["exp_avg_sq"].double().mean() / start
    assert ratio.item() == pytest.approx(0.999**20, abs=1e-3)


def test_an_optimizer_that_is_built_anew_does_not_repeat_its_noise(backend):
    """Each step is a twentieth of the gap between two weights, so ten would move few of them."""
    param, lr, steps = ones(2000), 2**-8 / 20, 30 if backend == "gpu" else 200
    for step in range(steps):
        if step % 10 == 0:
            optimizer = fusestep.Adam([param], lr, (0.0, 0.0), weight_update="stochastic")
        param.grad = (torch.rand(2000) + 0.5).to(BF16)
        optimizer.step()
    gaps = (1 - param.detach().double()) * 2**8  # binomial, if the noise is new at every step
    assert gaps.mean().item() == pytest.approx(steps / 20, rel=0.06)
    assert gaps.var().item() == pytest.approx(steps / 20 * 0.95, rel=0.15)
