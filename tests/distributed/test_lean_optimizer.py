"""Split masters, 8-bit moments and stepping in backward, on two ranks against one process."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import fusestep
from fusestep._dtensor import whole
from tests.distributed.test_optimizer import mesh
from tests.optim.test_checkpoints import assert_same

LEANEST = {"weight_update": "stochastic", "state_dtype": "8bit"}
MODES = [LEANEST, {"weight_update": "split", "state_dtype": "8bit"}]
without_buckets = mock.patch("fusestep.optim.in_backward.BUCKET_BYTES", 0)


def network(sharded):
    """Uneven shards; a bias whose shards would split a block; and one row for two ranks."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(45, 4101), nn.Tanh(), nn.Linear(4101, 1)).bfloat16()
    for module in (model[0], model[2], model) if sharded else ():
        fully_shard(module, mesh=mesh())
    return model


def train(model, optimizer, steps, in_backward=False):
    for step in steps:
        x = torch.randn(4, 45, generator=torch.Generator().manual_seed(step)).bfloat16()
        with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
            model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    states = map(optimizer.full_precision_state, model.parameters())
    return [{key: whole(tensor) for key, tensor in state.items()} for state in states]


def build(sharded, **options):
    model = network(sharded)
    return model, fusestep.AdamW(model.parameters(), **options)


@without_buckets
def _matches_one_process(options):
    expected = train(*build(False, **options), range(3))
    for in_backward in (False, True):
        model, optimizer = build(True, **options)
        assert_same(train(model, optimizer, range(3), in_backward), expected)
        assert optimizer.state[model[0].weight]["moment_scales"].placements == (Shard(0),)
    clipped = [build(sharded, max_grad_norm=0.1, **options) for sharded in (True, False)]
    for pair in clipped:
        train(*pair, [0])
    torch.testing.assert_close(*(optimizer.grad_norm for _, optimizer in clipped))


@pytest.mark.parametrize("options", MODES, ids=["stochastic", "split"])
def test_fsdp_matches_one_process(on_two_ranks, options):
    on_two_ranks(_matches_one_process, options)


@without_buckets
def _freed_in_backward():
    model, optimizer = build(True, **LEANEST)
    last, steps = model[2].weight, []
    with optimizer.step_in_backward():
        x = torch.ones(45, dtype=torch.bfloat16, requires_grad=True)
        x.register_hook(lambda _: steps.append((last.grad, last in optimizer.state)))
        model(x).sum().backward()
    assert steps == [(None, True)]


def test_fsdp_steps_a_layer_before_backward_ends(on_two_ranks):
    on_two_ranks(_freed_in_backward)


def _other_axes():
    for shape, axis, stays in [((70, 128), 1, True), ((70, 90), 1, False), ((8192,), 0, True)]:
        plain, grad = torch.randn(shape), torch.randn(shape)
        param = distribute_tensor(plain.clone(), mesh(), [Shard(axis)])
        param.grad, plain.grad = distribute_tensor(grad, mesh(), [Shard(axis)]), grad
        ours = fusestep.AdamW([param], state_dtype="8bit")
        single = torch.optim.AdamW([plain])
        ours.step()
        single.step()
        assert (ours.state[param]["exp_avg_codes"].placements == param.placements) == stays
        found = ours.full_precision_state(param)
        assert found["exp_avg"].placements == param.placements
        torch.testing.assert_close(whole(param), plain)
        torch.testing.assert_close(whole(found["exp_avg"]), grad / 10, rtol=1 / 8, atol=1e-5)


def test_shards_that_would_split_a_block_are_gathered(on_two_ranks):
    on_two_ranks(_other_axes)


@without_buckets
def _refused():
    for wrap in (DistributedDataParallel, replicate):
        model = wrap(network(False))
        optimizer = fusestep.AdamW(model.parameters())
        with pytest.raises(RuntimeError, match="DistributedDataParallel"):
            train(model, optimizer, [0], in_backward=True)
        assert not optimizer.state
    x = torch.ones(45, dtype=torch.bfloat16)
    with (
        pytest.raises(RuntimeError, match="second gradient"),  # the caller's word was false
        optimizer.step_in_backward(gradients_are_final=True),
    ):
        model(x).sum().backward()
    model, optimizer = build(False)
    with optimizer.step_in_backward(gradients_are_final=True):
        model(x).sum().backward()
    assert len(optimizer.state) == 4
    zero = ZeroRedundancyOptimizer(network(False).parameters(), fusestep.AdamW, seed=None)
    with pytest.raises(RuntimeError, match="ZeRO"):
        zero.optim.step_in_backward().__enter__()


def test_wrappers_that_average_after_backward_are_refused(on_two_ranks):
    on_two_ranks(_refused)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def load(pair, folder, **options):
    state = state_of(*pair)
    dcp.load(state, checkpoint_id=folder, **options)
    set_state_dict(*pair, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return pair


def _resharded(folder, options):
    for saved_sharded in (True, False):
        first = build(saved_sharded, **options)
        train(*first, range(2))
        dcp.save(state_of(*first), checkpoint_id=folder / str(saved_sharded))
        resumed = load(build(not saved_sharded, **options), folder / str(saved_sharded))
        assert_same(train(*resumed, range(2, 4)), train(*first, range(2, 4)))


@pytest.mark.parametrize("options", MODES, ids=["stochastic", "split"])
def test_checkpoints_go_between_one_rank_and_two(on_two_ranks, tmp_path, options):
    on_two_ranks(_resharded, tmp_path, options)


def _format_1_into_another_mode(folder):
    first = build(False)
    train(*first, range(2))
    state = state_of(*first)
    state["optimizer"]["param_groups"][0]["fusestep_version"] = 1
    dcp.save(state, checkpoint_id=folder)
    resumed = load(build(True), folder)
    for _, optimizer in (first, resumed):
        optimizer.convert_state(**MODES[1])
    assert_same(train(*resumed, [2]), train(*first, [2]))


def test_a_format_1_checkpoint_resumes_in_another_mode(on_two_ranks, tmp_path):
    on_two_ranks(_format_1_into_another_mode, tmp_path)


def _partial_loads(folder):
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    for number, saved in enumerate([{"weight_update": "split"}, {"kind": torch.optim.AdamW}]):
        dcp.save(state_of(*stepped_twice(**saved)), checkpoint_id=folder / str(number))
        with pytest.raises(ValueError, match=r"allow_partial_load.*load_distributed"):
            load(build(True, **LEANEST), folder / str(number), planner=planner)


def test_a_partial_load_that_shows_is_refused(on_two_ranks, tmp_path):
    on_two_ranks(_partial_loads, tmp_path)


def stepped_twice(kind=fusestep.AdamW, **options):
    model = network(False)
    optimizer = kind([p for p in model.parameters() if p.ndim == 2], **options)
    for _ in range(2):
        model(torch.ones(45, dtype=torch.bfloat16)).backward()
        optimizer.step()
    return model, optimizer


def _loaded_by_its_own_keys(folder):
    cases = [
        (LEANEST | {"amsgrad": True}, fusestep.AdamW, {}),
        ({"weight_update": "split"}, fusestep.AdamW, LEANEST),
        ({"kind": torch.optim.AdamW}, fusestep.AdamW, LEANEST),
        ({"kind": torch.optim.Muon, "ns_steps": 1}, fusestep.Muon, LEANEST),
    ]
    for number, (saved, kind, options) in enumerate(cases):
        first = stepped_twice(**saved)
        dcp.save({"run": state_of(*first)}, checkpoint_id=folder / str(number))
        plain = kind(first[1].param_groups[0]["params"], **options)
        plain.load_state_dict(first[1].state_dict())

        model = network(True)
        optimizer = kind([{"params": [model[i].weight]} for i in (2, 0)], **options)
        if kind is fusestep.AdamW:
            model(torch.ones(45, dtype=torch.bfloat16)).neg().backward()
            optimizer.step()
        optimizer.load_distributed(model, folder / str(number), "run.optimizer")
        found, expected = optimizer.state_dict(), plain.state_dict()
        assert found["param_groups"] == expected["param_groups"]
        for index, state in expected["state"].items():
            assert_same({key: whole(t) for key, t in found["state"][index].items()}, state)
        assert found["state"][0].keys() > {"step"}

    with pytest.raises(ValueError, match=r"under \['run.optimizer'\]"):
        optimizer.load_distributed(model, folder / "0")
    with pytest.raises(ValueError, match=r"lacks the parameters \['0.bias', '2.bias'\]"):
        fusestep.AdamW(model.parameters()).load_distributed(model, folder / "0", "run.optimizer")
    other = fusestep.AdamW([{"params": [model[i].weight]} for i in (2, 0)])
    with pytest.raises(ValueError, match="expected Adam's"):
        other.load_distributed(model, folder / "3", "run.optimizer")
    assert len(other.param_groups) == 2


def test_load_distributed_loses_nothing_whatever_the_modes(on_two_ranks, tmp_path):
    on_two_ranks(_loaded_by_its_own_keys, tmp_path)
