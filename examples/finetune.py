"""Fine-tune a language model twice from one seed, stock and with fusestep, and compare the runs.

python examples/finetune.py [--model NAME] [--text FILE] [--steps N]
"""

import argparse
import codecs
import math
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch

import fusestep

AGREEMENT = 1e-4  # relative; float32 rounding, grown over a short run


class Run(NamedTuple):
    losses: list[float]
    step_seconds: float
    peak_bytes: int


def train(options: argparse.Namespace, text: str, fused: bool) -> Run:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(options.model).encode(text))
    if len(tokens) < options.length:
        raise ValueError(
            f"the text has {len(tokens)} tokens: expected at least --length, {options.length}"
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(options.device).train()

    if fused:
        fusestep.hf.patch(model)
        optimizer = fusestep.AdamW(model.parameters(), options.lr, max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), options.lr, fused=True)

    torch.manual_seed(0)
    windows = tokens.unfold(0, options.length, 1)
    batches = windows[torch.randint(len(windows), (options.steps, options.batch))].to(
        options.device
    )
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        if not fused:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        if sys.stderr.isatty():
            name = "fusestep" if fused else "stock"
            print(f"{name}: step {len(losses)} of {options.steps}   ", end="\r", file=sys.stderr)
    return Run(losses, statistics.median(seconds), peak_bytes(options.device))


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    data = path.read_bytes()
    encoding = (
        "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    )
    try:
        return path.read_text(encoding)
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 text: {error}") from None


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="default: Python's own documentation topics")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--batch", type=positive, default=4)
    parser.add_argument("--length", type=positive, default=128)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    print(f"{options.model}: {options.steps} steps of {options.batch} x {options.length} tokens")
    try:
        text, spawn = read_text(options.text), multiprocessing.get_context("spawn")
        # A process for each run, so that each has its own peak memory.
        with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
            stock, fused = (
                pool.submit(train, options, text, side).result() for side in (False, True)
            )
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")

    print(f"\n{'step':>12} {'stock':>10} {'fusestep':>10} {'difference':>11}")
    for step, (a, b) in enumerate(zip(stock.losses, fused.losses, strict=True), start=1):
        bar = "#" * round(30 * b / max(fused.losses)) if math.isfinite(b) else ""
        print(f"{step:12} {a:10.6f} {b:10.6f} {b - a:11.1e}  {bar}")
    print(f"{'median step':>12} {stock.step_seconds:9.2f}s {fused.step_seconds:9.2f}s", end=" ")
    print(f"{stock.step_seconds / fused.step_seconds:10.2f}x")
    print(f"{'peak MiB':>12} {stock.peak_bytes / 2**20:10.0f} {fused.peak_bytes / 2**20:10.0f}")
    gap = max(abs(a - b) / a for a, b in zip(stock.losses, fused.losses, strict=True))
    print(
        f"\nThe curves {'agree' if gap <= AGREEMENT else 'DIFFER'}: by {gap:.1e} at most, relative."
    )
    return int(not gap <= AGREEMENT)


if __name__ == "__main__":
    sys.exit(main())
