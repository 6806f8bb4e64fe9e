"""A few steps of a small model on a GPU: stock torch beside fusestep, eager and captured."""

import sys
import traceback
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..loss import linear_cross_entropy
from ..optim import AdamW

TOKENS = 512
WIDTH = 64
CLASSES = 5003
STEPS = 6
LEARNING_RATE = 0.01
# Of a loss, relative to stock's. A step changes it by several times the wider of these.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-3}

Step = Callable[[], Tensor]


def _new_step(dtype: torch.dtype, is_fused: bool) -> Step:
    torch.manual_seed(0)
    with torch.device("cuda"):
        body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH))
        head = nn.Linear(WIDTH, CLASSES, bias=False)
        inputs = torch.randn(TOKENS, WIDTH)
        labels = torch.randint(CLASSES, (TOKENS,))
    labels[::3] = -100
    params = [*body.parameters(), head.weight]
    kind = partial(AdamW, max_grad_norm=0.5) if is_fused else torch.optim.AdamW
    optimizer = kind(params, LEARNING_RATE)

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, dtype is torch.bfloat16, cache_enabled=False):
            if is_fused:
                loss = linear_cross_entropy(body(inputs), head.weight, labels)
            else:
                loss = F.cross_entropy(head(body(inputs)).float(), labels)
        loss.backward()
        if not is_fused:
            nn.utils.clip_grad_norm_(params, 0.5)
        optimizer.step()
        return loss.detach()

    return step


def _eager_losses(step: Step) -> list[float]:
    return [step().item() for _ in range(STEPS)]


def _captured_losses(step: Step) -> list[float]:
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        losses = [step().item()]
    torch.cuda.current_stream().wait_stream(warm_up)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step()
    while len(losses) < STEPS:
        graph.replay()
        losses.append(loss.item())
    return losses


def _agrees(dtype: torch.dtype, losses_of: Callable[[Step], list[float]]) -> bool:
    stock = _eager_losses(_new_step(dtype, is_fused=False))
    ours = losses_of(_new_step(dtype, is_fused=True))
    for name, losses in (("stock", stock), ("fusestep", ours)):
        print(f"  {name:10}" + "".join(f"{loss:10.5f}" for loss in losses))
    pairs = zip(ours, stock, strict=True)
    return all(abs(found - expected) <= TOLERANCES[dtype] * expected for found, expected in pairs)


def main() -> int:
    runs = {
        "float32": (torch.float32, _eager_losses),
        "bfloat16 autocast": (torch.bfloat16, _eager_losses),
        "bfloat16 autocast, in a CUDA graph": (torch.bfloat16, _captured_losses),
    }
    failures = 0
    for title, (dtype, losses_of) in runs.items():
        print(f"{title}: the loss at each step")
        try:
            verdict = "ok" if _agrees(dtype, losses_of) else "MISMATCH"
        except Exception:
            verdict = traceback.format_exc()
        print(f"  {verdict}")
        failures += verdict != "ok"
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
