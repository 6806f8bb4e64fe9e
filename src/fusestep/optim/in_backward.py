"""`optimizer.step_in_backward()`.

The block catches the call to `backward`, so that it can look at the graph before anything moves.
It then runs that call as the closure of an ordinary step: hooks and schedulers see one step, and
that step takes whatever gradients are left.
"""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._dtensor import is_dtensor, is_offloaded, local_part
from .._kernels.tensors.memory import is_wrapper, require_disjoint
from .._torch import compile_only_inlined, flattened_by_fsdp, not_compiled
from . import backward_graph
from .members import Members
from .options import shared_max_grad_norm


class StepInBackward(TorchFunctionMode):
    def __init__(self, optimizer: Any, gradients_are_final: bool) -> None:
        super().__init__()
        compile_only_inlined(StepInBackward.__torch_function__)
        self._optimizer, self._caller_vouches = optimizer, gradients_are_final
        self._has_run = False
        self._stepped: set[int] = set()  # rows of the optimizer's members

    @not_compiled
    def __enter__(self) -> "StepInBackward":
        if self._optimizer._in_backward:
            raise RuntimeError("step_in_backward is open already: expected one block at a time")
        members = self._optimizer._members()
        members = members.take([row for row, p in enumerate(members.params) if p.requires_grad])
        _require_independent_steps(self._optimizer, members)
        if not self._caller_vouches:
            _require_no_replicas(members.params)
        self._optimizer._in_backward = True
        self._has_run, self._stepped = False, set()
        return super().__enter__()

    @not_compiled
    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)
        self._optimizer._in_backward = False
        if kind is None and not self._has_run:
            self._finish_unseen_backward()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.backward and func is not torch.autograd.backward:
            return func(*args, **(kwargs or {}))
        return self._step_around(partial(func, *args, **(kwargs or {})), args[0])

    def _finish_unseen_backward(self) -> None:
        """It came before the block, or from another thread, or past this mode on an older torch."""
        if self._optimizer._members().with_gradients().params and not self._caller_vouches:
            raise _unknown(
                "a loss scaler scaled the gradients, since it did not see backward",
                "Call loss.backward() in this block and thread",
            )
        self._optimizer.step()
        self._optimizer.zero_grad()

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
        self._optimizer.step(partial(self._run_with_hooks, backward, roots))
        self._optimizer.zero_grad()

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
        with ExitStack() as hooks:
            for row, param in enumerate(members.params):
                if param.requires_grad and param.is_leaf and id(param) not in gathered:
                    hook = partial(self._step, members, row)
                    hooks.enter_context(param.register_post_accumulate_grad_hook(hook))
            backward()
        for row in self._stepped:
            if members.params[row].grad is not None:
                raise _second_gradient(members.name(row), "a wrapper such as DDP")

    def _step(self, members: Members, row: int, param: Tensor) -> None:
        if param.grad is None:
            return
        if row in self._stepped:
            raise _second_gradient(members.name(row), "a backward inside the backward")
        if is_offloaded(param):  # an older FSDP2 calls this while the gradient is on its way here
            torch.accelerator.synchronize()
        self._optimizer._step_alone(members.take([row]))
        self._stepped.add(row)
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
    for group in optimizer.param_groups:
        optimizer._check_group(group)
    if shared_max_grad_norm(optimizer.param_groups) is not None:
        raise RuntimeError(
            "step_in_backward cannot be used with max_grad_norm, which needs every gradient at "
            "once: leave it unset"
        )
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
