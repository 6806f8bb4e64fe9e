"""`optimizer.step_in_backward()`.

The block catches the call to `backward`, so that it can look at the graph before anything moves.
It then runs that call as the closure of an ordinary step: hooks and schedulers see one step, and
that step takes whatever gradients are left.
"""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._dtensor import is_dtensor, local_part
from .._kernels.tensors.memory import is_wrapper, require_disjoint
from .._torch import compile_only_inlined, flattened_by_fsdp, not_compiled, saved_factor
from .options import Group, shared_max_grad_norm

_LOSS_ARITHMETIC = ("Mul", "Div", "Add", "Sub", "Neg", "Sum", "Mean", "ToCopy")


class StepInBackward(TorchFunctionMode):
    def __init__(self, optimizer: Any) -> None:
        super().__init__()
        compile_only_inlined(StepInBackward.__torch_function__)
        self._optimizer = optimizer
        self._has_run = False
        self._stepped: set[int] = set()  # positions

    @not_compiled
    def __enter__(self) -> "StepInBackward":
        if self._optimizer._in_backward:
            raise RuntimeError("step_in_backward is open already: expected one block at a time")
        _require_steps_apart(self._optimizer)
        self._optimizer._in_backward = True
        self._has_run, self._stepped = False, set()
        return super().__enter__()

    @not_compiled
    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)
        self._optimizer._in_backward = False
        if kind is None and not self._has_run:  # another thread may have run the backward
            self._optimizer.step()
            self._optimizer.zero_grad()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.backward and func is not torch.autograd.backward:
            return func(*args, **(kwargs or {}))
        return self._step_around(partial(func, *args, **(kwargs or {})), args[0])

    @not_compiled
    def _step_around(self, backward: Callable[[], None], losses: Any) -> None:
        if self._has_run:
            raise RuntimeError(
                "a step_in_backward block takes one backward, and this is its second: add the "
                "losses up, or run all but the last backward before the block"
            )
        roots = [getattr(root, "grad_fn", None) for root in _listed(losses)]
        _require_no_loss_scale(roots)
        self._has_run = True
        self._optimizer.step(partial(self._run, roots, backward))
        self._optimizer.zero_grad()

    def _run(self, roots: list[Any], backward: Callable[[], None]) -> None:
        # Its parameters are not in the graph yet, and may each get any number of gradients.
        if any("Checkpoint" in node.name() for node in _nodes(roots)):
            warnings.warn(
                "fusestep: with reentrant checkpointing no gradient is known to be complete until "
                "backward ends, so step_in_backward saves no memory: pass use_reentrant=False",
                stacklevel=2,
            )
            return backward()
        with ExitStack() as hooks:
            for group, position, param in self._optimizer._members():
                if param.requires_grad and param.is_leaf:
                    hook = partial(self._step, group, position)
                    hooks.enter_context(param.register_post_accumulate_grad_hook(hook))
            backward()

    def _step(self, group: Group, position: int, param: Tensor) -> None:
        if param.grad is None:
            return
        if position in self._stepped:
            raise RuntimeError(
                f"{self._optimizer._names()[id(param)][1]} got a second gradient after its step, "
                "from a backward inside the backward: use backward() and step()"
            )
        self._optimizer._step_one(group, position, param)
        self._stepped.add(position)
        param.grad = None


def _listed(roots: Any) -> Iterable[Any]:
    return roots if isinstance(roots, list | tuple) else [roots]


def _nodes(roots: list[Any], enter: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    waiting, seen = list(roots), {None}
    while waiting:
        if (node := waiting.pop()) not in seen and enter(node):
            seen.add(node)
            waiting.extend(before for before, _ in node.next_functions)
            yield node


def _instances(kind: type) -> list[Any]:
    """Neither DDP nor a scaler leaves a mark on a parameter. This takes tens of milliseconds."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def _refuse(cause: str, remedy: str) -> None:
    raise RuntimeError(f"step_in_backward cannot be used with {cause}: {remedy}")


def _require_no_loss_scale(roots: list[Any]) -> None:
    last = _nodes(roots, lambda node: node.name().partition("Backward")[0] in _LOSS_ARITHMETIC)
    factors = [
        factor
        for factor in map(saved_factor, last)
        if factor is not None and (factor.ndim, factor.dtype) == (0, torch.float32)
    ]
    scalers = _instances(torch.amp.GradScaler) if factors else []
    if any(s.is_enabled() and s.get_scale() == f.item() for s in scalers for f in factors):
        _refuse(
            "a loss scaler, which must see every gradient before any step",
            "train in bfloat16, or use backward() and step()",
        )


def _require_steps_apart(optimizer: Any) -> None:
    """Raise unless each parameter's step depends on its own gradient alone."""
    for group in optimizer.param_groups:
        optimizer._check_group(group)
    if shared_max_grad_norm(optimizer.param_groups) is not None:
        _refuse("max_grad_norm, which needs every gradient at once", "leave it unset")

    names = optimizer._names()
    params = [param for _, _, param in optimizer._members() if param.requires_grad]
    late = "which averages the gradients after they are complete", "use fully_shard"
    if optimizer._zero is not None or any(map(flattened_by_fsdp, params)):
        _refuse(f"ZeRO or the first FSDP, {late[0]}", late[1])
    own = {id(param) for param in params if not is_dtensor(param)}
    if own and torch.distributed.is_available() and torch.distributed.is_initialized():
        for wrapper in _instances(torch.nn.parallel.DistributedDataParallel):
            if hasattr(wrapper, "module") and own & set(map(id, wrapper.module.parameters())):
                _refuse(f"DistributedDataParallel (DDP), {late[0]}", late[1])
    parts = ((names[id(param)][1], local_part(param)) for param in params)
    require_disjoint((name, part) for name, part in parts if not is_wrapper(part))
