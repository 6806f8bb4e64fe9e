"""Pretrain a small GPT on bytes, compiled, with accumulation, clipping and a resume halfway.

    python examples/pretrain.py                   # one run with fusestep.Muon
    python examples/pretrain.py --plot muon.png   # tune four optimizers, and compare them
    python examples/pretrain.py --momentum --width 256 --no-compile   # what 8-bit momentum costs

The text is the source of Python's standard library. Forward and backward run in float32, even where
the weights are kept in bfloat16: few CPUs multiply that quickly, and the optimizer is the subject.
"""

import argparse
import io
import statistics
import sysconfig
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import fusestep

LAYERS, HEAD_WIDTH, LENGTH = 2, 32, 64
BATCH, ACCUMULATION, HELD_OUT = 16, 2, 256
SEEDS, EVALUATIONS, RATES = (1, 2, 3), 6, (0.005, 0.01, 0.02, 0.04)
MOMENTUM_RATE = 0.005


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.mix = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(2, (3, -1, HEAD_WIDTH))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.norms[1](x)).relu().square())


class GPT(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(LENGTH, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(LAYERS))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, 256, False)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, windows):
        x = self.tokens(windows[:, :-1]) + self.positions.weight
        for block in self.blocks:
            x = block(x)
        return fusestep.linear_cross_entropy(self.norm(x), self.head.weight, windows[:, 1:])


def adamw(model, lr):
    return [fusestep.AdamW(model.parameters(), lr, weight_decay=0.1, max_grad_norm=1.0)]


def torchs_pair(model, lr):
    hidden, rest = (group["params"] for group in fusestep.muon_groups(model))
    muon = torch.optim.Muon(hidden, lr, adjust_lr_fn="match_rms_adamw")
    muon.register_step_pre_hook(lambda *_: clip(model))
    return [muon, torch.optim.AdamW(rest, lr, weight_decay=0.1, fused=True)]


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def muon(model, lr, **options):
    groups = fusestep.muon_groups(model)
    return [fusestep.Muon(groups, lr, adjust_lr_fn="match_rms_adamw", max_grad_norm=1.0, **options)]


def leanest_muon(model, lr):
    return muon(model.bfloat16(), lr, weight_update="stochastic", state_dtype="8bit")


RECIPES = {
    "AdamW": adamw,
    "torch's Muon and AdamW": torchs_pair,
    "fusestep.Muon": muon,
    "fusestep.Muon, leanest": leanest_muon,
}


def read_windows():
    """For training, for tuning, and held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
    windows = text.long().unfold(0, LENGTH + 1, LENGTH + 1)
    windows = windows[torch.randperm(len(windows), generator=torch.manual_seed(0))]
    return windows[2 * HELD_OUT :], windows[:HELD_OUT], windows[HELD_OUT : 2 * HELD_OUT]


def start(width, recipe, lr, steps):
    """The model that holds the weights, then its optimizers, then their schedulers."""
    model = GPT(width)
    optimizers = recipe(model, lr)

    def schedule(step):
        return min(1, 20 * (step + 1) / steps, 2 * (1 - step / steps))

    return model, optimizers, [torch.optim.lr_scheduler.LambdaLR(o, schedule) for o in optimizers]


def resumed(run, recipe, lr, steps):
    def parts(model, optimizers, schedulers):
        return [model, *optimizers, *schedulers]

    file, new = io.BytesIO(), start(run[0].width, recipe, lr, steps)
    torch.save([part.state_dict() for part in parts(*run)], file)
    for part, state in zip(parts(*new), torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    return new


def train(worker, recipe, lr, seed, steps, windows, held_out):
    """Yields (step, seconds, held-out loss). `worker` is a compiled float32 copy of the model."""
    torch.manual_seed(seed)
    run, seconds = start(worker.width, recipe, lr, steps), 0.0
    batches = windows[torch.randperm(len(windows))].unfold(0, BATCH, BATCH).mT
    worker.load_state_dict(run[0].state_dict())
    for step in range(steps):
        if step == steps // 2:
            run = resumed(run, recipe, lr, steps)
        (model, optimizers, schedulers), began = run, time.perf_counter()
        for part in range(step * ACCUMULATION, (step + 1) * ACCUMULATION):
            (worker(batches[part % len(batches)]) / ACCUMULATION).backward()
        for param, working in zip(model.parameters(), worker.parameters(), strict=True):
            param.grad, working.grad = working.grad.to(param.dtype), None
        for stepped in (*optimizers, *schedulers):
            stepped.step()
        worker.load_state_dict(model.state_dict())
        seconds += time.perf_counter() - began
        if (step + 1) * EVALUATIONS % steps < EVALUATIONS:
            with torch.no_grad():
                loss = worker.forward(held_out).item()
            yield step + 1, seconds, loss


def compare(worker, steps, path):
    from matplotlib.figure import Figure

    (windows, for_tuning, held_out), rates = read_windows(), {}
    for name, recipe in RECIPES.items():
        ends = {
            lr: [*train(worker, recipe, lr, 0, steps, windows, for_tuning)][-1][2] for lr in RATES
        }
        rates[name] = min(ends, key=ends.get)
        print(f"{name}: " + ", ".join(f"{loss:.3f} at {lr}" for lr, loss in ends.items()))
    curves = {name: [] for name in RECIPES}
    for seed in SEEDS:
        for name, recipe in RECIPES.items():
            curves[name].append(
                [*train(worker, recipe, rates[name], seed, steps, windows, held_out)]
            )

    figure = Figure((10, 4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for name, runs in curves.items():
        at, seconds, losses = torch.tensor(runs).unbind(2)
        for axes, x in ((by_step, at[0]), (by_time, seconds.median(0).values)):
            axes.plot(x, losses.mean(0), label=f"{name}, at {rates[name]}")
            axes.fill_between(x, losses.amin(0), losses.amax(0), alpha=0.2)
        ends = losses[:, -1].tolist()
        summary = f"{statistics.mean(ends):.3f} ({min(ends):.3f} to {max(ends):.3f})"
        print(f"{name}: {summary} after {seconds[:, -1].median():.1f} s")
    by_step.set(xlabel="Step", ylabel="Held-out loss: the mean and range of three seeds")
    by_time.set(xlabel="Seconds of training")
    by_step.legend()
    figure.savefig(path, dpi=100)


def step_errors(worker, windows, steps=40):
    """How far a step with each format of momentum is from float32's, on the same gradients."""
    torch.manual_seed(0)
    worker.load_state_dict(GPT(worker.width).state_dict())
    (optimizer,) = muon(worker, MOMENTUM_RATE)
    hidden = optimizer.param_groups[0]["params"]
    followers = {}
    for state_dtype in (torch.float32, torch.bfloat16, "8bit"):
        copies = [torch.zeros_like(param) for param in hidden]
        followers[state_dtype] = fusestep.Muon(copies, 1.0, state_dtype=state_dtype)
    for batch in windows.split(BATCH * ACCUMULATION)[:steps]:
        worker(batch).backward()
        for follower in followers.values():
            for copy, param in zip(follower.param_groups[0]["params"], hidden, strict=True):
                copy.zero_()  # so that afterwards it holds the step alone
                copy.grad = param.grad
            follower.step()
        optimizer.step()
        optimizer.zero_grad()
    last = {
        state_dtype: nn.utils.parameters_to_vector(follower.param_groups[0]["params"])
        for state_dtype, follower in followers.items()
    }
    exact = last.pop(torch.float32)
    return {state_dtype: (step - exact).norm() / exact.norm() for state_dtype, step in last.items()}


def compare_momentum(worker, steps):
    windows, _, held_out = read_windows()
    for state_dtype, error in step_errors(worker, windows).items():
        print(f"{state_dtype}: a step is off by {error:.2f} of its norm")
    for seed in SEEDS:
        for state_dtype in (torch.float32, "8bit"):
            recipe = partial(muon, state_dtype=state_dtype)
            *_, (_, _, loss) = train(worker, recipe, MOMENTUM_RATE, seed, steps, windows, held_out)
            print(f"seed {seed}, {state_dtype}: held-out loss {loss:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=240)
    parser.add_argument("--plot", type=Path, help="compare the optimizers, and draw them here")
    parser.add_argument("--momentum", action="store_true", help="compare its formats")
    parser.add_argument("--width", type=int, default=64, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--no-compile", action="store_true")
    arguments = parser.parse_args()
    worker = GPT(arguments.width)
    worker.compile(fullgraph=True, disable=arguments.no_compile)
    if arguments.plot:
        return compare(worker, arguments.steps, arguments.plot)
    if arguments.momentum:
        return compare_momentum(worker, arguments.steps)
    windows, _, held_out = read_windows()
    for step, seconds, loss in train(worker, muon, 0.01, 0, arguments.steps, windows, held_out):
        print(f"step {step:4}  {seconds:5.1f} s  held-out loss {loss:.3f}")


if __name__ == "__main__":
    main()
