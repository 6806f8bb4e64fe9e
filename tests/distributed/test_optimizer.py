"""Each function whose name starts with `_` runs on both ranks, and compares with one process."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import fusestep

STOCHASTIC = {"weight_update": "stochastic", "state_dtype": torch.bfloat16, "seed": 3}
MODES = [(torch.float32, {}), (torch.bfloat16, {}), (torch.bfloat16, STOCHASTIC)]


def mesh():
    return init_device_mesh("cpu", (2,))


def network(dtype=torch.float32):
    """Seven rows shard unevenly, and one row leaves the second rank with none."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1)).to(
        dtype
    )


def optimizer_for(model, **options):
    return fusestep.AdamW(model.parameters(), 0.01, eps=0.01, max_grad_norm=0.1, **options)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(model, optimizer, steps, split=False):
    """Unless the batch is split, both ranks get the gradients of one process, bit for bit."""
    norms = []
    for step in steps:
        x = torch.randn(8, 5, generator=torch.Generator().manual_seed(step))
        x = x.chunk(2)[dist.get_rank()] if split else x
        optimizer.zero_grad()
        model(x.to(next(model.parameters()).dtype)).square().mean().backward()
        optimizer.step()
        norms.append(getattr(optimizer, "optim", optimizer).grad_norm)
    return norms, [whole(p).detach().clone() for p in model.parameters()]


def alone(dtype, options, steps=range(4)):
    model = network(dtype)
    return train(model, optimizer_for(model, **options), steps)


def _wrapped(wrapper, dtype, options):
    model, split = network(dtype), dtype is torch.float32
    model = fully_shard(model, mesh=mesh()) if wrapper == "fsdp" else DistributedDataParallel(model)
    torch.manual_seed(dist.get_rank())  # rounding must not depend on it
    optimizer = optimizer_for(model, **options)
    if wrapper == "zero":
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), fusestep.AdamW, lr=0.01, eps=0.01, max_grad_norm=0.1, **options
        )
    exactly = {} if split else {"atol": 0, "rtol": 0}
    torch.testing.assert_close(
        train(model, optimizer, range(4), split), alone(dtype, options), **exactly
    )
    if wrapper == "fsdp":
        for param, state in optimizer.state.items():
            assert all(
                t.placements == param.placements for key, t in state.items() if key != "step"
            )
    if wrapper == "zero":
        optimizer.consolidate_state_dict(0)
        saved = [optimizer.state_dict() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(saved)
        optimizer.load_state_dict(saved[0])
        resumed = train(model, optimizer, range(4, 6), split)[1]
        torch.testing.assert_close(resumed, alone(dtype, options, range(6))[1], **exactly)


@pytest.mark.parametrize("wrapper", ["ddp", "zero", "fsdp"])
@pytest.mark.parametrize(("dtype", "options"), MODES, ids=["float32", "master", "stochastic"])
def test_wrappers_match_one_process(on_two_ranks, wrapper, dtype, options):
    on_two_ranks(_wrapped, wrapper, dtype, options)


def _mixed_placements():
    plain = [torch.randn(5, 3) for _ in range(4)]
    placements = [[Shard(0)], [Shard(1)], [Replicate()], None]

    def placed(tensors):
        pairs = zip(tensors, placements, strict=True)
        return [distribute_tensor(t.clone(), mesh(), p) if p else t.clone() for t, p in pairs]

    params, grads = placed(plain), [torch.randn(5, 3) for _ in plain]
    for p, q, g, h in zip(params, plain, placed(grads), grads, strict=True):
        p.grad, q.grad = g, h
    params[2].grad = DTensor.from_local(grads[2] / 2, mesh(), [Partial()])
    ours, single = (fusestep.AdamW(ps, 0.1, eps=0.1, max_grad_norm=1.0) for ps in (params, plain))
    for _ in range(2):
        version = params[0]._version
        ours.step()
        single.step()
        assert params[0]._version > version
    torch.testing.assert_close(
        (ours.grad_norm, list(map(whole, params))), (single.grad_norm, plain)
    )

    if dist.get_rank() == 1:
        params[0].grad.to_local()[0] = math.inf
    ours.step()
    assert ours.step_skipped
    torch.testing.assert_close(list(map(whole, params)), plain)


def test_replicas_count_once_and_one_ranks_overflow_skips_all(on_two_ranks):
    on_two_ranks(_mixed_placements)


def _unknowable_norms():
    own_mesh = [DeviceMesh("cpu", [rank]) for rank in range(2)][dist.get_rank()]
    stage = DTensor.from_local(torch.ones(2), own_mesh, [Shard(0)])
    stage.grad = torch.ones_like(stage)
    with pytest.raises(RuntimeError, match="spans 1 of 2 ranks"):
        fusestep.AdamW([stage], max_grad_norm=1.0).step()
    for original in (False, True):
        cpu = torch.device("cpu")
        model = FullyShardedDataParallel(network(), device_id=cpu, use_orig_params=original)
        with pytest.raises(RuntimeError, match="FullyShardedDataParallel"):
            train(model, optimizer_for(model), range(1))


def test_a_norm_that_cannot_be_known_is_refused(on_two_ranks):
    on_two_ranks(_unknowable_norms)


def _checkpoint(folder, dtype, options):
    def build(sharded, **options):
        model = fully_shard(network(dtype), mesh=mesh()) if sharded else network(dtype)
        return model, optimizer_for(model, **options)

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    first = build(True, **options)
    train(*first, range(2))
    dcp.save(state_of(*first), checkpoint_id=folder)
    full = copy.deepcopy(first[1].state_dict())
    expected = train(*first, range(2, 4))
    for sharded in (True, False):
        resumed = build(sharded, **{**options, "seed": 99})
        state = state_of(*resumed)
        dcp.load(state, checkpoint_id=folder, no_dist=not sharded)
        set_state_dict(
            *resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        for key, saved in full["state"][0].items():
            torch.testing.assert_close(
                whole(resumed[1].state_dict()["state"][0][key]), whole(saved)
            )
        torch.testing.assert_close(
            train(*resumed, range(2, 4)), expected, **({"atol": 0, "rtol": 0} if sharded else {})
        )


@pytest.mark.parametrize(("dtype", "options"), MODES, ids=["float32", "master", "stochastic"])
def test_distributed_checkpoints_resume_on_one_rank_or_two(on_two_ranks, tmp_path, dtype, options):
    on_two_ranks(_checkpoint, tmp_path, dtype, options)


def _checkpoint_of_torchs(folder):
    """The recipe in docs/distributed.md."""
    models = [fully_shard(network(), mesh=mesh()) for _ in range(2)]
    theirs = torch.optim.AdamW(models[0].parameters(), 0.02, eps=0.01)
    theirs.grad_norm = None
    train(models[0], theirs, range(2))
    saved = dict(zip(("model", "optimizer"), get_state_dict(models[0], theirs), strict=True))
    dcp.save(saved, checkpoint_id=folder)

    model, optimizer = models[1], fusestep.AdamW(models[1].parameters(), seed=5)
    dcp.load({"model": model.state_dict()}, checkpoint_id=folder)
    optimizer.load_distributed(model, folder)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["seed"]) == (0.02, 5)
    torch.testing.assert_close(
        train(model, optimizer, range(2, 4)), train(models[0], theirs, range(2, 4))
    )


def test_a_distributed_checkpoint_of_torchs_adamw_resumes(on_two_ranks, tmp_path):
    on_two_ranks(_checkpoint_of_torchs, tmp_path)
