"""Muon on two ranks, against one process."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import fusestep
from fusestep.optim.muon import waves
from tests.distributed.test_optimizer import mesh, whole
from tests.optim.test_checkpoints import assert_same
from tests.optim.test_muon import orthogonalised

LEANEST = {"weight_update": "stochastic", "state_dtype": "8bit"}


def network(sharded):
    """Its shards are uneven."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(a, b) for a, b in [(45, 101), (101, 45)] * 2 + [(45, 3)]))
    for module in (*model, model) if sharded else ():
        fully_shard(module, mesh=mesh())
    return model


def build(sharded, **options):
    model = network(sharded)
    return model, fusestep.Muon(fusestep.muon_groups(model), 0.02, **options)


def train(model, optimizer, steps, in_backward=False, seed=0):
    for step in steps:
        x = torch.randn(200, 45, generator=torch.Generator().manual_seed(step + seed))
        with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
            model(x.to(next(model.parameters()).dtype)).sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [whole(param.detach()) for param in model.parameters()]


def _fsdp_matches_one_process(options, in_backward):
    expected = train(*build(False, **options), range(2))
    with mock.patch.object(waves, "orthogonalise_", wraps=waves.orthogonalise_) as spy:
        found = train(*build(True, **options), range(2), in_backward)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    assert sum(len(call.args[0]) for call in spy.call_args_list) == 4  # half of 4 matrices, twice


@pytest.mark.parametrize(("options", "in_backward"), [({"max_grad_norm": 0.01}, False), ({}, True)])
def test_fsdp_shares_the_matrices_out(on_two_ranks, options, in_backward):
    on_two_ranks(_fsdp_matches_one_process, options, in_backward)


def _any_placement(flatten, gathers):
    cases = [((1, 40), Shard(0)), ((90, 47), Shard(1)), ((91, 64), Shard(0)), ((7, 9), Replicate())]
    cases += [((3, 5, 8), Shard(axis)) for axis in range(3)] + [((1, 4, 6), Shard(0))]
    plain, sharded = [], []
    for shape, placement in cases:
        plain.append(torch.randn(shape))
        sharded.append(distribute_tensor(plain[-1].clone(), mesh(), [placement]))
        plain[-1].grad = torch.randn(shape)
        sharded[-1].grad = distribute_tensor(plain[-1].grad, mesh(), [placement])
    # The route of a mesh with several split axes, which would take four ranks.
    gathering = mock.patch.object(waves, "_route", lambda *_: (waves._GatheredWave, None, 1))
    for params in (plain, sharded):
        optimizer = fusestep.Muon([{"params": params, "flatten": flatten}], 1.0, state_dtype="8bit")
        with (
            mock.patch.dict(waves.WAVE, cpu=200),
            gathering if gathers else contextlib.nullcontext(),
        ):
            optimizer.step()
    torch.testing.assert_close(list(map(whole, sharded)), plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("flatten", "gathers"), [(True, False), (False, False), (True, True)])
def test_any_placement_and_empty_shards(on_two_ranks, flatten, gathers):
    on_two_ranks(_any_placement, flatten, gathers)


def _parts_across_shards(transposed):
    grad = torch.randn(21, 10)
    expected = torch.cat([orthogonalised(part) for part in grad.split([9, 7, 5])]).float()
    grad, expected = (x.T.contiguous() if transposed else x for x in (grad, expected))
    param = distribute_tensor(torch.zeros_like(grad), mesh(), [Shard(0)])
    param.grad = distribute_tensor(grad, mesh(), [Shard(0)])
    fusestep.Muon([{"params": [param], "parts": [9, 7, 5], "transposed": transposed}], 1.0).step()
    torch.testing.assert_close(whole(param), -expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_fused_matrixs_parts_need_not_follow_its_shards(on_two_ranks, transposed):
    on_two_ranks(_parts_across_shards, transposed)


def _replicas_stay_equal():
    results = []
    for kind in (fusestep.Muon, lambda *a, **k: ZeroRedundancyOptimizer(*a, fusestep.Muon, **k)):
        model = DistributedDataParallel(network(False).bfloat16())
        # ZeRO copies these into every group, whichever algorithm they are for.
        options = {"momentum": 0.5, "cautious_decay": True, "adamw_betas": (0.8, 0.9), **LEANEST}
        optimizer = kind(fusestep.muon_groups(model), lr=0.02, max_grad_norm=0.1, **options)
        results.append(train(model, optimizer, range(2), seed=10 * dist.get_rank()))
        adamws = getattr(optimizer, "optim", optimizer).param_groups[-1]
        assert (adamws["betas"], adamws.get("momentum")) == ((0.8, 0.9), None)
        everyones = [None, None]
        dist.all_gather_object(everyones, results[-1])
        assert_same(*everyones)
    torch.testing.assert_close(*results, atol=0.01, rtol=0)


def test_replicas_stay_equal_under_ddp_and_zero(on_two_ranks):
    on_two_ranks(_replicas_stay_equal)


def _checkpoints_reshard(folder):
    def contents(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    first, second = build(True, state_dtype="8bit"), build(False, state_dtype="8bit")
    train(*first, range(2))
    dcp.save(contents(*first), checkpoint_id=folder)
    dcp.load(loaded := contents(*second), checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    torch.testing.assert_close(train(*second, [2]), train(*first, [2]), atol=2e-4, rtol=0)


def test_checkpoints_reshard(on_two_ranks, tmp_path):
    on_two_ranks(_checkpoints_reshard, str(tmp_path))


def _fsdp1_is_refused():
    for options in ({}, {"use_orig_params": True}):
        model = FullyShardedDataParallel(network(False), device_id=torch.device("cpu"), **options)
        with pytest.raises(RuntimeError, match="use fully_shard"):
            fusestep.Muon(model.parameters())
        with pytest.raises(RuntimeError, match="use fully_shard"):
            fusestep.muon_groups(model)


def test_fsdp1_is_refused(on_two_ranks):
    on_two_ranks(_fsdp1_is_refused)
