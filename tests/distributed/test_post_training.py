"""Scores and divergences on two ranks, against one process."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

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
        ([Replicate(), Shard(0), Shard(0)], 75),
        ([Replicate(), Shard(0), Shard(0)], 1),
        ([Shard(1), Replicate(), Replicate()], 75),
    ],
    ids=str,
)
def test_sharded_scores(on_two_ranks, placements, classes):
    on_two_ranks(_scores, placements, classes)


class Tied(torch.nn.Module):
    """It gives hidden states, so that a loss meets its head outside FSDP2's forward."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.teacher = torch.nn.Linear(4, 75), torch.nn.Linear(4, 75)
        self.teacher.requires_grad_(False)

    def forward(self, tokens):
        return F.embedding(tokens, self.head.weight).tanh()


def objective(model, tokens, target, fused=True):
    hidden = model(tokens)
    head, teacher = (fusestep.Head(m.weight, m.bias) for m in (model.head, model.teacher))
    if not fused:
        logits, teacher_logits = head_logits(hidden, head), head_logits(hidden, teacher)
        losses = F.cross_entropy(logits, target) + torch_divergence(logits, teacher_logits)
        return losses + sum(torch_scores(logits, target)[1:]).mean()
    losses = fusestep.linear_cross_entropy(hidden, head.weight, target, linear_bias=head.bias)
    losses = losses + fusestep.linear_divergence(hidden, head, hidden, teacher)
    return losses + sum(fusestep.linear_log_probs(hidden, head, target)[1:3]).mean()


def _outside_forward(same_batch):
    plain, model = Tied(), fully_shard(Tied(), mesh=mesh(), reshard_after_forward=True)
    batch = torch.randint(75, (2, 6))
    own = batch if same_batch else batch.chunk(2, dim=1)[dist.get_rank()]
    objective(plain, *batch, fused=False).backward()
    loss = objective(model, *own)
    torch.testing.assert_close(loss, objective(plain, *own, fused=False))
    loss.backward()
    for found, expected in zip(model.head.parameters(), plain.head.parameters(), strict=True):
        assert found.grad.placements == found.placements
        torch.testing.assert_close(whole(found.grad), expected.grad)

    # The tied head gets one gradient from the loss, and a later one from FSDP2.
    model.zero_grad()
    optimizer = fusestep.Adam(model.head.parameters(), eps=0.1)
    with optimizer.step_in_backward():
        objective(model, *own).backward()
    torch.optim.Adam(plain.head.parameters(), eps=0.1).step()
    torch.testing.assert_close(whole(model.head.weight), plain.head.weight, atol=1e-7, rtol=0)


@pytest.mark.parametrize("same_batch", [False, True])
def test_a_head_that_fsdp_has_sharded_is_gathered(on_two_ranks, same_batch):
    on_two_ranks(_outside_forward, same_batch)


def _divide_factor():
    batch = torch.randint(75, (2, 6), generator=torch.Generator().manual_seed(0))
    own = batch.chunk(2, dim=1)[dist.get_rank()]
    for head_of in (lambda weight: weight, lambda weight: weight * 1):
        plain, model = Tied(), fully_shard(Tied(), mesh=mesh(), reshard_after_forward=True)
        logits = F.linear(plain(batch[0]), plain.head.weight)
        F.cross_entropy(logits, batch[1], reduction="sum").div(5).backward()
        model.set_force_sum_reduction_for_comms(True)  # Gloo has no scaled sum.
        hidden = model(own[0])
        head = head_of(model.head.weight)
        loss = fusestep.linear_cross_entropy(hidden, head, own[1], reduction="sum")
        model.set_gradient_divide_factor(5.0)
        loss.backward()
        torch.testing.assert_close(whole(model.head.weight.grad), plain.head.weight.grad)

    model.set_all_reduce_hook(lambda grad: grad.mul_(2))
    loss = fusestep.linear_cross_entropy(model(own[0]).detach(), model.head.weight, own[1])
    with pytest.raises(RuntimeError, match="has an all-reduce hook"):
        loss.backward()


def test_a_gathered_head_follows_fsdps_divide_factor(on_two_ranks):
    on_two_ranks(_divide_factor)


def _other_placements():
    x, weight, target = torch.randn(6, 4), torch.randn(75, 4), torch.randint(75, (6,))
    F.cross_entropy(x @ weight.requires_grad_().T, target).backward()
    own_x, own_target = (t.chunk(2)[dist.get_rank()] for t in (x, target))
    for placement in (Replicate(), Shard(1)):
        head = distribute_tensor(weight.detach(), mesh(), [placement]).requires_grad_()
        fusestep.linear_cross_entropy(own_x, head, own_target).backward()
        torch.testing.assert_close(whole(head.grad), weight.grad)
    with pytest.raises(NotImplementedError, match="to_local"):
        fusestep.linear_divergence(distribute_tensor(x, mesh(), [Shard(0)]), head, x, weight)


def test_a_head_of_any_placement_has_its_gradient_averaged(on_two_ranks):
    on_two_ranks(_other_placements)
