"""Fine-tune distilgpt2 in float32 and in three kinds of bfloat16, and plot the held-out loss.

    python examples/convergence.py docs/convergence.png

At this learning rate most updates are under half the gap between two bfloat16 numbers, so rounding
to nearest drops them. Forward and backward run in float32 on a copy of the weights, with the
gradients rounded to bfloat16: few CPUs multiply bfloat16 quickly, and the optimizer is the subject.
"""

import argparse
from functools import partial
from pydoc_data.topics import topics

import torch
import transformers
from matplotlib.figure import Figure

import fusestep

MODEL, LENGTH, RATE, EVALUATE_EVERY = "distilbert/distilgpt2", 64, 2e-5, 10
RUNS = {
    "float32, torch.optim.AdamW": (torch.float32, partial(torch.optim.AdamW, fused=True)),
    "bfloat16, torch.optim.AdamW": (torch.bfloat16, partial(torch.optim.AdamW, fused=True)),
    "bfloat16, fusestep with masters": (torch.bfloat16, fusestep.AdamW),
    "bfloat16, fusestep stochastic, bfloat16 moments": (
        torch.bfloat16,
        partial(fusestep.AdamW, weight_update="stochastic", state_dtype=torch.bfloat16),
    ),
}


def held_out_losses(
    dtype: torch.dtype, kind, batches: torch.Tensor, held_out: torch.Tensor
) -> list[float]:
    model = (
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        .float()
        .eval()
    )
    working = list(model.parameters())
    weights = [parameter.detach().to(dtype, copy=True) for parameter in working]
    optimizer, losses = kind(weights, lr=RATE), []
    for step, batch in enumerate(batches):
        if step % EVALUATE_EVERY == 0:
            with torch.no_grad():
                losses.append(model(held_out, labels=held_out).loss.item())
        grads = torch.autograd.grad(model(batch, labels=batch).loss, working)
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad.to(dtype)
        optimizer.step()
        for parameter, weight in zip(working, weights, strict=True):
            parameter.data.copy_(weight)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plot", help="the image to write")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    text = "\n".join(topics.values())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL).encode(text))
    torch.manual_seed(0)
    windows = tokens.unfold(0, LENGTH, LENGTH).unique(dim=0)
    windows = windows[torch.randperm(len(windows))]
    held_out, batches = windows[:8], windows[8 : 9 + options.steps, None]

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, run), style in zip(RUNS.items(), ("k-", "r-", "b--", "g:"), strict=True):
        losses = held_out_losses(*run, batches, held_out)
        print(f"{name:50} {losses[0]:.3f} -> {losses[-1]:.3f}", flush=True)
        axes.plot(range(0, len(batches), EVALUATE_EVERY), losses, style, label=name)
    axes.set(xlabel="step", ylabel="held-out loss", title=f"distilgpt2, learning rate {RATE:g}")
    axes.legend()
    figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
