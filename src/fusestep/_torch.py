"""Every private torch name that fusestep uses, and the two places where it reads the call stack.

Each name is probed. Without it, a call is slower or raises a clear error; the import never fails.
"""

import importlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def _required(module: str, name: str, feature: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        raise NotImplementedError(
            f"fusestep does not support {feature} on torch {torch.__version__}, "
            f"which lacks {module}.{name}"
        ) from None


# What is watching a call.


class _RefusedByTransforms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _transforms_refuse_a_function() -> bool:
    try:
        _RefusedByTransforms.apply()
    except RuntimeError:
        return True
    return False


in_torch_func: Callable[[], bool] = getattr(
    torch._C, "_are_functorch_transforms_active", _transforms_refuse_a_function
)
# Assuming that there is a mode sends every call through the registered op, which is always right.
dispatch_modes: Callable[[], int] = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)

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
not_compiled: Callable[[Function], Function] = getattr(
    torch, "_disable_dynamo", torch.compiler.disable
)


def compile_only_inlined(function: Callable[..., Any]) -> None:
    """torch.compile may trace it as part of its caller, but will not compile it by itself.

    That is for a mode's `__torch_function__`. Compiled by itself, it has no guard on which method
    it was given, so the graph that was made for `abs` would also serve `neg`.
    """
    importlib.import_module("torch._dynamo.eval_frame").skip_code(function.__code__)


# Forward-mode AD is off only there. Assuming that we are makes a call raise, which is never wrong.
_forward_ad_is_on: Callable[[], bool] = getattr(torch._C, "_is_fwd_grad_enabled", lambda: False)


def in_autograd_function() -> bool:
    """Tells a custom function's forward from `no_grad`."""
    return not _forward_ad_is_on() and not torch.is_inference_mode_enabled()


def version(tensor: Tensor) -> int | None:
    """It rises when the tensor is changed in place. None if that cannot be told."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def compiler_failure() -> type[Exception]:
    return getattr(sys.modules.get("torch._dynamo.exc"), "BackendCompilerFailed", RuntimeError)


def hooks_packed_for(node: Any) -> list[bool]:
    """For each tensor that an autograd node saved: whether saved-tensor hooks may hold it."""
    found = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    saved = [each for item in found for each in (item if isinstance(item, tuple) else [item])]
    return [getattr(each, "unpack_hook", True) is not None for each in saved]


def saved_factor(node: Any) -> Tensor | None:
    """The second factor of an autograd node's product. None if reading it would run a hook."""
    return None if node._raw_saved_other.unpack_hook else node._saved_other


def module_hooks(module: torch.nn.Module) -> list[Any] | None:
    """The hooks that see a module's output or its gradient. None if they cannot be listed."""
    names = ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks")
    if not all(hasattr(module, name) for name in names):
        return None
    return [hook for name in names for hook in getattr(module, name).values()]


def wrapped_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """What DDP or `torch.compile` has wrapped, if this is such a wrapper."""
    inner = (child for name, child in module.named_children() if name in ("module", "_orig_mod"))
    return next(inner, None)


# Operations.


def _assert_by_indexing(condition: Tensor, message: str) -> None:
    condition.new_zeros(1).gather(0, (condition == 0).long().reshape(1))


assert_async: Callable[[Tensor, str], None] = getattr(torch, "_assert_async", _assert_by_indexing)


def _copy_each(destinations: list[Tensor], sources: list[Any]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)


copy_each: Callable[[list[Tensor], list[Any]], Any] = getattr(torch, "_foreach_copy_", _copy_each)


# Several processes.


def process_group(name: str) -> Any:
    module = "torch.distributed.distributed_c10d"
    return _required(module, "_resolve_process_group", "a sharded vocabulary")(name)


def shard_box(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of this rank's shard of a DTensor, and its corner in the whole."""
    module, name = "torch.distributed.tensor._utils", "compute_local_shape_and_global_offset"
    return _required(module, name, "DTensors")(tensor.shape, tensor.device_mesh, tensor.placements)


def flattened_by_fsdp(param: Tensor) -> bool:
    """Whether the first FSDP has made this a view of its shard, or it is that shard."""
    return getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False)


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
