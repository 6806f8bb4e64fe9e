"""The base knows no algorithm: here it runs SGD with momentum, written in torch operations."""

import math
import pickle

import pytest
import torch

from fusestep._kernels.reference.storage import stored_updates
from fusestep.optim.base import FusedOptimizer
from fusestep.optim.moments import Algorithm, Moment
from tests.optim.test_checkpoints import assert_same, build, contents, params_of, train, transfer

BF16 = torch.bfloat16


class Momentum(FusedOptimizer):
    def __init__(self, params, lr, **options):
        shared = {"max_grad_norm": None, "weight_update": "master", "state_dtype": None}
        super().__init__(params, {"lr": lr, "seed": 0, "fused": None, **shared, **options})

    def _check_options(self, group, *, new):
        if group["lr"] < 0:
            raise ValueError("lr is negative")

    def _algorithm(self, group):
        return Algorithm("SGD", (Moment("momentum_buffer", "first_moment"),))

    def _update(self, group, launch, seed):
        for update in stored_updates(launch.batch, launch.skip, seed):
            momentum = 0.9 * update.moment("first_moment") + update.gradient(launch.grad_factor)
            update.store_moment("first_moment", momentum)
            update.store_weight(update.weight() - group["lr"] * momentum)


@pytest.mark.parametrize("weight_update", ["master", "split"])
def test_masters_and_clipping_follow_torchs_sgd(weight_update):
    ours = build(BF16, Momentum, weight_update=weight_update, max_grad_norm=0.01)
    wide = [param.detach().double() for param in params_of(ours)]
    theirs = torch.optim.SGD([{"params": [param]} for param in wide], 0.01, momentum=0.9)
    theirs.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_norm_(wide, 0.01) and None)
    for param, exact in zip(*(params_of(train(o, range(5))) for o in (ours, theirs)), strict=True):
        state = ours.full_precision_state(param)
        assert state.pop("step") == 5
        expected = {"master": exact, **theirs.state[exact]}
        torch.testing.assert_close(state, expected, check_dtype=False, atol=1e-8, rtol=1e-6)


def test_random_rounding_is_right_on_average():
    param = torch.ones(200, 200, dtype=BF16)
    optimizer = Momentum([param], 1e-3, weight_update="stochastic", state_dtype="8bit")
    param.grad = torch.full_like(param, 0.3)
    for _ in range(2):
        optimizer.step()
    assert sum(tensor.nbytes for tensor in optimizer.state[param].values()) < 1.1 * param.numel()
    assert 1 - param.double().mean() == pytest.approx(1e-3 * 2.9 * 0.3, rel=0.03)


def test_an_overflow_skips_the_step():
    optimizer = train(build(BF16, Momentum, max_grad_norm=math.inf), [0])
    before = contents(optimizer)
    params_of(optimizer)[1].grad[3] = math.inf
    optimizer.step()
    assert optimizer.step_skipped
    assert_same(contents(optimizer), before)


def test_checkpoints_and_pickles_resume_bit_for_bit():
    lean = {"weight_update": "stochastic", "state_dtype": "8bit", "sizes": (6, 4100)}
    first = train(build(BF16, Momentum, **lean), range(3))
    fresh = build(BF16, Momentum, sizes=lean["sizes"])
    resumed = transfer(first, fresh), pickle.loads(pickle.dumps(first))
    train(first, range(3, 6))
    for second in resumed:
        assert_same(contents(train(second, range(3, 6))), contents(first))
    with pytest.raises(ValueError, match="expected SGD's 'momentum_buffer'"):
        build(kind=Momentum).load_state_dict(train(build(), [0]).state_dict())
