"""`optimizer.step_in_backward()`.

The block catches the call to `backward`, so that it can look at the graph before anything moves.
It then runs that call as the closure of an ordinary step: hooks and schedulers see one step, and
that step takes whatever gradients are left.
"""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._dtensor import is_dtensor, is_offloaded, local_part
from .._kernels.tensors.memory import is_wrapper, require_disjoint
from .._torch import (
    compile_only_inlined,
    flattened_by_fsdp,
    in_torch_func,
    not_compiled,
    saved_tensor_hooks,
)
from . import backward_graph
from .detached_reads import Memory, memory_of, rows_read_detached
from .flat_shards import require_not_swapped
from .members import Members
from .options import norm_limits

# Small gradients wait until they add up to this, since a step costs the host about as much for one
# parameter as for twenty. It is all that waiting adds to the peak memory.
BUCKET_BYTES = 4 << 20
_DETACHING = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


@dataclass
class _Bucket:
    rows: list[int] = field(default_factory=list)
    nbytes: int = 0


class StepInBackward(TorchFunctionMode):
    """One block. Enter it through an `EagerBlock`."""

    def __init__(self, optimizer: Any, gradients_are_final: bool) -> None:
        super().__init__()
        compile_only_inlined(StepInBackward.__torch_function__)
        self._optimizer = optimizer
        self._caller_vouches = gradients_are_final
        self._has_run = False
        self._complete: set[int] = set()  # rows of the optimizer's members
        self._stepped: set[int] = set()  # those of them that have left their buckets
        self._buckets: dict[Hashable, _Bucket] = defaultdict(_Bucket)
        self._detached: list[Memory | None] = []

    def __enter__(self) -> "StepInBackward":
        blocks = self._optimizer._blocks
        if blocks.stepped is not None:
            raise RuntimeError("step_in_backward is open already: expected one block at a time")
        blocks.require_own_weights("step_in_backward")
        members = self._optimizer._members()
        members = members.take([row for row, p in enumerate(members.params) if p.requires_grad])
        _require_independent_steps(self._optimizer, members)
        if not self._caller_vouches:
            _require_no_replicas(members.params)
        blocks.stepped = self._stepped
        blocks.after_backward = False
        return super().__enter__()

    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)
        blocks = self._optimizer._blocks
        blocks.stepped = None
        if kind is not None and blocks.reporter is not None:
            blocks.reporter.forget()
        if kind is None and not self._has_run:
            self._finish_unseen_backward()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward or func is torch.autograd.backward:
            return self._step_around(partial(func, *args, **(kwargs or {})), args[0])
        result = func(*args, **(kwargs or {}))
        # The graph does not show what a checkpointed segment will read when it runs again.
        if not torch.compiler.is_compiling() and func in _DETACHING:
            self._note_detached(result)
        return result

    @not_compiled
    def _note_detached(self, tensor: Tensor) -> None:
        if saved_tensor_hooks() is not None and not in_torch_func():
            self._detached.append(memory_of(tensor))

    def _close(self, closure: Callable[[], None] | None = None) -> None:
        self._optimizer.step(closure)
        self._optimizer._blocks.after_backward = True
        self._optimizer.zero_grad()

    def _finish_unseen_backward(self) -> None:
        """It came before the block, or from another thread, or past this mode on an older torch."""
        if self._optimizer._members().with_gradients().params and not self._caller_vouches:
            raise _unknown(
                "a loss scaler scaled the gradients, since it did not see backward",
                "Call loss.backward() in this block and thread",
            )
        self._close()

    @not_compiled
    def _step_around(self, backward: Callable[[], None], losses: Any) -> None:
        if self._has_run:
            raise RuntimeError(
                "a step_in_backward block takes one backward, and this is its second: add the "
                "losses up, or run all but the last backward before the block"
            )
        roots = backward_graph.roots_of(losses)
        if not self._caller_vouches and backward_graph.may_be_scaled(roots):
            raise _unknown(
                "the tensor that multiplies the loss comes from a loss scaler, which must see "
                "every gradient before any step",
                "With a GradScaler, train in bfloat16 instead, or use backward() and step()",
            )
        self._has_run = True
        self._close(partial(self._run_with_hooks, backward, roots))

    def _run_with_hooks(self, backward: Callable[[], None], roots: list[Any]) -> None:
        nodes = list(backward_graph.nodes_before(roots))
        if backward_graph.has_reentrant_checkpoint(nodes):
            warnings.warn(
                "fusestep: with reentrant checkpointing no gradient is known to be complete until "
                "backward ends, so step_in_backward saves no memory: pass use_reentrant=False",
                stacklevel=2,
            )
            return backward()
        # If such a head is tied, FSDP2 adds its other gradient later. The closing step takes it.
        gathered = set(map(id, backward_graph.gathered_leaves(nodes)))
        members = self._optimizer._members()
        still_read = rows_read_detached(members.params, nodes, self._detached)  # likewise
        with ExitStack() as hooks:
            for row, param in enumerate(members.params):
                waits = id(param) in gathered or row in still_read
                if param.requires_grad and param.is_leaf and not waits:
                    hook = partial(self._take_gradient, members, row)
                    hooks.enter_context(param.register_post_accumulate_grad_hook(hook))
            backward()
        for row in self._stepped:
            if members.params[row].grad is not None:
                raise _second_gradient(members.name(row), "a wrapper such as DDP")

    @not_compiled
    def _take_gradient(self, members: Members, row: int, param: Tensor) -> None:
        if param.grad is None:
            return
        if row in self._complete:
            raise _second_gradient(members.name(row), "a backward inside the backward")
        self._complete.add(row)
        # Each device has a thread, and a gradient is ready only on the stream that made it.
        stream = torch.cuda.current_stream(param.device).cuda_stream if param.is_cuda else None
        bucket = self._buckets[threading.get_ident(), param.device, stream]
        bucket.rows.append(row)
        bucket.nbytes += param.numel() * param.itemsize  # of the whole, so that all ranks agree
        if bucket.nbytes >= BUCKET_BYTES:
            self._step(members, sorted(bucket.rows))
            bucket.rows.clear()
            bucket.nbytes = 0

    def _step(self, members: Members, rows: list[int]) -> None:
        chosen = members.take(rows)
        # An older FSDP2 announces a gradient while it is on its way to the host.
        if any(map(is_offloaded, chosen.params)):
            torch.accelerator.synchronize()
        self._optimizer._step_alone(chosen)
        self._stepped.update(rows)
        for param in chosen.params:
            param.grad = None


def _second_gradient(name: str, source: str) -> RuntimeError:
    return RuntimeError(
        f"{name} got a second gradient after its step, from {source}: use backward() and step()"
    )


def _unknown(question: str, remedy: str) -> RuntimeError:
    return RuntimeError(
        f"step_in_backward cannot tell whether {question}. {remedy}. If nothing scales or averages "
        "these gradients, say so: step_in_backward(gradients_are_final=True)"
    )


def _require_independent_steps(optimizer: Any, members: Members) -> None:
    """Raise if a parameter's step is known to depend on more than its own gradient."""
    optimizer._check_step(members)
    for name in norm_limits(optimizer.param_groups).names():
        raise RuntimeError(
            f"step_in_backward cannot be used with {name}, which needs every gradient at once: "
            "leave it unset"
        )
    require_not_swapped("step_in_backward", optimizer._members().params, optimizer._given)
    if optimizer._zero is not None or any(map(flattened_by_fsdp, members.params)):
        raise RuntimeError(
            "step_in_backward cannot be used with ZeRO or FSDP1, which average the gradients after "
            "they are complete: use fully_shard"
        )
    parts = ((members.name(row), local_part(param)) for row, param in enumerate(members.params))
    require_disjoint((name, part) for name, part in parts if not is_wrapper(part))


def _require_no_replicas(params: list[Any]) -> None:
    """DDP leaves no mark on a parameter. Only a mesh of all the ranks accounts for every copy."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    ranks = torch.distributed.get_world_size()
    if not all(is_dtensor(param) and param.device_mesh.size() == ranks for param in params):
        raise _unknown(
            "DistributedDataParallel (DDP) or replicate() averages the gradients after they are "
            "complete: there is a process group, and some parameter is not a DTensor over all of "
            "its ranks",
            "Use fully_shard, or backward() and step()",
        )
