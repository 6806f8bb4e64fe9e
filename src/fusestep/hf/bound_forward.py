"""A forward for one instance that acts as a bound method, and survives pickle, as that would not.

Accelerate and TRL take `__func__` and bind it again, so that must not refer to any one model.
"""

import inspect
import threading
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

# What each wrapper replaced, or None for the class's own. On the model, so that copies get theirs.
_REPLACED = "_fusestep_replaced_forwards"
# Where Accelerate keeps the forward that it has put under autocast, and that which it has hooked.
_BEFORE_AUTOCAST = "_original_forward"
_BEFORE_HOOKS = "_old_forward"

Wrapper = Callable[..., Any]  # (model, the forward that it replaced, *args, **kwargs)


class _Caller(threading.local):
    """The shallow copy that is about to call its original's forward."""

    def __init__(self) -> None:
        self.model: Any = None


_caller = _Caller()


def _unbound(kind: Any, wrapper: Wrapper, depth: int) -> Any:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _caller.model is not None:
            self = _caller.model
            _caller.model = None
        return wrapper(self, _rebound(vars(self)[_REPLACED][depth], self), *args, **kwargs)

    vars(forward).update(__signature__=inspect.signature(kind.forward), wrapper=wrapper)
    forward.__doc__ = kind.forward.__doc__
    forward.__qualname__ = kind.forward.__qualname__
    return forward


def is_ours(function: Any) -> bool:
    return getattr(function, "__globals__", None) is globals()


def _rebound(forward: Any, model: Any) -> Any:
    """In a shallow copy, what was replaced is still a method of the original."""
    is_stale = isinstance(forward, MethodType) and type(forward.__self__) is type(model)
    if is_stale and forward.__self__ is not model:
        return MethodType(forward.__func__, model)
    return forward


class BoundForward(partial[Any]):
    """Accelerate binds a partial again when it copies a model."""

    def __new__(
        cls, model: Any, wrapper: Wrapper, depth: int, bare_depth: int | None = None
    ) -> Any:
        """`bare_depth` is that of the forward without Accelerate's autocast, if that is inside."""
        forward = _unbound(type(model), wrapper, depth)
        self = super().__new__(cls, forward, model)
        vars(self).update(
            __self__=model,
            __func__=forward,
            __name__="forward",
            __doc__=forward.__doc__,
            __code__=forward.__code__,
            __signature__=inspect.signature(MethodType(forward, model)),
            wrapper=wrapper,
            depth=depth,
            bare_depth=bare_depth,
        )
        if bare_depth is not None:  # To take its autocast off, Accelerate binds the last of these.
            vars(self)["__wrapped__"] = _unbound(type(model), wrapper, bare_depth)
        return self

    def __reduce__(self) -> Any:
        own = vars(self)
        return BoundForward, (own["__self__"], own["wrapper"], own["depth"], own["bare_depth"])


def notice_copy(model: Any, arguments: Any) -> None:
    """A forward pre-hook. Only this learns which of the models that share a forward was called."""
    forward = vars(model).get("forward")
    if isinstance(forward, BoundForward) and forward.args[0] is not model:
        _caller.model = model


def wrap_forward(model: Any, wrapper: Wrapper) -> None:
    unwrap_forward(model, wrapper)
    attributes = vars(model)
    replaced = (*attributes.get(_REPLACED, ()), attributes.get("forward"))
    depth = len(replaced) - 1
    bare_depth = None
    if _BEFORE_AUTOCAST in attributes:
        replaced = (*replaced, attributes[_BEFORE_AUTOCAST])
        bare_depth = depth + 1
    attributes[_REPLACED] = replaced
    model.forward = BoundForward(model, wrapper, depth, bare_depth)


def unwrap_forward(model: Any, wrapper: Wrapper) -> None:
    """One that others have since wrapped must stay."""
    current: Any = vars(model).get("forward")
    if isinstance(current, BoundForward):
        previous = vars(model)[_REPLACED][vars(current)["depth"]]
    elif getattr(current, "func", None) is wrapper:  # the partial that 0.1 pickled
        previous = current.args[1]
    else:
        return
    del vars(model)["forward"]
    if previous is not None:
        model.forward = previous


def is_wrapped(model: Any, wrapper: Wrapper) -> bool:
    """Whether the model's forward is this wrapper, or holds it as a decorator would."""
    pending = [vars(model).get("forward")]
    seen = {}  # It holds each object, so that no other takes its id.
    while pending:
        function = pending.pop()
        if function is wrapper:
            return True
        if (
            callable(function)
            and id(function) not in seen
            and not isinstance(function, nn.Module | type)
        ):
            seen[id(function)] = function
            pending += _held_by(function)
            if isinstance(function, partial):
                pending.append(vars(model).get(_BEFORE_HOOKS))
    return False


def _held_by(function: Any) -> list[Any]:
    if isinstance(function, MethodType):
        return [function.__func__]
    held = list(getattr(function, "__dict__", {}).values())
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values(), *held]
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        held += [*(function.__defaults__ or ()), *variables.nonlocals.values()]
        # A script keeps the forward that it wraps in a global.
        held += [
            value for value in variables.globals.values() if isinstance(value, partial | MethodType)
        ]
    return held
