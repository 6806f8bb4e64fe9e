"""Whole training runs on a card, where backward has a thread of its own and fp16 has a scaler."""

import pytest
import torch

import fusestep
from tests.hf.models import batch, tiny, transformers
from tests.hf.test_trainer import results, trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(
    ("arguments", "optim_args", "tolerance"),
    [
        ({}, None, 2e-4),
        ({"fp16": True}, None, 1e-2),
        ({"bf16": True}, None, 5e-2),
        ({"gradient_checkpointing": True, "max_grad_norm": 0}, "step_in_backward=true", 2e-4),
    ],
    ids=["float32", "fp16", "bf16", "in backward"],
)
def test_a_trainer_matches_stock(
    tmp_path, monkeypatch, kernel_calls, arguments, optim_args, tolerance
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # Several would mean DataParallel.

    def logs(kind, **own):
        instance = trainer(kind, tiny(), tmp_path, use_cpu=False, **arguments, **own)
        instance.train()
        return results(instance)[0]

    # torch's fused AdamW hides a skipped step from the trainer, whose schedule then runs ahead.
    stock = logs(transformers.Trainer, optim="adamw_torch")
    ours = logs(fusestep.hf.Trainer, optim_args=optim_args)
    assert {("gpu", "loss_backward"), ("gpu", "adam")} <= set(kernel_calls)
    for log in stock + ours if optim_args else ():  # A step in backward has no norm.
        log.pop("grad_norm", None)
    torch.testing.assert_close(ours, stock, atol=0, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "phi"])
def test_under_autocast_the_gradients_are_as_accurate_as_stocks(family, dtype):
    inputs = {name: value.cuda() for name, value in batch(8, 33).items()}

    def gradient(model, autocast):
        with torch.autocast("cuda", dtype, enabled=autocast):
            loss = model(**inputs).loss
        grads = torch.autograd.grad(loss * 1000, list(model.parameters()))
        return torch.cat([grad.flatten() for grad in grads])

    exact, stock = gradient(tiny(family).cuda(), False), gradient(tiny(family).cuda(), True)
    ours = gradient(fusestep.hf.patch(tiny(family).cuda(), strict=True), True)
    assert (ours - exact).norm() <= 1.2 * (stock - exact).norm()
