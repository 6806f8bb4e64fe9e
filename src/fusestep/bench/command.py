"""`fusestep bench`."""

import argparse
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from rich.console import Console
from rich.progress import Progress

from .._extras import require_extra
from .._kernels import missing_for_triton
from ..check import describe_device
from .cases import Cases, select
from .processor import ask_for_huge_pages, at_the_peak, on_small_pages
from .report import Record, Report, print_tables, save_json, save_plot
from .timing import FLOOR, OURS, Mismatch, Workload, check, median_seconds, peak_bytes
from .workloads import COMPILED, EAGER, Setup

_PEAK = "peak"


def measure(build: Callable[[Setup], Workload], setup: Setup, rounds: int) -> Record:
    torch.manual_seed(0)
    with torch.device(setup.device):  # not around the timing: a mode slows every call
        workload = build(setup)
    try:
        dropped = check(workload)
        peers = [name for name in workload.contenders if not name.startswith(OURS)]
        timed = workload.with_floor()
        # Only torch's losses allocate enough for the size of a page to matter.
        paged = {f"{name}, small pages": name for name in peers if name in (EAGER, COMPILED)}
        if setup.huge_pages:
            timed |= {name: on_small_pages(timed[peer]) for name, peer in paged.items()}
        if workload.flops and setup.device == "cpu":
            timed[_PEAK] = at_the_peak(workload.flops)
        seconds = median_seconds(timed, rounds, setup.device)
        peaks = {name: peak_bytes(c, setup.device) for name, c in workload.contenders.items()}
    finally:
        for cleanup in reversed(workload.cleanups):
            cleanup()
    floor = seconds.pop(FLOOR) * workload.floor_share
    at_peak = seconds.pop(_PEAK, None)

    def ratio(names: Iterable[str]) -> float | None:
        return min((seconds[name] / seconds[OURS] for name in names), default=None)

    def billions_a_second(count: int | None, time: float | None) -> float | None:
        return count / time / 1e9 if count and time else None

    return {
        "ratio": ratio(peers),
        "ratio_on_small_pages": ratio(paged) if setup.huge_pages else None,
        "dropped_peers": dropped,
        "floor_seconds": floor,
        "copy_gigabytes_per_second": billions_a_second(workload.traffic, floor),
        "peak_gigaflops": billions_a_second(workload.flops, at_peak),
        "contenders": {
            name: {
                "seconds": time,
                "peak_bytes": peaks.get(name),
                "gigabytes_per_second": billions_a_second(workload.traffic, time),
                "share_of_peak": at_peak and at_peak / time,
            }
            for name, time in seconds.items()
        },
    }


def _check_options(options: argparse.Namespace, device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but there is no CUDA device")
    if device == "cuda" and (missing := missing_for_triton()):
        raise ValueError(f"the GPU kernels cannot run: {missing}")
    if options.sweep and device != "cuda":
        raise ValueError("--sweep tunes the GPU kernels: it needs --device cuda")
    if options.plot:
        require_extra("bench", "fusestep bench --plot", "matplotlib")
    for flag, path in (("--plot", options.plot), ("--save", options.save)):
        if path and not path.parent.is_dir():
            raise ValueError(f"{flag}: there is no folder {path.parent}")


def _jobs(
    cases: Cases, options: argparse.Namespace, setup: Setup, report: Report
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each adds its results to the report."""

    def run_case(name: str) -> None:
        report.cases.append({"case": name, **measure(cases[name], setup, options.repeats)})

    def run_sweep(name: str) -> None:
        for record in sweep(name, setup, options.repeats):
            report.sweep.append(record)

    yield from ((name, partial(run_case, name)) for name in cases)
    if options.sweep:
        from .sweep import SWEEPS, sweep  # it imports Triton

        yield from ((f"sweep of {name}", partial(run_sweep, name)) for name in SWEEPS)


def run_benchmarks(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + options.time_limit
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    cases = select(device, options.filters)
    if options.list:
        print("\n".join(cases))
        return 0
    _check_options(options, device)
    if options.threads:
        torch.set_num_threads(options.threads)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler would announce itself
    huge_pages = device == "cpu" and ask_for_huge_pages()
    peers = (not options.no_compile, options.paddle, options.onnxruntime)
    setup = Setup(device, options.scale, *peers, huge_pages)
    machine = f"{describe_device(device)}, torch {torch.__version__}"
    if huge_pages:
        machine += " with huge pages"
    report = Report(machine, options.scale)

    console = Console(stderr=True)
    # Redrawn only between cases: a thread would add noise.
    with Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        jobs = list(_jobs(cases, options, setup, report))
        task = bar.add_task("", total=len(jobs))
        for done, (name, run) in enumerate(jobs):
            bar.update(task, description=name, completed=done, refresh=True)
            if name in cases and time.monotonic() > deadline:
                report.out_of_time.append(name)
            elif failure := _failure_of(run):
                report.failures[name] = failure
                print(f"fusestep: {name}: {failure}", file=sys.stderr)
            if options.save:
                save_json(report, options.save)
            if options.plot and report.cases and report.cases[-1]["case"] == name:
                save_plot(report, options.plot)

    if options.json:
        print(report.as_json())
    else:
        print_tables(report)
    return int(bool(report.failures))


def _failure_of(run: Callable[[], None]) -> str | None:
    """Time on a GPU is too dear to lose the other cases to one."""
    try:
        run()
    except Mismatch as error:
        return str(error)
    except OSError:  # a peer's interpreter, which every case would need
        raise
    except Exception:
        return traceback.format_exc()
    return None
