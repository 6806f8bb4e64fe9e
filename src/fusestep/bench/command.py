"""`fusestep bench`."""

import argparse
import json
import os
import sys
from collections.abc import Callable

import torch
from rich.console import Console
from rich.progress import Progress

from .._extras import require_extra
from .._torch import compiler_failure
from ..check import describe_device
from .cases import select
from .report import Record, print_table, save_plot
from .timing import OURS, Contender, Mismatch, Workload, check, median_seconds, peak_bytes
from .workloads import Setup


def measure(build: Callable[[Setup], Workload], setup: Setup, rounds: int) -> Record:
    torch.manual_seed(0)
    with torch.device(setup.device):  # not around the timing: a mode slows every call
        workload = build(setup)
    try:
        check(workload)
        contenders = {**workload.contenders, "floor": Contender(workload.floor)}  # type: ignore[arg-type]
        seconds = median_seconds(contenders, rounds, setup.device)
        peaks = {name: peak_bytes(c, setup.device) for name, c in workload.contenders.items()}
    finally:
        for cleanup in reversed(workload.cleanups):
            cleanup()

    def bandwidth(time: float) -> float | None:
        return workload.traffic and workload.traffic / time / 1e9

    floor = seconds.pop("floor") * workload.floor_share
    return {
        "ratio": min(t for name, t in seconds.items() if not name.startswith(OURS)) / seconds[OURS],
        "floor_seconds": floor,
        "copy_gigabytes_per_second": bandwidth(floor),
        "contenders": {
            name: {"seconds": t, "peak_bytes": peaks[name], "gigabytes_per_second": bandwidth(t)}
            for name, t in seconds.items()
        },
    }


def run_benchmarks(options: argparse.Namespace) -> int:
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    cases = select(device, options.filters)
    if options.list:
        print("\n".join(cases))
        return 0
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but there is no CUDA device")
    if options.plot:
        require_extra("bench", "fusestep bench --plot", "matplotlib")
        if not options.plot.parent.is_dir():
            raise ValueError(f"--plot: there is no folder {options.plot.parent}")
    if options.threads:
        torch.set_num_threads(options.threads)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler would announce itself
    setup = Setup(
        device, options.scale, not options.no_compile, options.paddle, options.onnxruntime
    )

    records: list[Record] = []
    console = Console(stderr=True)
    # Redrawn only between cases: a thread would add noise.
    with Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=len(cases))
        for name, build in cases.items():
            bar.update(task, description=name, completed=len(records), refresh=True)
            try:
                records.append({"case": name, **measure(build, setup, options.repeats)})
            except Mismatch as error:
                print(f"fusestep: {name}: {error}", file=sys.stderr)
                return 1
            except compiler_failure() as error:
                raise ValueError(
                    f"torch.compile failed; --no-compile leaves it out. {error}"
                ) from None

    machine = f"{describe_device(device)}, torch {torch.__version__}"
    if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1":
        machine += " with huge pages"
    if options.json:
        print(json.dumps({"machine": machine, "scale": options.scale, "cases": records}, indent=1))
    else:
        print_table(machine, records)
    if options.plot:
        save_plot(machine, records, options.plot)
    return 0
