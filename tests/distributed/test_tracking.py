"""Averages, reports and refusals on two ranks, against one process."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import fusestep
from tests.distributed.test_lean_optimizer import build, network, state_of, train
from tests.distributed.test_optimizer import mesh
from tests.optim.test_checkpoints import assert_same
from tests.optim.test_report import columns

OPTIONS = {"lr": 0.05, "ema_decay": 0.5, "weight_update": "split", "state_dtype": "8bit"}
X = torch.ones(2, 45, dtype=torch.bfloat16)


@mock.patch("fusestep.optim.in_backward.BUCKET_BYTES", 10_000)
def _averages_and_reports(in_backward):
    results, reports = [], []
    for sharded in (True, False):
        model, optimizer = build(sharded, **OPTIONS)
        train(model, optimizer, [0])
        with optimizer.reporting() as report:
            with (
                optimizer.step_in_backward()
                if in_backward and sharded
                else contextlib.nullcontext()
            ):
                model(X).sum().backward()
            optimizer.step()
        reports.append(columns(report))
        optimizer.zero_grad()
        optimizer.step()  # every weight rests, the gathered bias too
        results.append(train(model, optimizer, [1]))
    assert_same(*results)
    torch.testing.assert_close(*reports, rtol=1e-6, atol=0)


@pytest.mark.parametrize("in_backward", [False, True])
def test_under_fsdp_they_equal_one_processs(on_two_ranks, in_backward):
    on_two_ranks(_averages_and_reports, in_backward)


def outputs_around_the_block(model, optimizer, own):
    for _ in range(2):
        model(X).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        before = model(X)  # FSDP2's root now stays gathered
        with own.ema_weights():
            inside = model(X)
        assert not torch.equal(inside, before)
        return before, inside, model(X)


def _model_holds_its_average():
    model, optimizer = build(False, **OPTIONS)
    expected = outputs_around_the_block(model, optimizer, optimizer)
    assert_same(expected[0], expected[2])

    model = fully_shard(network(False), mesh=mesh())
    optimizer = fusestep.AdamW(model.parameters(), **OPTIONS)
    assert_same(outputs_around_the_block(model, optimizer, optimizer), expected)

    model = network(False)
    zero = ZeroRedundancyOptimizer(model.parameters(), fusestep.AdamW, **OPTIONS)
    assert_same(outputs_around_the_block(model, zero, zero.optim), expected)


def test_every_rank_sees_the_whole_average_and_then_its_own_weights(on_two_ranks):
    on_two_ranks(_model_holds_its_average)


def _resharded(folder):
    for sharded in (True, False):
        first, second = build(sharded, **OPTIONS), build(not sharded)
        train(*first, [0])
        dcp.save(state_of(*first), checkpoint_id=folder / str(sharded))
        dcp.load({"model": second[0].state_dict()}, checkpoint_id=folder / str(sharded))
        second[1].load_distributed(second[0], folder / str(sharded))
        found = train(*second, [1])
        assert "ema" in found[0]
        assert_same(found, train(*first, [1]))


def test_the_average_goes_between_one_rank_and_two(on_two_ranks, tmp_path):
    on_two_ranks(_resharded, tmp_path)


def with_flat_shards(**options):
    """As DeepSpeed's ZeRO leaves an optimizer."""
    optimizer = fusestep.AdamW(network(False).parameters(), **options)
    shard = torch.ones(8, requires_grad=True)
    shard.grad = torch.ones(8)
    optimizer.param_groups[0]["params"] = [shard]
    return optimizer


def _refused(compiled):
    def run(function):
        torch.compiler.reset()
        (torch.compile(function, backend="eager") if compiled else function)()

    def in_backward():
        with optimizer.step_in_backward():
            model(X).sum().backward()

    def step():
        optimizer.step()

    def reported():
        with optimizer.reporting():
            optimizer.step()

    model = DistributedDataParallel(network(False))
    optimizer = fusestep.AdamW(model.parameters())
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        run(in_backward)
    for options, function, message in [
        ({"max_grad_norm": 1.0}, step, "max_grad_norm .*gradient_clipping"),
        ({"skip_above": 1.0}, step, "skip_above .*DeepSpeed"),
        ({"ema_decay": 0.5}, step, "ema_decay .*DeepSpeed"),
        ({}, reported, "reporting .*DeepSpeed"),
        ({}, in_backward, "step_in_backward .*DeepSpeed"),
    ]:
        optimizer = with_flat_shards(**options)
        with pytest.raises(RuntimeError, match=message):
            run(function)
        assert not optimizer.state
    optimizer.step()  # each element's own update needs nothing from other ranks
    assert len(optimizer.state) == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_what_ddp_and_flat_shards_would_get_wrong_is_refused(on_two_ranks, compiled):
    on_two_ranks(_refused, compiled)
