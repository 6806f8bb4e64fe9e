"""Runs each stage in a process of its own, since a kernel's fault fails every later CUDA call."""

import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

HEADLINES = (
    "linear 4096x4096x128256 bfloat16",
    "loss 16384x131072 bfloat16",
    "adamw 1B",
)
LONGEST_STAGE = 300  # Seconds. Only one that hangs should reach it.


def stages(scale: float) -> Iterator[tuple[str, list[str]]]:
    """Each one's title and its arguments for Python, with the most important first."""
    yield "each kernel against float64", ["-m", "fusestep", "check", "--backend", "gpu"]
    yield "training beside stock torch", ["-m", "fusestep.tryout.training"]
    options = ["--device", "cuda", "--repeats", "5", "--scale", str(scale)]
    for case in HEADLINES:
        yield f"timing {case}", ["-m", "fusestep", "bench", case, *options]


def _run(arguments: list[str], say: Callable[[str], None]) -> int:
    """Gives the exit status."""
    command = [sys.executable, "-u", "-X", "faulthandler", *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        limit = threading.Timer(LONGEST_STAGE, process.kill)
        limit.start()
        try:
            for line in process.stdout or ():
                say(line.rstrip())
        finally:
            limit.cancel()
    return process.returncode


def run_stages(path: Path, scale: float) -> int:
    if not torch.cuda.is_available():
        raise ValueError(f"torch {torch.__version__} finds no CUDA device")
    verdicts = []
    has_failed = False
    with path.open("w", encoding="utf-8", buffering=1) as file:

        def say(line: str) -> None:
            print(line, flush=True)
            print(line, file=file)

        for title, arguments in stages(scale):
            say(f"\n== {title}")
            start = time.monotonic()
            status = _run(arguments, say)
            has_failed = has_failed or status != 0
            verdict = f"FAILED with status {status}" if status else "ok"
            verdicts.append(f"{title}: {verdict}, in {time.monotonic() - start:.0f} s")
        say("\n== summary")
        for verdict in verdicts:
            say(verdict)
    print(f"\nAll of that is in {path}. Please send us that file, whatever it says.")
    return int(has_failed)
