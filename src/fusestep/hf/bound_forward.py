"""A forward for one instance that acts as a bound method, and survives pickle, as that would not.

Accelerate and TRL take `__func__` and bind it again, so that must not refer to any one model.
"""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

# What each wrapper replaced, or None for the class's own. On the model, so that copies get theirs.
_REPLACED = "_fusestep_replaced_forwards"

Wrapper = Callable[..., Any]  # (model, the forward that it replaced, *args, **kwargs)


class BoundForward:
    def __init__(self, model: Any, wrapper: Wrapper, depth: int) -> None:
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return wrapper(self, vars(self)[_REPLACED][depth], *args, **kwargs)

        # No `__wrapped__`: Accelerate follows that to the end when it unwraps a model.
        original: Any = type(model).forward
        vars(forward)["__signature__"] = inspect.signature(original)
        forward.__doc__, forward.__qualname__ = original.__doc__, original.__qualname__
        self.__self__, self.__func__, self.__name__ = model, forward, "forward"
        self.__doc__ = forward.__doc__
        self.__signature__ = inspect.signature(MethodType(forward, model))
        self.__code__, self.wrapper, self.depth = forward.__code__, wrapper, depth

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __reduce__(self) -> Any:
        return BoundForward, (self.__self__, self.wrapper, self.depth)


def wrap_forward(model: Any, wrapper: Wrapper) -> None:
    unwrap_forward(model, wrapper)
    earlier = vars(model).get(_REPLACED, ())
    vars(model)[_REPLACED] = (*earlier, vars(model).get("forward"))
    model.forward = BoundForward(model, wrapper, len(earlier))


def unwrap_forward(model: Any, wrapper: Wrapper) -> None:
    """One that others have since wrapped must stay."""
    current: Any = vars(model).get("forward")
    if isinstance(current, BoundForward):
        previous = vars(model)[_REPLACED][current.depth]
    elif getattr(current, "func", None) is wrapper:  # the partial that 0.1 pickled
        previous = current.args[1]
    else:
        return
    del vars(model)["forward"]
    if previous is not None:
        model.forward = previous
