"""Times the GPU kernels one at a time, under each choice of warps and tile size."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from .._kernels import backend_for, use_backend
from .._kernels.contract import LossInputs, LossSpec
from .._kernels.gpu.tiles import Tuning, use_tuning
from ..optim import AdamW
from .report import Record
from .timing import FLOOR, Contender, median_seconds
from .workloads import Setup, memory_bound

# `steps` changes only how a row or tensor is shared among programs, so it is varied alone.
TUNINGS = [Tuning(warps, vectors) for warps, vectors in itertools.product((2, 4, 8, 16), (2, 4, 8))]
TUNINGS += [Tuning(vectors=1), Tuning(steps=1), Tuning(steps=16)]


class _Kernel(NamedTuple):
    run: Callable[[], object]
    traffic: int


def _loss(setup: Setup, shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, _Kernel]:
    x = torch.randn(setup.scaled(shape[0]), *shape[1:], dtype=dtype)
    inputs = LossInputs(x, torch.randint(shape[1], x.shape[:1] + shape[2:]))
    spec = LossSpec(1)
    gpu = backend_for(x.device)
    size = x.nbytes + inputs.target.nbytes
    out = gpu.loss_forward(inputs, spec)
    backward = partial(gpu.loss_backward, inputs, spec, out.saved, torch.ones(()), out.divisor)
    return {
        "forward": _Kernel(partial(gpu.loss_forward, inputs, spec), size),
        "backward": _Kernel(backward, size + x.nbytes),
    }


def _adam(setup: Setup, elements: int) -> dict[str, _Kernel]:
    param = torch.randn(setup.scaled(elements))
    param.grad = torch.randn_like(param)
    return {"step": _Kernel(AdamW([param]).step, 7 * param.nbytes)}


SWEEPS: dict[str, Callable[[Setup], dict[str, _Kernel]]] = {
    "loss 8192x131072 bfloat16": partial(_loss, shape=(8192, 131072), dtype=torch.bfloat16),
    "adamw 256M": partial(_adam, elements=256_000_000),
    "loss 8192x50257": partial(_loss, shape=(8192, 50257), dtype=torch.float32),
    "loss 32x21x512x512": partial(_loss, shape=(32, 21, 512, 512), dtype=torch.float32),
}


def _under(tuning: Tuning, kernel: _Kernel) -> Contender:
    def run() -> tuple[()]:
        with use_backend("gpu"), use_tuning(tuning):
            kernel.run()
        return ()

    return Contender(run)


def sweep(name: str, setup: Setup, rounds: int) -> Iterator[Record]:
    """A record for each of the case's kernels, with the fastest tuning first."""
    with use_backend("gpu"), torch.device(setup.device):
        kernels = SWEEPS[name](setup)
    for part, kernel in kernels.items():
        contenders = {str(tuning): _under(tuning, kernel) for tuning in TUNINGS}
        with torch.device(setup.device):
            workload = memory_bound(contenders, kernel.traffic, kernel.traffic)
        seconds = median_seconds(workload.with_floor(), rounds, setup.device)
        floor = seconds.pop(FLOOR) * workload.floor_share
        results = [
            {**tuning._asdict(), "seconds": time, "share_of_copy": floor / time}
            for tuning, time in zip(TUNINGS, seconds.values(), strict=True)
        ]
        yield {"kernel": f"{name} {part}", "tunings": sorted(results, key=lambda r: r["seconds"])}
