"""Code that runs after a model's forward, and so may read its logits."""

from collections.abc import Iterator
from functools import partial
from inspect import isfunction
from types import MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .._torch import module_hooks, wrapped_module
from .bound_forward import BoundForward, is_ours

# Their wrappers and hooks only pass a model's outputs on.
_PASSING_ON = ("torch.", "peft.", "accelerate.", "deepspeed.", "transformers.")


def _is_known(thing: Any) -> bool:
    """`functools.wraps` gives a function another's `__module__`, but not its globals."""
    module = getattr(thing, "__globals__", {}).get("__name__") or getattr(thing, "__module__", "")
    return module.startswith(_PASSING_ON)


def _from_outside_in(model: Any) -> Iterator[nn.Module]:
    while model is not None:
        yield model
        if isinstance(model, PreTrainedModel):
            return
        if not hasattr(type(model), "get_base_model"):
            model = wrapped_module(model)
            continue
        if model.base_model is not model.get_base_model():
            yield model.base_model  # PEFT's tuner
        model = model.get_base_model()


def _has_unknown_forward(module: nn.Module) -> bool:
    """Of those that were set on this very module. What ours wraps gets no None, and is followed."""
    forward: Any = vars(module).get("forward")
    while forward is not None and not isinstance(forward, BoundForward | nn.Module):
        if isinstance(forward, MethodType):
            forward = forward.__func__
        elif isinstance(forward, partial):
            if not _is_known(forward.func):
                return True
            forward = getattr(forward, "__wrapped__", None)
        elif is_ours(forward):
            return False
        elif _is_known(forward if isfunction(forward) else type(forward)):
            forward = getattr(forward, "__wrapped__", None)
        else:
            return forward is not type(module).forward
    return False


def reader_around(model: Any) -> str | None:
    """Of the wrappers and hooks between a transformers model and whoever calls this."""
    for module in _from_outside_in(model):
        name = type(module).__name__
        if not all(map(_is_known, module_hooks(module))):
            return f"a hook on the {name} may read the logits"
        if _has_unknown_forward(module):
            return f"a function that was put in place of the {name}'s forward may read the logits"
        if isinstance(module, PreTrainedModel):
            return None
        if not _is_known(type(module).forward):
            return f"the {name} around the model may read the logits"
        if hasattr(type(module), "get_base_model"):
            config: Any = module.active_peft_config
            if config.peft_type == "CPT":
                return "PEFT's CPT computes its loss from the logits"
    return None
