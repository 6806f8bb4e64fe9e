"""Each function whose name starts with `_` runs on both ranks, and compares with one process."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import fusestep
from tests.distributed.test_optimizer import mesh, whole
from tests.helpers import assert_ulps, torch_loss

EVERYTHING = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 6.0, "z_loss": 0.01}


def problems(classes):
    labels = torch.randint(classes, (3, 5))
    labels[0, :2] = -100
    weights = {"weight": torch.rand(classes), "sample_weight": torch.rand(3, 5)}
    targets = [labels, torch.rand(3, 5, classes)]
    for target, reduction, options in itertools.product(
        targets, ["mean", "sum", "none"], [{}, EVERYTHING | weights]
    ):
        yield target, {**options, "reduction": reduction}
    yield labels, {"normalizer": 4}


def compare(ours, exact, operands, placements):
    spread = [
        distribute_tensor(t, mesh(), [p]) if p else t.clone()
        for t, p in zip(operands, placements, strict=True)
    ]
    results = []
    for function, leaves in ((ours, spread), (exact, [t.double() for t in operands])):
        loss = whole(function(*(leaf.requires_grad_() for leaf in leaves)))
        upstream = torch.randn(loss.shape, generator=torch.Generator().manual_seed(0))
        results.append([loss, *map(whole, torch.autograd.grad((loss * upstream).sum(), leaves))])
    for found, expected in zip(*results, strict=True):
        assert_ulps(found, expected, 32, scale=expected.abs().max() + 0.01)


def _logits(placement, classes):
    for target, options in problems(classes):
        compare(
            lambda x, t=target, o=options: fusestep.cross_entropy(x, t, dim=-1, **o),
            lambda x, t=target, o=options: torch_loss(x, t, dim=-1, **o),
            [torch.randn(3, 5, classes) * 4],
            [placement],
        )


@pytest.mark.parametrize(
    ("placement", "classes"),
    [(Shard(2), 75), (Shard(2), 1), (Shard(0), 75), (Replicate(), 75)],
    ids=str,
)
def test_sharded_logits(on_two_ranks, placement, classes):
    on_two_ranks(_logits, placement, classes)


def _head(placements, classes):
    for target, options in problems(classes):
        compare(
            lambda x, w, b, t=target, o=options: fusestep.linear_cross_entropy(
                x, w, t, linear_bias=b, max_scratch_bytes=1500, **o
            ),
            lambda x, w, b, t=target, o=options: torch_loss(F.linear(x, w, b), t, dim=-1, **o),
            [torch.randn(3, 5, 4), torch.randn(classes, 4), torch.randn(classes)],
            placements,
        )


@pytest.mark.parametrize(
    ("placements", "classes"),
    [
        ([None, Shard(0), Shard(0)], 75),
        ([Replicate(), Shard(0), Shard(0)], 1),
        ([Replicate(), Shard(0), None], 75),
        ([Shard(1), Shard(0), Shard(0)], 75),
        ([Shard(0), Replicate(), Replicate()], 75),
    ],
    ids=str,
)
def test_sharded_heads(on_two_ranks, placements, classes):
    on_two_ranks(_head, placements, classes)


def _bfloat16_head():
    operands = [(torch.randn(shape) / 2).bfloat16() for shape in ((50, 16), (75, 16))]
    y = torch.randint(75, (50,))
    wide = [t.double().requires_grad_() for t in operands]
    exact = torch.autograd.grad(F.cross_entropy(F.linear(*wide), y), wide)
    x = distribute_tensor(operands[0], mesh(), [Replicate()]).requires_grad_()
    w = distribute_tensor(operands[1], mesh(), [Shard(0)])
    for scratch in (None, 3000):
        options = {"gemm_dtype": torch.bfloat16, "max_scratch_bytes": scratch}
        loss = whole(fusestep.linear_cross_entropy(x, w.requires_grad_(), y, **options))
        for found, expected in zip(torch.autograd.grad(loss, (x, w)), exact, strict=True):
            assert (whole(found) - expected).norm() < 2**-8 * expected.norm()


def test_a_sharded_head_on_bfloat16_gemms(on_two_ranks):
    on_two_ranks(_bfloat16_head)


def _edges():
    x, y = torch.randn(5, 4000), torch.tensor([0, 1, 3999, -100, 5])
    x[0], x[0, 0] = -30.0, 0.0  # confident
    x[1, 2000:] = -math.inf  # one rank's classes are all masked
    x[4, 2000:] = math.nan
    sharded = distribute_tensor(x, mesh(), [Shard(1)]).requires_grad_()
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        loss, stats = fusestep.cross_entropy(sharded, y, reduction="none", return_stats=True)
        loss.sum().backward()
    assert [call.args[1].shape for call in gather.call_args_list] == [(7, 5)]
    assert sharded.grad.placements == sharded.placements
    expected, expected_stats = fusestep.cross_entropy(
        x.requires_grad_(), y, reduction="none", return_stats=True
    )
    expected.sum().backward()
    assert_ulps(whole(loss), expected, 8)
    assert_ulps(whole(sharded.grad), x.grad, 8)
    torch.testing.assert_close([whole(t)[:4] for t in stats], [t[:4] for t in expected_stats])
    with pytest.raises(IndexError, match="label 4000"):
        fusestep.cross_entropy(sharded, y + 4000 * (y == 0))


def test_sharded_edges_stats_and_traffic(on_two_ranks):
    on_two_ranks(_edges)
