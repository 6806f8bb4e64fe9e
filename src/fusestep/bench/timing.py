"""Checks a workload's contenders against each other, then times them in turn."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._kernels.tensors.pages import set_buffer_limit

OURS = "fusestep"
FLOOR = "floor"
SHORTEST_SAMPLE = 0.02  # seconds; quicker calls are repeated within a sample


@dataclass
class Contender:
    run: Callable[[], Sequence[Tensor]]  # gives the results that are compared
    before: Callable[[], object] | None = None  # not timed: restores what `run` overwrites
    # For a peer in another process, which times itself: seconds for this many calls.
    clock: Callable[[int], float] | None = None


@dataclass
class Workload:
    contenders: dict[str, Contender]
    floor: Callable[[], object]  # the least work: a copy of the case's size, or its GEMMs
    floor_share: float = 1.0  # the case's least time, in runs of `floor`
    traffic: int | None = None  # the bytes that must move
    flops: int | None = None  # of the floor's GEMMs
    tolerance: float = 1e-4  # of the error's norm, relative to the result's
    cleanups: list[Callable[[], object]] = field(default_factory=list)

    def with_floor(self) -> dict[str, Contender]:
        return {**self.contenders, FLOOR: Contender(self.floor)}  # type: ignore[arg-type]


class Mismatch(Exception):
    pass


def _run_once(contender: Contender) -> Sequence[Tensor]:
    if contender.before:
        contender.before()
    return contender.run()


def _relative_error(found: Tensor, expected: Tensor) -> float:
    pieces = zip(*(t.detach().reshape(-1).split(1 << 22) for t in (found, expected)), strict=True)
    sums = [
        torch.stack([(a.double() - b).square().sum(), b.double().square().sum()]) for a, b in pieces
    ]
    error, size = torch.stack(sums).sum(0)
    return (error / size).sqrt().item()


def check(workload: Workload) -> dict[str, str]:
    """Drops the peers that cannot run here, and gives each one's error."""
    ours = _run_once(workload.contenders[OURS])
    dropped = {}
    for name, contender in list(workload.contenders.items()):
        if name == OURS:
            continue
        try:
            theirs = _run_once(contender)
        except Exception as error:
            if name.startswith(OURS):
                raise
            dropped[name] = f"{type(error).__name__}: {error}"
            del workload.contenders[name]
            continue
        difference = max(map(_relative_error, ours, theirs))
        if not difference <= workload.tolerance:
            raise Mismatch(
                f"{OURS} and {name} differ by {difference:.2g}, over {workload.tolerance:g}"
            )
    return dropped


def peak_bytes(contender: Contender, device: str) -> int | None:
    """The most that one call holds from torch's allocator, beyond its inputs and state."""
    if contender.clock:
        return None
    if contender.before:
        contender.before()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        contender.run()
        return torch.cuda.max_memory_allocated() - start
    limit = set_buffer_limit(0)  # the profiler cannot see the buffers that fusestep keeps
    try:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            contender.run()
    finally:
        set_buffer_limit(limit)
    results: Any = profile.kineto_results
    events = sorted(
        (e for e in results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)


def _sample(contender: Contender, calls: int, device: str) -> float:
    if contender.clock:
        return contender.clock(calls) / calls
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    batch = 1 if contender.before else calls
    total = 0.0
    for _ in range(calls // batch):
        if contender.before:
            contender.before()
        wait()
        start = time.perf_counter()
        for _ in range(batch):
            contender.run()
        wait()
        total += time.perf_counter() - start
    return total / calls


def median_seconds(contenders: dict[str, Contender], rounds: int, device: str) -> dict[str, float]:
    """They are interleaved, in a rotating order, so that drift and caches affect all alike."""
    names = list(contenders)
    warm = {name: min(_sample(contenders[name], 1, device) for _ in range(2)) for name in names}
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            calls = max(1, int(SHORTEST_SAMPLE / warm[name]))
            samples[name].append(_sample(contenders[name], calls, device))
    return {name: statistics.median(times) for name, times in samples.items()}
