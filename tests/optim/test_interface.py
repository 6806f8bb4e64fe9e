"""The optimizer as a drop-in for torch's."""

import copy
import weakref

import pytest
import torch

import fusestep


def with_grad(*shape, dtype=torch.float32):
    param = torch.nn.Parameter(torch.randn(shape).to(dtype))
    param.grad = torch.randn_like(param)
    return param


def test_groups_schedulers_closures_and_hooks_work_as_in_torch():
    def train(kind):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
        x, events = torch.randn(9, 5), []
        optimizer = kind(model[0].named_parameters(), lr=0.1)
        optimizer.add_param_group(
            {"params": model[2].named_parameters("last"), "weight_decay": 0.5}
        )
        optimizer.register_step_pre_hook(lambda *_: events.append("before"))
        optimizer.register_step_post_hook(lambda *_: events.append("after"))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10)

        def closure():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            return loss

        losses = []
        for _ in range(8):
            losses.append(optimizer.step(closure))
            schedule.step()
        return losses, list(model.parameters()), events

    ours, theirs = train(fusestep.AdamW), train(torch.optim.AdamW)
    torch.testing.assert_close(ours[:2], theirs[:2])
    assert ours[2] == theirs[2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_a_step_bumps_version_counters(dtype):
    param = with_grad(4, dtype=dtype)
    optimizer = fusestep.Adam([param])
    for _ in range(2):
        loss = (param * param).sum().abs()
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert all(tensor._version >= 2 for tensor in optimizer.state[param].values())


def test_no_gradients_means_no_state():
    optimizer = fusestep.Adam([torch.nn.Parameter(torch.ones(2))], max_grad_norm=1.0)
    optimizer.step()
    optimizer.step()
    assert not optimizer.state
    assert (optimizer.grad_norm, optimizer.step_skipped) == (0, False)


def test_gradients_are_not_kept_alive():
    param = with_grad(4)
    optimizer, grad = fusestep.Adam([param]), weakref.ref(param.grad)
    optimizer.step()
    optimizer.zero_grad()
    assert grad() is None


def test_the_step_may_be_called_from_compiled_code():
    ours = with_grad(4)
    theirs = copy.deepcopy(ours)
    theirs.grad = ours.grad
    optimizer = fusestep.Adam([ours])
    torch.compile(lambda: optimizer.step(), backend="eager")()
    torch.optim.Adam([theirs]).step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr is -1"),
        ({"lr": torch.ones(2)}, r"lr has shape \[2\]"),
        ({"betas": (0.9, 1)}, r"betas\[1\] is 1"),
        ({"eps": float("nan")}, "eps is nan"),
        ({"weight_decay": -1}, "weight_decay is -1"),
        ({"max_grad_norm": 0}, "max_grad_norm is 0"),
        ({"weight_update": "kahan"}, "weight_update is 'kahan'"),
        ({"weight_update": "stochastic"}, "is float16"),
        ({"state_dtype": torch.float16}, "state_dtype is torch.float16"),
        ({"seed": -1}, "seed is -1"),
        ({"differentiable": True}, "differentiable=True"),
        ({"decoupled_weight_decay": False}, "use Adam"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fusestep.AdamW([with_grad(2, dtype=torch.float16)], **options)


def test_groups_cannot_have_clip_norms_of_their_own():
    with pytest.raises(ValueError, match="max_grad_norm differs"):
        fusestep.Adam([{"params": [with_grad(2)], "max_grad_norm": 1}, {"params": [with_grad(2)]}])
