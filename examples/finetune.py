"""Fine-tune a language model three ways from one seed, and compare time, memory and loss.

    python examples/finetune.py [--model NAME] [--text FILE] [--steps N]

  stock     the model's own loss, and torch's fused AdamW
  fusestep  fusestep.hf.patch and fusestep.AdamW
  lean      the same, with 8-bit moments, and each parameter stepped during backward

The model may be causal, masked, or sequence to sequence. No side clips, since "lean" cannot.
"""

import argparse
import json
import math
import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path
from pydoc_data.topics import topics

import torch

import fusestep

# Relative. Stock float32 strays from a float64 run by parts in 10,000, as --float64 shows.
AGREEMENT = 1e-3
NARROW_AGREEMENT = 2e-2  # where moments or weights are rounded to a few bits
MASKED_SHARE = 0.15
LEAN = {"state_dtype": "8bit", "weight_update": "stochastic"}

Batch = tuple[list[list[int]], list[list[int]]]  # tokens, and labels


def task_of(model: str) -> str:
    """As transformers' Auto classes name it."""
    transformers = quiet_transformers()
    config = transformers.AutoConfig.from_pretrained(model)
    if config.is_encoder_decoder:
        return "Seq2SeqLM"
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return "MaskedLM" if is_masked and not getattr(config, "is_decoder", False) else "CausalLM"


class Run:
    """One side of the comparison. Each lives in a process of its own, for its own peak memory."""

    current: "Run"

    def __init__(self, side: str, options: argparse.Namespace) -> None:
        self.side, self.device, self.task = side, options.device, task_of(options.model)
        # torch's AdamW would lose small updates to bfloat16 weights, so only "lean" has them.
        self.autocast = options.bfloat16 and side in ("stock", "fusestep")
        dtype = torch.bfloat16 if options.bfloat16 and side == "lean" else torch.float32
        kind = getattr(quiet_transformers(), f"AutoModelFor{self.task}")
        self.model = kind.from_pretrained(
            options.model, dtype=torch.float64 if side == "float64" else dtype
        )
        self.model.config.use_cache = False
        self.model.to(options.device).train()
        for module in self.model.modules():  # a CPU has no fused attention with dropout
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        if side in ("fusestep", "lean"):
            fusestep.hf.patch(self.model)
            storage = LEAN if side == "lean" else {}
            self.optimizer = fusestep.AdamW(self.model.parameters(), options.lr, **storage)
        else:
            self.optimizer = torch.optim.AdamW(self.model.parameters(), options.lr, fused=True)
        torch.manual_seed(0)  # for any dropout that is left

    def loss(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self.side == "float64" and self.task == "CausalLM":  # whose own loss is float32
            logits = self.model(tokens).logits[:, :-1]
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())
        with torch.autocast(self.device, torch.bfloat16) if self.autocast else nullcontext():
            return self.model(tokens, labels=labels).loss

    def step(self, batch: Batch) -> tuple[float, float, int]:
        """The loss, the seconds taken, and the peak memory so far."""
        tokens, labels = (torch.tensor(rows, device=self.device) for rows in batch)
        start = time.perf_counter()
        loss = self.loss(tokens, labels)
        if self.side == "lean":
            with self.optimizer.step_in_backward():
                loss.backward()
        else:
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.item(), time.perf_counter() - start, peak_bytes(self.device)


def start_run(side: str, options: argparse.Namespace) -> None:
    Run.current = Run(side, options)


def take_step(batch: Batch) -> tuple[float, float, int]:
    return Run.current.step(batch)


def quiet_transformers():
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def draw_batches(options: argparse.Namespace) -> list[Batch]:
    """Three epochs over a sample of the text, so that a short run shows the loss falling."""
    tokenizer = quiet_transformers().AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer.encode(read_text(options.text)))
    if len(tokens) < options.length:
        raise ValueError(
            f"the text has {len(tokens)} tokens: expected at least --length, {options.length}"
        )
    windows, epoch = tokens.unfold(0, options.length, 1), -(-options.steps // 3)
    picks = torch.randint(len(windows), (epoch, options.batch), generator=torch.manual_seed(0))
    inputs = labels = windows[picks]
    task = task_of(options.model)
    if task == "CausalLM":  # the first quarter to three quarters of each sequence is its prompt
        prompts = (0.25 + torch.rand(epoch, options.batch, 1) / 2) * options.length
        labels = labels.masked_fill(torch.arange(options.length) < prompts, -100)
    else:  # the model must fill in the gaps
        gaps = torch.rand(labels.shape) < MASKED_SHARE
        inputs = labels.masked_fill(gaps, tokenizer.mask_token_id or tokenizer.unk_token_id)
        labels = labels.masked_fill(~gaps, -100) if task == "MaskedLM" else labels
    return (list(zip(inputs.tolist(), labels.tolist(), strict=True)) * 3)[: options.steps]


def compare(options: argparse.Namespace) -> dict[str, list[tuple[float, float, int]]]:
    """The sides take turns, a step at a time, so that the machine's drift falls on all alike."""
    sides = ["stock", "fusestep", "lean"] + ["float64"] * options.float64
    batches, spawn = draw_batches(options), multiprocessing.get_context("spawn")
    history = {side: [] for side in sides}
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages make stock's logits quicker
    with ExitStack() as stack:
        workers = {side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in sides}
        for started in [
            worker.submit(start_run, side, options) for side, worker in workers.items()
        ]:
            started.result()
        print(f"{'step':>12}", *(f"{side:>10}" for side in sides))
        for step, batch in enumerate(batches, start=1):
            for side, worker in workers.items():
                history[side].append(worker.submit(take_step, batch).result())
            losses = [steps[-1][0] for steps in history.values()]
            height = losses[1] / history["fusestep"][0][0]
            bar = "#" * round(30 * min(height, 1.5)) if math.isfinite(height) else ""
            print(f"{step:12}", *(f"{loss:10.6f}" for loss in losses), "", bar, flush=True)
    return history


def summarize(history: dict[str, list[tuple[float, float, int]]], bfloat16: bool) -> bool:
    """Gives whether the curves agree."""
    results = {side: torch.tensor(steps, dtype=torch.float64).T for side, steps in history.items()}
    print(f"{'median step':>12}", *(f"{r[1].quantile(0.5):9.3f}s" for r in results.values()))
    print(f"{'peak MiB':>12}", *(f"{r[2].max() / 2**20:10.0f}" for r in results.values()))
    print()

    def gap(a: str, b: str) -> float:
        return (results[a][0] / results[b][0] - 1).abs().max().item()

    if "float64" in results:
        for side in ("stock", "fusestep", "lean"):
            print(f"{side} is within {gap(side, 'float64'):.1e} of float64.")
    agree = {}
    for side in ("fusestep", "lean"):
        allowed = NARROW_AGREEMENT if bfloat16 or side == "lean" else AGREEMENT
        agree[side] = gap(side, "stock") <= allowed
        verdict = "agrees with" if agree[side] else "DIFFERS from"
        print(f"{side} {verdict} stock: by {gap(side, 'stock'):.1e} at most, relative.")
    return all(agree.values())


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
    try:
        return path.read_text(json.detect_encoding(data))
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
    parser.add_argument("--steps", type=positive, default=9)
    parser.add_argument("--batch", type=positive, default=4)
    parser.add_argument("--length", type=positive, default=512)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--bfloat16", action="store_true", help='autocast, and bfloat16 weights for "lean"'
    )
    parser.add_argument(
        "--float64", action="store_true", help="add a stock float64 run, as a referee"
    )
    options = parser.parse_args()

    print(f"{options.model}: {options.steps} steps of {options.batch} x {options.length} tokens")
    try:
        history = compare(options)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    return int(not summarize(history, options.bfloat16))


if __name__ == "__main__":
    sys.exit(main())
