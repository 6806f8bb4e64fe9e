"""Foresees what will become of a model's logits, by rehearsing a call on a hollow copy.

The copy has stand-ins for its backbones and no values in its weights, so this is quick, and works
on a model that is sharded or on the meta device. Only a real call is proof: see `deferred`.
"""

import inspect
import itertools
import textwrap
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from .call import Call, Wishes
from .heads import Site, decoder_config, is_backbone, sites

_TOKENS = 4


class Transform(NamedTuple):
    """Only for models that release 9b6b733 pickled."""

    logit_scale: float = 1.0
    softcap: float | None = None


class Findings(NamedTuple):
    site: Site
    obstacle: str | None = None  # why the model needs real logits
    takes_our_loss: bool = True  # and so the options
    uses_loss_function: bool = False
    doubt: str | None = None  # why the rehearsal failed, which leaves all of the above open


class _Outputs(BaseModelOutput):
    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)


class _Backbone:
    def __init__(self, module: Any, hidden: Tensor) -> None:
        self._module, self._hidden = module, hidden

    def _hollowed(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return _Backbone(value, self._hidden)
        return _without_values(value) if isinstance(value, Tensor) else value

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if not inspect.ismethod(value):
            return self._hollowed(value)
        if not name.startswith("get_"):
            raise NotImplementedError(f"{name} would run the backbone")
        return lambda: self._hollowed(value())

    def __getitem__(self, index: Any) -> Any:
        return self._hollowed(self._module[index])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _Outputs(self._hidden) if is_backbone(self._module) else self._hidden


def _without_values(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="meta")


def _hollow(module: Any, path: tuple[str, ...] | None, hidden: Tensor) -> Any:
    """`path` leads to the head, and is None for a module that is not on the way."""
    if path is None and (is_backbone(module) or isinstance(module, nn.Embedding)):
        return _Backbone(module, hidden)
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    vars(copy).pop("forward", None)
    nn.Module.__init__(copy)  # which forgets the hooks, submodules, parameters and buffers
    copy.training = True
    members = set(dir(module)) - set(dir(type(module))) - vars(module).keys()
    for name in dict.fromkeys([*dict(module.named_children()), *members]):
        value = getattr(module, name)
        if isinstance(value, nn.Module):
            onward = path[1:] if path is not None and path[:1] in ((), (name,)) else None
            value = _hollow(value, onward, hidden)
        elif isinstance(value, Tensor):
            value = nn.Parameter(_without_values(value), requires_grad=False)
        setattr(copy, name, value)
    return copy


class _Rehearsal(Call):
    def _measured(self, loss: Any, target: Tensor, options: Any, device: Any = None) -> Tensor:
        shape = target.shape if options.get("reduction") == "none" else ()
        return torch.empty(shape, device="meta")


def _rehearse(model: Any, site: Site, options: Any, width: int, defers: bool) -> Call:
    hidden, labels = torch.empty(1, _TOKENS, width, device="meta"), torch.arange(_TOKENS)[None]
    copy, forward = _hollow(model, site.path, hidden), type(model).forward
    # A router's loss is added to ours, and needs no logits.
    known = {"input_ids": labels.clone(), "labels": labels, "output_router_logits": False}
    inputs = {
        name: known.get(name, hidden)
        for name, p in list(inspect.signature(forward).parameters.items())[1:]
        if name in known or (p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)
    }
    call = _Rehearsal(options, Wishes(), defers, uses_loss_function=False)
    call.follows_values = defers
    call.run(copy, site, labels, lambda: forward(copy, **inputs))
    return call


def _widths(model: Any, site: Site) -> list[int]:
    """Only the backbone knows how wide its output is. These are the widths of what may follow."""
    *_, head = modules = site.modules(model)
    later = [head, *(module for module in modules[1:-1] if not is_backbone(module))]
    widths = [getattr(inner, "in_features", None) for module in later for inner in module.modules()]
    widths.append(getattr(decoder_config(model), "hidden_size", None))
    return list(dict.fromkeys(filter(None, widths))) or [1]


def _probe_site(model: Any, site: Site, options: dict[str, Any]) -> Findings:
    errors: list[str] = []
    for width, defers in itertools.product(_widths(model, site), (True, False)):
        try:
            with torch.enable_grad(), torch.device("cpu"), torch.random.fork_rng([]):
                call = _rehearse(model, site, options, width, defers)
        except Exception as error:
            errors.append(textwrap.shorten(f"{type(error).__name__}: {error}", 200))
        else:
            obstacle = call.reason if defers else f"the model fails without logits ({errors[-1]})"
            return Findings(site, obstacle, call.took_loss, call.used_loss_function)
    if isinstance(site.modules(model)[-1], nn.ModuleList):
        return Findings(site, "it has a list of heads", takes_our_loss=False)
    return Findings(site, doubt=errors[0])


def probe(model: Any, options: dict[str, Any]) -> Findings:
    """Of the first site that fuses; or else of the first that may lead to our loss."""
    found = []
    for site in sites(model):
        found.append(_probe_site(model, site, options))
        if found[-1].obstacle is None and found[-1].doubt is None:
            return found[-1]
    return next((findings for findings in found if findings.takes_our_loss), found[0])
