"""What only a card, or the mock of one, can show: waits, and graph capture."""

import pytest
import torch

import fusestep
from tests.helpers import no_waiting
from tests.optim.test_checkpoints import assert_same
from tests.optim.test_report import columns

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def tracked_optimizer():
    """Each group has its own rate on the device, and the last parameter rests."""
    params = [torch.ones(size, device="cuda") for size in (5, 300, 7)]
    rates = [torch.full((), rate, device="cuda") for rate in (0.1, 0.2, 0.3)]
    groups = [{"params": [param], "lr": rate} for param, rate in zip(params, rates, strict=True)]
    optimizer = fusestep.AdamW(groups, ema_decay=0.5, skip_above=100.0)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    params[-1].grad = None
    return params, rates, optimizer


def test_an_average_and_a_report_wait_for_nothing():
    params, _, optimizer = tracked_optimizer()
    with no_waiting():
        with optimizer.reporting() as report:
            optimizer.step()
        with optimizer.ema_weights():
            average = params[1].clone()
    assert report.grad_norm.is_cuda
    assert report.update_norm.tolist() == pytest.approx([0.1 * 5**0.5, 0.2 * 300**0.5], rel=0.02)
    assert average[0].item() == pytest.approx(0.75, rel=0.01)


def test_a_captured_step_averages_reports_and_skips_anew_at_each_replay():
    results = []
    for captured in (False, True):
        params, rates, optimizer = tracked_optimizer()
        graph, seen = torch.cuda.CUDAGraph(), []
        with optimizer.reporting() as report:
            if captured:
                with torch.cuda.graph(graph):
                    optimizer.step()
            for size in (2.0, 1e3, 3.0):
                params[0].grad.fill_(size)
                rates[1].mul_(0.5)
                (graph.replay if captured else optimizer.step)()
                seen.append(torch.stack(columns(report)))
        results.append((seen, [optimizer.state[param] for param in params]))
    assert_same(*results)
    assert not seen[1][1].any()


def test_a_decay_that_a_replay_would_not_follow_is_refused():
    _, _, optimizer = tracked_optimizer()
    optimizer.param_groups[0]["ema_decay"] = torch.tensor(0.5, device="cuda")
    with pytest.raises(RuntimeError, match="ema_decay"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
