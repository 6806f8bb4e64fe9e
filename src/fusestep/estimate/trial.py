"""Times a head of the model's size here, with random weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..bench.timing import OURS, Contender, Workload, check, median_seconds, peak_bytes
from ..bench.workloads import hidden_and_head
from ..loss import linear_cross_entropy
from ..loss.linear.gemms import default_gemm_dtype
from .anatomy import Anatomy
from .savings import Run

_ROUNDS = 3
_SOFTCAP = 30.0


def measured(model: Anatomy, run: Run) -> dict[str, Any]:
    """Seconds and peak bytes of the head and its loss, forward and backward."""
    device = torch.device(run.device)
    if run.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--measure needs the device, but there is no CUDA device here")
    dtype = run.product_dtype
    if run.device == "cpu" and default_gemm_dtype(dtype, dtype, device) is not dtype:
        raise ValueError(
            f"this CPU has no fast GEMM in {dtype}, so stock would take far too long: measure "
            "with --dtype float32, and without --autocast"
        )
    with device:
        hidden, head = hidden_and_head(run.tokens, model.width, model.classes, run.dtype)
        labels = torch.randint(model.classes, (run.tokens,))
    labels[run.labelled :] = -100
    on_host = labels.cpu()  # as a patched model has them
    leaves = [hidden, head] if run.lora is None else [hidden]
    head.requires_grad_(run.lora is None)
    softcap = _SOFTCAP if model.has_softcap else None

    def stock() -> Tensor:
        logits = F.linear(hidden, head)
        if softcap is not None:
            logits = torch.tanh(logits / softcap) * softcap
        return F.cross_entropy(logits.float(), labels)

    def contender(forward: Callable[[], Tensor]) -> Contender:
        def step() -> list[Tensor]:
            with torch.autocast(run.device, torch.bfloat16, enabled=run.autocast):
                loss = forward()
            return [loss, *torch.autograd.grad(loss, leaves)]

        return Contender(step)

    contenders = {
        OURS: contender(lambda: linear_cross_entropy(hidden, head, on_host, softcap=softcap)),
        "stock": contender(stock),
    }
    tolerance = 1e-4 if dtype is torch.float32 else 3e-2
    errors = check(Workload(contenders, lambda: None, tolerance=tolerance))
    seconds = median_seconds(contenders, _ROUNDS, run.device)
    results: dict[str, Any] = {name: {"error": error} for name, error in errors.items()}
    for name, each in contenders.items():
        results[name] = {"seconds": seconds[name], "bytes": peak_bytes(each, run.device)}
    return results
