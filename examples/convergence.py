"""Train two models with five optimizers and three seeds each, and plot the held-out loss.

    python examples/convergence.py docs/convergence.png

It needs the `hf` and `bench` extras, and bitsandbytes. Forward and backward run in float32 on a
copy of the weights, with the gradients rounded to the weights' dtype: few CPUs multiply bfloat16
quickly, and the optimizer is the subject.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import transformers
from bitsandbytes.optim import AdamW8bit
from matplotlib.figure import Figure

import fusestep

LENGTH, SEEDS, EVALUATIONS = 64, 3, 6
TEXT, PRETRAINED = "\n".join(topics.values()), "distilbert/distilgpt2"
LEAN = partial(fusestep.AdamW, state_dtype="8bit", seed=None)
RUNS = {
    "torch, float32": (torch.float32, partial(torch.optim.AdamW, fused=True)),
    "torch, bfloat16": (torch.bfloat16, partial(torch.optim.AdamW, fused=True)),
    "fusestep, split, 8-bit": (torch.bfloat16, partial(LEAN, weight_update="split")),
    "fusestep, stochastic, 8-bit": (torch.bfloat16, partial(LEAN, weight_update="stochastic")),
    "bitsandbytes, float32, 8-bit": (torch.float32, AdamW8bit),
}


class Task(NamedTuple):
    title: str
    model: Callable[[], torch.nn.Module]
    tokens: list[int]
    steps: int
    batch: int
    held_out: int
    lr: float
    decays: bool


def fine_tuning() -> Task:
    """Most of these updates are under half the gap between two bfloat16 numbers."""
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.bfloat16)
    tokens = transformers.AutoTokenizer.from_pretrained(PRETRAINED).encode(TEXT)
    return Task("distilgpt2", partial(load, PRETRAINED), tokens, 60, 1, 8, 2e-5, decays=False)


def from_scratch() -> Task:
    """Three times as long as the second moment's memory, so that it has to decay."""
    config = transformers.GPT2Config(
        vocab_size=256, n_positions=LENGTH, n_embd=64, n_layer=2, n_head=4
    )
    model = partial(transformers.GPT2LMHeadModel, config)
    return Task(
        "A small GPT-2 on bytes", model, list(TEXT.encode()), 3000, 4, 256, 2e-3, decays=True
    )


def held_out_losses(task: Task, seed: int, dtype: torch.dtype, kind) -> list[float]:
    windows = torch.tensor(task.tokens).unfold(0, LENGTH, LENGTH).unique(dim=0)
    windows = windows[torch.randperm(len(windows), generator=torch.manual_seed(0))]
    held_out, windows = windows[: task.held_out], windows[task.held_out :]
    picks = torch.randint(len(windows), (task.steps, task.batch), generator=torch.manual_seed(seed))
    model = task.model().bfloat16().float().eval()
    working = list(model.parameters())
    weights = [parameter.detach().to(dtype) for parameter in working]
    optimizer = kind(weights, lr=task.lr)
    schedule = transformers.get_cosine_schedule_with_warmup if task.decays else None
    schedule = schedule and schedule(optimizer, task.steps // 30, task.steps)

    def evaluate() -> float:
        with torch.no_grad():
            return model(held_out, labels=held_out).loss.item()

    losses = []
    for step, batch in enumerate(windows[picks], start=1):
        grads = torch.autograd.grad(model(batch, labels=batch).loss, working)
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad.to(dtype)
        optimizer.step()
        if schedule:
            schedule.step()
        for parameter, weight in zip(working, weights, strict=True):
            parameter.data.copy_(weight)
        if step % (task.steps // EVALUATIONS) == 0:
            losses.append(evaluate())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plot", help="the image to write")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, task in zip(figure.subplots(1, 2), (from_scratch(), fine_tuning()), strict=True):
        print(f"{task.title}: the last held-out loss of each seed, and their mean")
        steps = [task.steps // EVALUATIONS * (i + 1) for i in range(EVALUATIONS)]
        for (name, run), style in zip(RUNS.items(), ("k-", "r-", "b--", "g--", "m:"), strict=True):
            losses = torch.tensor([held_out_losses(task, seed, *run) for seed in range(SEEDS)])
            last = [*losses[:, -1], losses[:, -1].mean()]
            print(f"  {name:30}", *(f"{loss:.4f}" for loss in last), flush=True)
            axes.plot(steps, losses.mean(0), style, label=name)
            axes.fill_between(steps, *losses.aminmax(dim=0), color=style[0], alpha=0.1)
        axes.set(xlabel="step", ylabel="held-out loss", title=task.title)
    figure.axes[0].legend(title="mean and range of three seeds")
    figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
