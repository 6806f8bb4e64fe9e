"""Average a bfloat16 model's weights as it trains, beside torch's average and a float32 one.

    python examples/average.py [--steps N]

torch's `AveragedModel` keeps the model's dtype. In bfloat16, a small share of the gap between a
weight and its average is mostly rounded away, so that one stalls. `ema_decay` averages the masters.
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fusestep

CONTEXT, WIDTH, BATCH, HELD_OUT = 8, 128, 32, 4096
LR, DECAY = 3e-3, 0.998


def next_byte_model(dtype: torch.dtype) -> nn.Module:
    torch.manual_seed(0)
    embedding = nn.Embedding(256, WIDTH // CONTEXT)
    body = nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 256)
    return nn.Sequential(embedding, nn.Flatten(), *body).bfloat16().to(dtype)


def loss_of(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    return fusestep.cross_entropy(model(windows[:, :-1]), windows[:, -1])


def train(model: nn.Module, optimizer: torch.optim.Optimizer, batches: torch.Tensor) -> nn.Module:
    """Gives torch's average, which starts from the first weights, as ours does."""
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    averaged.update_parameters(model)
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        averaged.update_parameters(model)
    return averaged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000)
    steps = parser.parse_args().steps
    windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, CONTEXT + 1, 1)
    windows = windows[torch.randperm(len(windows), generator=torch.manual_seed(0))]
    held_out = windows[:HELD_OUT]
    batches = windows[torch.randint(HELD_OUT, len(windows), (steps, BATCH))]

    @torch.no_grad()
    def show(name: str, model: nn.Module) -> None:
        print(f"{name:36} held-out loss {loss_of(model, held_out):.3f}")

    wide = next_byte_model(torch.float32)
    show("float32, torch's average", train(wide, torch.optim.AdamW(wide.parameters(), LR), batches))

    model = next_byte_model(torch.bfloat16)
    optimizer = fusestep.AdamW(model.named_parameters(), LR, ema_decay=DECAY)
    show("bfloat16, torch's average", train(model, optimizer, batches))
    with optimizer.ema_weights():
        show("bfloat16, ema_decay", model)
    show("bfloat16, the last weights", model)

    with optimizer.reporting() as report:
        optimizer.step()
    print(f"\nOne more step:\n{report}")


if __name__ == "__main__":
    main()
