"""The mock device: it runs each operation at once, puts it off, or only logs it."""

import contextlib
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .operators import Operation, as_cpu, tensors_in

# The driver stages an upload of pageable memory without waiting only up to this many bytes.
LARGEST_STAGED_COPY = 65536


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int  # An expanded axis counts once.
    written: bool = False

    @staticmethod
    def of(tensor, written=False):
        count = 1
        for size, step in zip(tensor.shape, tensor.stride(), strict=True):
            count *= size if step else min(size, 1)
        return Operand(tuple(tensor.shape), tensor.dtype, count * tensor.itemsize, written)


class Event(NamedTuple):
    kind: str  # "torch", "triton", "upload" or "wait"
    name: str
    operands: list[Operand]
    details: Any = None  # A GEMM's beta, or a kernel's `costs.KernelWork`.


class Card:
    def __init__(self):
        self.is_dry = False  # Nothing is computed, so tensors of any size cost nothing.
        self.log = None  # The `Event`s, if it is a list.
        self.graph = None  # The work that is being captured, if it is a list.
        self.backlog = None  # The work that a busy device has yet to do, if it is a list.
        self.waits_raise = False
        self.variants = set()  # Of kernels, which a card would have had to compile.
        self._depth = 0
        self._own_seconds = 0.0

    def host_seconds(self):
        """The process's CPU time, less the mock's own."""
        return time.process_time() - self._own_seconds

    @contextlib.contextmanager
    def own_work(self):
        """What a card would do, and not its host. Operations inside it are not logged."""
        start = time.process_time()
        self._depth += 1
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._own_seconds += time.process_time() - start

    @contextlib.contextmanager
    def dry(self):
        previous = self.is_dry, self.graph, self.backlog
        self.is_dry = True
        self.graph = None if self.graph is None else []
        self.backlog = None
        try:
            yield
        finally:
            self.is_dry, self.graph, self.backlog = previous

    @property
    def put_off(self):
        """Where work goes that is not to run yet."""
        return self.backlog if self.graph is None else self.graph

    def note(self, *fields):
        if self.log is not None and self._depth <= 1:
            self.log.append(Event(*fields))

    def run_all(self, work):
        with self.own_work(), torch.no_grad():
            for item in work:
                item()

    def wait(self, name):
        if self._depth <= 1:
            if self.graph is not None:
                raise RuntimeError(f"mock CUDA: {name} is not permitted when stream is capturing")
            if self.waits_raise:
                raise RuntimeError(f"mock CUDA: called a synchronizing CUDA operation ({name})")
            self.note("wait", name, [])
        self.catch_up()

    def catch_up(self):
        backlog, self.backlog = self.backlog, None
        self.run_all(backlog or ())

    def copy_(self, to, source, non_blocking=False):
        with self.own_work():
            if not isinstance(source, Tensor):
                source = torch.tensor(source, device="cpu", dtype=to.dtype)
            if source.is_meta:
                raise NotImplementedError("Cannot copy out of meta tensor; no data!")
            on_host = [tensor for tensor in (to, source) if tensor.is_cpu and tensor.numel()]
            if on_host and not non_blocking:
                self.wait("a blocking copy")
            elif on_host and not on_host[0].is_pinned():
                if to.is_cpu or source.nbytes > LARGEST_STAGED_COPY or self.graph is not None:
                    self.wait("a copy of pageable memory")
                else:
                    source = source.clone()
            kind = "upload" if source.is_cpu else "torch"
            self.note(kind, "copy_", [Operand.of(to, written=True), Operand.of(source)])
            target, values = as_cpu(to), as_cpu(source)
            if self.put_off is not None:
                self.put_off.append(lambda: target.copy_(values))
            elif on_host or not self.is_dry:  # Tables and labels keep their values in a dry run.
                target.copy_(values)
            return to

    def fallback(self, op, *args, **kwargs):
        """Every operator but `copy_` and those of device.cpp."""
        with self.own_work():
            operation = Operation(op, args, kwargs)
            operation.check()
            if operation.waits:
                self.wait(operation.name)
            if operation.name == "record_stream":
                return None
            if self.is_dry and operation.name in _DRY_ANSWERS:
                return _DRY_ANSWERS[operation.name](args[0])
            runs_now = not self.is_dry and self.put_off is None
            result = operation.returned(operation.compute() if runs_now else operation.outline())
            if self.put_off is not None:
                operation.freeze_host_arguments()
                self.put_off.append(lambda: operation.compute_into(result))
            if self.log is not None:
                operands = _operands(operation, result)
                self.note(
                    "torch", operation.logged_name, operands, operation.arguments.get("beta", 1)
                )
            return result


_DRY_ANSWERS = {
    "_local_scalar_dense": lambda x: torch.ones((), dtype=x.dtype).item(),
    "equal": lambda x: True,
    "nonzero": lambda x: x.new_empty((x.numel(), x.ndim), dtype=torch.int64),
}


def _operands(operation, result):
    operands = [
        Operand.of(tensor, name in operation.written)
        for name, value in operation.arguments.items()
        for tensor in tensors_in(value)
        if tensor.is_cuda
    ]
    made = [] if operation.written else tensors_in(result)
    return operands + [Operand.of(tensor, written=True) for tensor in made]
