"""Each function whose name starts with `_` runs on both ranks, and compares with one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import fusestep
from tests.distributed.test_optimizer import mesh, whole
from tests.hf.models import batch, loss_and_grads, tiny, with_lora


def assert_trains_as_one_process(runner, model, stock, fused=True):
    inputs = batch(4)
    inputs["labels"][2:] = inputs["input_ids"][2:].where(inputs["labels"][:2] >= 0, -100)
    expected = loss_and_grads(stock, inputs)
    mine = {name: tensor.chunk(2)[dist.get_rank()] for name, tensor in inputs.items()}
    for _ in range(2):
        model.zero_grad()
        outputs = runner(**mine)
        assert (outputs.logits is None) == fused
        outputs.loss.backward()
        loss = outputs.loss.detach() / 2
        dist.all_reduce(loss)
        grads = {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}
        torch.testing.assert_close((loss, grads), expected, atol=1e-5, rtol=1e-4)


def _wrapped(wrapper, tied, patch_first):
    model, stock = (tiny("gemma2", tie_word_embeddings=tied) for _ in range(2))
    if patch_first:
        fusestep.hf.patch(model)
    runner = DistributedDataParallel(model) if wrapper == "ddp" else model
    if wrapper != "ddp":
        fully_shard(model.model.layers[0], mesh=mesh())
        if wrapper == "own group":
            group = [model.model.embed_tokens, model.lm_head] if tied else model.lm_head
            fully_shard(group, mesh=mesh())
        fully_shard(model, mesh=mesh())
    assert fusestep.hf.status(fusestep.hf.patch(runner))
    assert_trains_as_one_process(runner, model, stock)


@pytest.mark.parametrize("wrapper", ["ddp", "root group", "own group"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("patch_first", [False, True])
def test_ddp_and_fsdp(on_two_ranks, wrapper, tied, patch_first):
    on_two_ranks(_wrapped, wrapper, tied, patch_first)


def _own_loss(wrapper, head):
    def build():
        model = tiny("phi" if head == "bias" else "gemma2", tie_word_embeddings=head == "tied")
        return with_lora(model, "lm_head", "q_proj") if head == "lora" else model

    model, stock, tokens = build(), build(), batch(4)["input_ids"]
    runner = DistributedDataParallel(model) if wrapper == "ddp" else model
    if wrapper == "own group":
        fully_shard(model.lm_head, mesh=mesh())
    if wrapper != "ddp":
        fully_shard(model, mesh=mesh(), reshard_after_forward=wrapper != "root group")
    scores = stock(input_ids=tokens).logits.log_softmax(-1).gather(-1, tokens[..., None])
    scores.square().mean().backward()
    expected = {name: p.grad for name, p in stock.named_parameters() if p.requires_grad}
    mine = tokens.chunk(2)[dist.get_rank()]
    for _ in range(2):
        model.zero_grad()
        hidden, weights, *_ = fusestep.hf.before_head(runner, input_ids=mine)
        fusestep.linear_log_probs(hidden, weights, mine).log_prob.square().mean().backward()
        found = {name: whole(p.grad) for name, p in model.named_parameters() if p.requires_grad}
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def _own_losses():
    for head in ("tied", "bias", "lora"):
        for wrapper in ("ddp", "root group", "resharded root"):
            _own_loss(wrapper, head)
    _own_loss("own group", "bias")


def test_before_head_under_ddp_and_fsdp(on_two_ranks):
    on_two_ranks(_own_losses)


def _other_heads():
    for family in ("bart", "phi"):  # a bias after the head, and one in it
        model, stock = (tiny(family, tie_word_embeddings=False) for _ in range(2))
        fully_shard(model.lm_head, mesh=mesh())
        fusestep.hf.patch(fully_shard(model, mesh=mesh()))
        assert_trains_as_one_process(model, model, stock)

    model, stock = (with_lora(tiny(), "lm_head") for _ in range(2))
    fusestep.hf.patch(fully_shard(model, mesh=mesh()))
    assert_trains_as_one_process(model, model, stock)

    model, stock = (tiny("bert", tie_word_embeddings=False) for _ in range(2))
    fully_shard(model.cls, mesh=mesh())
    fusestep.hf.patch(fully_shard(model, mesh=mesh()))
    with pytest.warns(UserWarning, match="FSDP shards a .*MLMHead at the head by itself"):
        assert_trains_as_one_process(model, model, stock, fused=False)


def test_other_heads_under_fsdp(on_two_ranks):
    on_two_ranks(_other_heads)


def _mixed_precision():
    results = []
    for fused in (False, True):
        model, policy = tiny(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for group in ([model.model.norm, model.lm_head], model):
            fully_shard(group, mesh=mesh(), mp_policy=policy)
        calls = mock.Mock(return_value=None)
        model.lm_head.register_forward_pre_hook(calls)
        loss, grads = loss_and_grads(
            fusestep.hf.patch(model, strict=True) if fused else model, batch()
        )
        assert calls.call_count == 1 and loss.dtype is torch.float32  # so it is gathered once
        results.append(torch.cat([whole(grad).flatten() for grad in grads.values()]))
    assert (results[1] - results[0]).norm() < 0.02 * results[0].norm()


def test_a_sharded_head_in_mixed_precision(on_two_ranks):
    on_two_ranks(_mixed_precision)
