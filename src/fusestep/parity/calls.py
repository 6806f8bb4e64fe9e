"""A parsed line as a call of one of the supported APIs."""

import inspect
import math
from typing import Any, NamedTuple

from .. import paddle
from ..paddle.convert import CONVERTERS
from .parser import Config, TensorSpec

PREFIX = "paddle.nn.functional."


class Call(NamedTuple):
    function: str
    tensors: dict[str, TensorSpec]  # input, label and perhaps weight
    options: dict[str, Any]  # those that the line gives

    @property
    def elements(self) -> int:
        """Of the largest tensor, the loss included: rows without classes still have one."""
        shapes = [tensor.shape for tensor in self.tensors.values()]
        logits, axis = list(shapes[0]), self.options.get("axis", -1)
        if isinstance(axis, int) and -len(logits) <= axis < len(logits):
            logits[axis] = 1
        return max(map(math.prod, [*shapes, logits]))

    def source(self, emulate: str | None = None) -> str:
        return CONVERTERS[self.function](**self.options, emulate=emulate)


def is_supported(config: Config) -> bool:
    return config.api.startswith(PREFIX) and config.api.removeprefix(PREFIX) in CONVERTERS


def bind(config: Config) -> Call:
    """Raises ValueError if the arguments do not fit Paddle's signature."""
    if not is_supported(config):
        names = " or ".join(PREFIX + name for name in CONVERTERS)
        raise ValueError(f"{config.api} is not supported: expected {names}")
    function = config.api.removeprefix(PREFIX)
    try:
        given = inspect.signature(getattr(paddle, function)).bind(*config.args, **config.kwargs)
    except TypeError as error:
        raise ValueError(f"{function}: {error}") from None
    options = dict(given.arguments)
    if "emulate" in options:
        raise ValueError(f"{function}: got an unexpected keyword argument 'emulate'")
    if "label" in options and "target" in options:
        raise ValueError(f"{function}: label is given twice, once as target")
    options.pop("name", None)
    tensors = {
        "input": options.pop("input", None) or options.pop("logits", None),
        "label": options.pop("label", None) or options.pop("target", None),
    }
    if (weight := options.pop("weight", None)) is not None:
        tensors["weight"] = weight
    for name, value in tensors.items():
        if not isinstance(value, TensorSpec):
            raise ValueError(f"{function}: {name} is {value!r}: expected a Tensor")
    for name, value in options.items():
        if isinstance(value, tuple | list):
            raise ValueError(f"{function}: {name} must be a number, a bool or text")
    return Call(function, tensors, options)
