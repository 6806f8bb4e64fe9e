"""Every private torch name that fusestep uses, and the two places where it reads the call stack.

Every supported torch has them all.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


# What is watching a call.

in_torch_func: Callable[[], bool] = torch._C._are_functorch_transforms_active
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack

_TRANSPARENT_WRAPPERS = (
    ("torch._subclasses.fake_tensor", "FakeTensor"),
    ("torch._subclasses.functional_tensor", "FunctionalTensor"),
    ("torch.distributed._functional_collectives", "AsyncCollectiveTensor"),
)


def takes_any_op(tensor: Tensor) -> bool:
    """Whether it is one of torch's own wrappers, which pass on ops that they do not know."""
    return any(
        isinstance(tensor, getattr(sys.modules.get(module), name, ()))
        for module, name in _TRANSPARENT_WRAPPERS
    )


# The public one imports the compiler at once, which would slow the import of fusestep.
not_compiled: Callable[[Function], Function] = torch._disable_dynamo  # type: ignore[assignment]


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler too."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def compile_only_inlined(function: Callable[..., Any]) -> None:
    """torch.compile may trace it as part of its caller, but will not compile it by itself.

    That is for a mode's `__torch_function__`. Compiled by itself, it has no guard on which method
    it was given, so the graph that was made for `abs` would also serve `neg`.
    """
    importlib.import_module("torch._dynamo.eval_frame").skip_code(function.__code__)


def in_autograd_function() -> bool:
    """Tells a custom function's forward from `no_grad`: forward-mode AD is off only there."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def version(tensor: Tensor) -> int | None:
    """It rises when the tensor is changed in place. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def _saved_by(node: Any) -> list[Any]:
    kind: type = type(node)
    found = [getattr(node, name) for name in _saved_names(kind)]
    return [each for item in found for each in (item if isinstance(item, tuple) else [item])]


def hooks_packed_for(node: Any) -> list[bool]:
    """For each tensor that an autograd node saved: whether saved-tensor hooks may hold it."""
    return [each.unpack_hook is not None for each in _saved_by(node)]


def tensors_saved_by(node: Any) -> Iterator[Tensor]:
    """Those that an autograd node holds, saved or as a custom function's attributes.

    No hook is run, so what one has packed into anything but a plain container is left out.
    """
    held = [each.data for each in _saved_by(node)]
    held += getattr(node, "__dict__", {}).values()
    return _tensors_in(held, depth=3)


def _tensors_in(values: Iterable[Any], depth: int) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif depth and isinstance(value, tuple | list | dict):
            yield from _tensors_in(value.values() if isinstance(value, dict) else value, depth - 1)


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The pack and unpack hooks that are in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def saved_factor(node: Any) -> Tensor | None:
    """The second factor of an autograd node's product. None if reading it would run a hook."""
    return None if node._raw_saved_other.unpack_hook else node._saved_other


def module_hooks(module: torch.nn.Module) -> list[Any]:
    """The hooks that see a module's output or its gradient."""
    hooks = (module._forward_hooks, module._backward_hooks, module._backward_pre_hooks)
    return [hook for kind in hooks for hook in kind.values()]


def has_global_module_hooks() -> bool:
    """Whether some hook sees the output, or its gradient, of every module."""
    shared = torch.nn.modules.module
    return bool(
        shared._global_forward_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
    )


# The method of a module that runs its hooks, and between them its forward.
MODULE_CALL = "_call_impl"


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def wrapped_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """What DDP or `torch.compile` has wrapped, if this is such a wrapper."""
    inner = (child for name, child in module.named_children() if name in ("module", "_orig_mod"))
    return next(inner, None)


# Operations.

assert_async: Callable[[Tensor, str], None] = torch._assert_async
copy_each: Callable[[list[Tensor], list[Any]], Any] = torch._foreach_copy_
lerp_each: Callable[[list[Tensor], list[Tensor], float], Any] = torch._foreach_lerp_


# Several processes.


def process_group(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def shard_box(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of this rank's shard of a DTensor, and its corner in the whole."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )


def flattened_by_fsdp(param: Tensor) -> bool:
    """Whether FSDP1 has made this a view of its shard, or it is that shard."""
    return getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False)


def _fsdp_groups() -> Iterator[tuple[Any, Any]]:
    """Each of FSDP2's modules, with each of its groups of parameters."""
    registry = importlib.import_module("torch.distributed._composable_state")._module_state_mapping
    for module, reference in list(registry.items()):
        state = reference()
        only_group = getattr(state, "__dict__", {}).get("_fsdp_param_group")  # torch 2.10
        for group in getattr(state, "_fsdp_param_groups", [only_group] if only_group else []):
            yield module, group


def fsdp_modules_of(params: set[Tensor]) -> list[Any]:
    """Those that FSDP2 gathers any of these parameters for."""
    return [
        module
        for module, group in (_fsdp_groups() if params else ())
        if any(each.sharded_param in params for each in group.fsdp_params)
    ]


def fsdp_reduction(param: Tensor) -> tuple[float | None, bool]:
    """What FSDP2 was told to divide its gradient by, and whether it has an all-reduce hook."""
    for _, group in _fsdp_groups():
        settings = group.gradient_divide_factor, group._all_reduce_hook is not None
        if any(settings) and any(each.sharded_param is param for each in group.fsdp_params):
            return settings
    return None, False


# Two of torch's wrappers withhold something that an optimizer needs. The call stack has it.


def enclosing_zero_optimizer() -> Any:
    """The ZeroRedundancyOptimizer that is now building its local optimizer, if one is.

    It hands over this rank's share of the parameters as if they were all, which would make the
    clip norm a local one, in silence.
    """
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    frame: FrameType | None = sys._getframe()
    while zero is not None and frame is not None:
        if frame.f_globals.get("__name__") == zero.__module__:
            caller = frame.f_locals.get("self")
            if isinstance(caller, zero):
                return caller
        frame = frame.f_back
    return None


class GradScalerProtocol:
    """For an optimizer. GradScaler, Accelerate and Lightning all ask it this one question."""

    _unscales: bool

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler should leave unscaling and skipping to `step`."""
        if not self._unscales and sys._getframe(1).f_code is torch.amp.GradScaler.step.__code__:
            self._scaler_may_skip()
        return self._unscales

    def _scaler_may_skip(self) -> None:
        """On an overflow, `GradScaler.step` returns with no further word to the optimizer."""
        raise NotImplementedError
