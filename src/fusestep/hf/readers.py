"""Code that runs after a model's forward, and so may read its logits."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .._torch import module_hooks, wrapped_module

# Their wrappers and hooks only pass a model's outputs on.
_PASSING_ON = ("torch.", "peft.", "accelerate.", "deepspeed.", "transformers.")


def _is_known(thing: Any) -> bool:
    return getattr(thing, "__module__", "").startswith(_PASSING_ON)


def _from_outside_in(model: Any) -> Iterator[nn.Module]:
    while model is not None:
        yield model
        if isinstance(model, PreTrainedModel):
            return
        is_peft = hasattr(type(model), "get_base_model")
        model = model.get_base_model() if is_peft else wrapped_module(model)


def reader_around(model: Any) -> str | None:
    """Of the wrappers and hooks between a transformers model and whoever calls this."""
    for module in _from_outside_in(model):
        name = type(module).__name__
        if not all(map(_is_known, module_hooks(module))):
            return f"a hook on the {name} may read the logits"
        if isinstance(module, PreTrainedModel):
            return None
        if not _is_known(type(module).forward):
            return f"the {name} around the model may read the logits"
        if hasattr(type(module), "get_base_model"):
            config: Any = module.active_peft_config
            if config.peft_type == "CPT":
                return "PEFT's CPT computes its loss from the logits"
    return None
