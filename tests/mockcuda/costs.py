"""Counts a log of the mock's, and models how long an H100 would take over it.

The counts are exact. The times are those counts times the constants below, and are no measurements.
"""

import collections
import math
from typing import NamedTuple

import torch

from .operators import GEMMS, as_cpu, tensors_in

BYTES_A_SECOND = 3.0e12
FLOPS = {2: 700e12, 4: 50e12, 8: 50e12}  # By the operands' item size.
INSTRUCTIONS_A_SECOND = 9.5 * BYTES_A_SECOND  # docs/gpu_design.md also has each kernel's count.
SHORTEST_KERNEL = 2e-6
LAUNCH_SECONDS = {"torch": 5e-6, "upload": 5e-6, "triton": 30e-6}
# A guess: the one program of a row has 8 KB in flight, for 0.7 microseconds.
ONE_PROGRAMS_BYTES_A_SECOND = 12e9

_ONE_PROGRAM_A_ROW = ("forward_kernel", "divergence_forward_kernel")
_UPDATES = ("adam_kernel", "momentum_kernel", "descend_kernel", "hold_kernel", "squares_kernel")
_SPARSE = {"gather", "index", "index_put_", "_index_put_impl_", "nll_loss_forward"}
_SPARSE |= {"scatter_", "scatter_add_"}


class KernelWork(NamedTuple):
    programs: int
    nbytes: int
    instructions: int = 0


def kernel_work(name, arguments, programs):
    """It goes by the names of our kernels' arguments. A peer's passes over its large tensors."""
    if name in _UPDATES:
        return KernelWork(programs, _update_bytes(name, arguments))
    if "inputs" not in arguments:
        tensors = tensors_in(list(arguments.values()))
        large = sum(tensor.nbytes for tensor in tensors if tensor.nbytes > 1 << 20)
        passes = 3 if "liger" in name else 2 if "backward" in name or "mul" in name else 1
        return KernelWork(programs, passes * large)
    logits, target = arguments["inputs"][:2]
    read = logits.nbytes + (target.nbytes if target.is_floating_point() else 0)
    if name == "divergence_forward_kernel":
        return KernelWork(programs, 2 * read, 82 * logits.numel())
    if name == "forward_kernel":
        return KernelWork(programs, read, (29 if arguments["F"].stats else 13) * logits.numel())
    each = 48 if name == "divergence_backward_kernel" else 22
    return KernelWork(programs, read + arguments["out"].nbytes, each * logits.numel())


def _update_bytes(name, arguments):
    from fusestep._kernels.contract import UpdateEntry

    table = as_cpu(arguments["table"] if "table" in arguments else arguments["batch"].table)
    columns = 2 if name == "squares_kernel" else len(UpdateEntry._fields)
    elements = int(table[: arguments["tensors"] * columns : columns].sum())
    if name == "squares_kernel":
        return elements * arguments["DTYPE"].primitive_bitwidth // 8
    moved_once = {"grad", "weight"} if name == "momentum_kernel" else {"grad"}
    return elements * sum(
        dtype.primitive_bitwidth // 8 * (1 if role in moved_once else 2)
        for role, dtype in arguments["DTYPES"]._asdict().items()
        if dtype and role != "scales"
    )


def gemm_operands(event):
    first = 0 if event.name in ("mm", "bmm") else 1
    a, b = event.operands[first : first + 2]
    return a, b, next(operand for operand in event.operands if operand.written)


class Cost(NamedTuple):
    nbytes: int
    flops: int
    seconds: float  # Of the device's.


def cost(event):
    if event.kind == "wait":
        return Cost(0, 0, 0.0)
    flops = 0
    arithmetic_seconds = 0.0
    if event.kind == "triton":
        programs, nbytes, instructions = event.details
        arithmetic_seconds = instructions / INSTRUCTIONS_A_SECOND
        if event.name in _ONE_PROGRAM_A_ROW and nbytes > 16384 * programs:
            latency_bound = nbytes / (programs * ONE_PROGRAMS_BYTES_A_SECOND)
            arithmetic_seconds = max(arithmetic_seconds, latency_bound)
    elif event.name in GEMMS:
        a, b, out = gemm_operands(event)
        flops = 2 * math.prod(a.shape) * b.shape[-1]
        reads_out = "add" in event.name and event.details != 0
        nbytes = a.nbytes + b.nbytes + out.nbytes * (2 if reads_out else 1)
        arithmetic_seconds = flops / FLOPS[a.dtype.itemsize]
    else:
        nbytes = _bytes_moved(event)
    return Cost(nbytes, flops, max(nbytes / BYTES_A_SECOND, arithmetic_seconds, SHORTEST_KERNEL))


def _bytes_moved(event):
    sizes = [operand.nbytes for operand in event.operands]
    if event.name in _SPARSE:  # They touch only some of their largest operand.
        return 2 * sum(size for size in sizes if size < max(sizes))
    if event.name == "nll_loss_backward":
        return max(sizes)
    if event.name == "_fused_adamw_":  # It only reads the gradients.
        return sum(sizes) * 7 // 4
    if event.name.endswith("_") and event.name not in ("copy_", "fill_", "zero_"):
        return sum(sizes) + sum(operand.nbytes for operand in event.operands if operand.written)
    return sum(sizes)


def _launch_seconds(event):
    launches = 1
    if event.name == "_fused_adamw_":  # A launch takes 36 tensors, or 320 pieces of 65536.
        params = event.operands[: len(event.operands) // 5]
        pieces = sum(math.ceil(math.prod(param.shape) / 65536) for param in params)
        launches = max(len(params) / 36, pieces / 320)
    return launches * LAUNCH_SECONDS.get(event.kind, 0)


def ideal_seconds(flops, nbytes):
    """Of 16-bit GEMMs and passes over memory, with no launch to wait for."""
    return flops / FLOPS[2] + nbytes / BYTES_A_SECOND


class Count(NamedTuple):
    """Of one call."""

    log: list
    peak_bytes: int
    host_seconds: float  # This machine's, less the mock's own. It is noisy.

    @property
    def kinds(self):
        return collections.Counter(event.kind for event in self.log)

    @property
    def gemms(self):
        return collections.Counter(gemm_operands(e) for e in self.log if e.name in GEMMS)

    @property
    def total(self):
        return Cost(*map(sum, zip(*map(cost, self.log), strict=True)))

    @property
    def launch_seconds(self):
        return sum(map(_launch_seconds, self.log))

    @property
    def seconds(self):
        """The host launches, and the device works through its queue. Python's time is left out."""
        host = device = 0.0
        for event in self.log:
            host = max(host, device) if event.kind == "wait" else host + _launch_seconds(event)
            device = max(device, host) + cost(event).seconds
        return device


def count(card, call, repeats=1):
    """After a first call, which may make state. Of the repeats, the host's quickest is kept."""
    call()
    counts = []
    for _ in range(repeats):
        card.log = log = []
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        start = card.host_seconds()
        call()
        seconds = card.host_seconds() - start
        card.log = None
        counts.append(Count(log, torch.cuda.max_memory_allocated() - before, seconds))
    return min(counts, key=lambda each: each.host_seconds)
