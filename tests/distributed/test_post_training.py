"""Scores and divergences on two ranks, against one process."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import fusestep
from tests.distributed.test_losses import compare
from tests.distributed.test_optimizer import mesh, whole
from tests.loss.post_training import head_logits, torch_divergence, torch_scores
from tests.loss.test_scores import labels_and_ids


def side_by_side(scores):
    return torch.cat([whole(s).reshape(3, 5, -1) for s in scores[:4]], -1)


def _scores(placements, classes):
    target, ids = labels_and_ids((3, 5), classes)
    options = {"ids": ids, "temperature": 0.7}
    if len(placements) == 1:
        operands = [torch.randn(3, 5, classes) * 3]
        ours, logits = (lambda x, **o: fusestep.log_probs(x, target, **o)), (lambda x: x)
    else:
        operands = [torch.randn(3, 5, 4), torch.randn(classes, 4), torch.randn(classes)]

        def ours(x, *head, **options):
            head = fusestep.Head(*head, 0.8, 5.0)
            return fusestep.linear_log_probs(x, head, target, max_scratch_bytes=1500, **options)

        def logits(x, *head):
            return head_logits(x, fusestep.Head(*head, 0.8, 5.0))

    compare(
        lambda *x: side_by_side(ours(*x, **options)),
        lambda *x: side_by_side(torch_scores(logits(*x), target, **options)),
        operands,
        placements,
    )
    spread = [
        distribute_tensor(t, mesh(), [p]) if p else t
        for t, p in zip(operands, placements, strict=True)
    ]
    found, expected = (ours(*x, moments=True)[4:] for x in (spread, operands))
    torch.testing.assert_close(tuple(map(whole, found)), expected)
    with pytest.raises(IndexError, match=f"ids holds {classes}"):
        ours(*spread, ids=torch.full_like(ids, classes))


@pytest.mark.parametrize(
    ("placements", "classes"),
    [
        ([Shard(2)], 75),
        ([Shard(0)], 75),
        ([None, Shard(0), Shard(0)], 75),
        ([None, Shard(0), Shard(0)], 1),
        ([Shard(1), Replicate(), Replicate()], 75),
    ],
    ids=str,
)
def test_sharded_scores(on_two_ranks, placements, classes):
    on_two_ranks(_scores, placements, classes)


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 75)

    def forward(self, x, target, fused=True):
        hidden, (weight, bias) = (
            self.body(x),
            (
                p.full_tensor(grad_placements=[Partial("avg")]) if isinstance(p, DTensor) else p
                for p in self.head.parameters()
            ),
        )
        if not fused:
            logits = F.linear(hidden, weight, bias)
            return sum(torch_scores(logits, target)).mean() + torch_divergence(logits, x @ weight.T)
        head = fusestep.Head(weight, bias)
        scores = fusestep.linear_log_probs(hidden, head, target)
        distance = fusestep.linear_divergence(hidden, head, x, weight, reduction="none")
        return (sum(scores[:3]) + distance).mean()


def _gathered(own_group):
    plain, model = Policy(), Policy()
    x, target = torch.randn(6, 4), torch.randint(75, (6,))
    plain(x, target, fused=False).backward()
    if own_group:  # never called, so it stays sharded, and forward gathers it
        fully_shard(model.head, mesh=mesh())
    fully_shard(model, mesh=mesh(), reshard_after_forward=True)
    model(*(t.chunk(2)[dist.get_rank()] for t in (x, target))).backward()
    for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(whole(found.grad), expected.grad)
    with pytest.raises(NotImplementedError, match="full_tensor"):
        fusestep.linear_divergence(x, model.head.weight, x, plain.head.weight)


@pytest.mark.parametrize("own_group", [False, True])
def test_a_head_that_fsdp_has_gathered(on_two_ranks, own_group):
    on_two_ranks(_gathered, own_group)
