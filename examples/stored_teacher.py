"""Store a teacher's top k once, and distil from that file. Compare with keeping the whole teacher.

python examples/stored_teacher.py [--teacher NAME] [--student NAME] [--steps N] [--k K]
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from finetune import peak_bytes, positive, quiet_transformers
from safetensors.torch import load_file, save_file

import fusestep

BATCH, LENGTH, HELD_OUT, RATE = 2, 128, 4, 5e-5


def load(name):
    quiet_transformers()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def hidden_and_head(model, tokens):
    parts = fusestep.hf.before_head(model, input_ids=tokens, use_cache=False)
    return parts.hidden, parts.head


def batches(options):
    """For training, and held out."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.teacher)
    tokens = torch.tensor(tokenizer.encode("\n".join(topics.values()), verbose=False))
    windows = tokens.unfold(0, LENGTH, LENGTH)
    windows = windows[torch.randperm(len(windows), generator=torch.manual_seed(0))].split(BATCH)
    return windows[HELD_OUT : HELD_OUT + options.steps], windows[:HELD_OUT]


@torch.no_grad()
def store(options, path):
    teacher, tokens = load(options.teacher), batches(options)[0]
    found = [fusestep.linear_top_k(*hidden_and_head(teacher, batch), options.k) for batch in tokens]
    ids, log_probs = map(torch.stack, zip(*found, strict=True))
    save_file(
        {"tokens": torch.stack(tokens), "ids": ids.int(), "log_probs": log_probs.half()}, path
    )


def from_the_file(options, path):
    """Yields each batch, and the teacher's arguments to `linear_divergence`."""
    stored = load_file(path)
    for tokens, *top_k in zip(stored["tokens"], stored["ids"], stored["log_probs"], strict=True):
        yield tokens, [fusestep.TopK(*top_k)]


def from_the_teacher(options, path):
    teacher = load(options.teacher).requires_grad_(False)
    for tokens in batches(options)[0]:
        yield tokens, hidden_and_head(teacher, tokens)


def untrained(options, path):
    return ()


def distil(source, options, path):
    student, times = load(options.student), [time.perf_counter()]
    optimizer = fusestep.AdamW(student.parameters(), RATE, max_grad_norm=1.0)
    for tokens, target in source(options, path):
        fusestep.linear_divergence(*hidden_and_head(student, tokens), *target).backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    report = f"{source.__name__:17}"
    if len(times) > 1:
        step = statistics.median(torch.tensor(times, dtype=torch.float64).diff().tolist())
        report += f" {step:.2f} s a step, {peak_bytes('cpu') / 2**20:.0f} MiB at peak,"

    del optimizer
    teacher = load(options.teacher)
    with torch.no_grad():
        losses = [
            fusestep.linear_divergence(*hidden_and_head(student, t), *hidden_and_head(teacher, t))
            for t in batches(options)[1]
        ]
    return f"{report} held-out divergence from the whole teacher {sum(losses) / len(losses):.3f}"


def in_its_own_process(function, *arguments):
    """So that each peak of memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--teacher", default="openai-community/gpt2")
    parser.add_argument("--student", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=positive, default=24)
    parser.add_argument("--k", type=positive, default=32)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "top_k.safetensors")
        in_its_own_process(store, options, path)
        print(f"The file has {path.stat().st_size / 2**20:.1f} MiB", flush=True)
        for source in (untrained, from_the_file, from_the_teacher):
            print(in_its_own_process(distil, source, options, path), flush=True)


if __name__ == "__main__":
    main()
