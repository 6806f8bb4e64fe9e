"""Fully fine-tune a model for two steps with each optimizer, and report the peak memory.

    python examples/memory.py [--model NAME]

Each runs in a new process, on one short sequence so that activations hardly count. The peak is
taken from just before the model is loaded. On a CPU it is the resident memory, which needs Linux.
"""

import argparse
import contextlib
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers

import fusestep

TORCH, BF16 = partial(torch.optim.AdamW, fused=True), torch.bfloat16
SPLIT = partial(fusestep.AdamW, weight_update="split")
RANDOM = partial(fusestep.AdamW, weight_update="stochastic")
MODES = {  # the weights' dtype, the optimizer, and whether it steps in backward
    "torch, float32": (torch.float32, TORCH, False),
    "torch, bfloat16": (BF16, TORCH, False),
    "master": (BF16, fusestep.AdamW, False),
    "split": (BF16, SPLIT, False),
    "stochastic": (BF16, RANDOM, False),
    "split, 8bit": (BF16, partial(SPLIT, state_dtype="8bit"), False),
    "stochastic, bfloat16": (BF16, partial(RANDOM, state_dtype=BF16), False),
    "stochastic, 8bit": (BF16, partial(RANDOM, state_dtype="8bit"), False),
    "stochastic, 8bit, in backward": (BF16, partial(RANDOM, state_dtype="8bit"), True),
}


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def train(model: torch.nn.Module, mode: str, device: str) -> int:
    """Gives the bytes of the weights, the gradients and the state, after the last backward."""
    dtype, kind, in_backward = MODES[mode]
    optimizer = kind(model.to(device, dtype).parameters(), lr=1e-5)
    tokens = torch.arange(8, device=device)[None]
    for _ in range(2):
        optimizer.zero_grad()
        with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
            model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    held = [(p, p.grad, *optimizer.state[p].values()) for p in model.parameters()]
    return sum(tensor.nbytes for tensors in held for tensor in tensors if tensor is not None)


def measure(name: str, mode: str, device: str) -> tuple[int, int, int]:
    """The number of parameters, the bytes held, and the peak."""
    transformers.logging.disable_progress_bar()
    small = transformers.LlamaConfig(
        vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1
    )
    train(transformers.LlamaForCausalLM(small), mode, device)  # loads the libraries and kernels
    before = peak_bytes(device)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=MODES[mode][0])
    return model.num_parameters(), train(model, mode, device), peak_bytes(device) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or glibc would keep much of what is freed
    print(f"{'':30} {'peak MiB':>9} {'a parameter':>12} {'of which held':>14}")
    for mode in MODES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            count, held, peak = process.submit(
                measure, options.model, mode, options.device
            ).result()
        print(
            f"{mode:30} {peak / 2**20:9.0f} {peak / count:12.2f} {held / count:14.2f}", flush=True
        )


if __name__ == "__main__":
    main()
