"""Foresees what will become of a model's logits, by rehearsing a call on a hollow copy.

The copy has stand-ins for its backbones and no values in its weights, so this is quick, and works
on a model that is sharded or on the meta device. Only a real call is proof: see `deferred`.
"""

import contextlib
import inspect
import itertools
import textwrap
from copy import copy as shallow_copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_outputs import BaseModelOutput

from .._torch import MODULE_CALL
from .call import Call, CallOptions
from .heads import Site, decoder_config, is_backbone, sites
from .host_labels import HostLabels

_TOKENS = 4


class Transform(NamedTuple):
    """Only for models that 0.1 pickled."""

    logit_scale: float = 1.0
    softcap: float | None = None


class Findings(NamedTuple):
    site: Site
    obstacle: str | None = None  # why the model needs real logits
    takes_our_loss: bool = True  # and so the options
    uses_loss_function: bool = False
    doubt: str | None = None  # why the rehearsal failed, which leaves all of the above open
    # Under torch.compile the model gets logits that are no tensor. Whether it then acts the same.
    ignores_their_type: bool = False
    shifts_labels: bool = False  # whether its `loss_function` does
    has_softcap: bool = False


class _Outputs(BaseModelOutput):
    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)


class _Backbone:
    def __init__(self, module: Any, hidden: Tensor) -> None:
        self._module = module
        self._hidden = hidden

    def _hollowed(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return _Backbone(value, self._hidden)
        return _without_values(value) if isinstance(value, Tensor) else _own_copy(value)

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
    shape = getattr(tensor, "ds_shape", tensor.shape)  # ZeRO-3 leaves a parameter empty.
    return torch.empty(shape, dtype=dtype, device="meta")


def _own_copy(value: Any) -> Any:
    """Of what a forward could change in place, so that the real model's stays as it is."""
    if isinstance(value, Tensor):
        is_number = type(value) is Tensor and value.numel() == 1 and not value.is_meta
        return value.detach().to("cpu", copy=True) if is_number else _without_values(value)
    if not isinstance(value, dict | list | set):
        return tuple(map(_own_copy, value)) if type(value) is tuple else value
    container = shallow_copy(value)
    if not isinstance(container, set):
        for key in range(len(container)) if isinstance(container, list) else list(container):
            container[key] = _own_copy(container[key])
    return container


def _hollow(module: Any, path: tuple[str, ...] | None, hidden: Tensor) -> Any:
    """`path` leads to the head, and is None for a module that is not on the way."""
    if path is None and (is_backbone(module) or isinstance(module, nn.Embedding)):
        return _Backbone(module, hidden)
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    for overridden in ("forward", MODULE_CALL):
        vars(copy).pop(overridden, None)
    nn.Module.__init__(copy)  # which forgets the hooks, submodules, parameters and buffers
    vars(copy).update({name: _own_copy(value) for name, value in vars(copy).items()})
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


class _Notes(TorchFunctionMode):
    """Records each operation on a loss: its name, and the arguments that are numbers."""

    def __init__(self, steps: list[Any]) -> None:
        super().__init__()
        self.steps = steps
        self.losses: list[Tensor] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(argument is loss for argument in args for loss in self.losses):
            numbers = [argument for argument in args if isinstance(argument, int | float)]
            self.steps.append((function.__name__, numbers))
            if isinstance(result, Tensor):
                self.losses.append(result)
        return result


class _Rehearsal(Call):
    """It notes each step from the head to the final loss."""

    def __init__(self, options: dict[str, Any], defers: bool, as_tensors: bool) -> None:
        super().__init__(options, CallOptions(), defers, uses_loss_function=False)
        self.follows_values = defers
        self.as_tensors = as_tensors
        self.steps: list[Any] = []
        self.notes = _Notes(self.steps)
        self.shifts_labels = self.has_softcap = False

    def _on_their_way(self, labels: Tensor) -> HostLabels:
        return HostLabels(labels, labels.clone)

    def defer(self, product: Any, compute: Any) -> Any:
        self.has_softcap |= product is not None and product.cap is not None
        self.steps.append(product and (product.shape, product.transform(), product.bias is None))
        return super().defer(product, compute)

    def cross_entropy(self, logits: Any, target: Tensor, **own: Any) -> Tensor:
        self.steps.append({name: value for name, value in own.items() if name != "weight"})
        known = self.labels.on_host(target)
        if self.used_loss_function and not known.is_meta:  # The labels count up from 0.
            self.shifts_labels = known.reshape(-1)[0].item() == 1
        self.notes.losses.append(super().cross_entropy(logits, target, **own))
        return self.notes.losses[-1]

    def _measured(self, loss: Any, target: Tensor, options: Any, device: Any) -> Tensor:
        shape = target.shape if options.get("reduction") == "none" else ()
        return torch.empty(shape, device="meta")


def _rehearse(
    model: Any, site: Site, options: Any, width: int, defers: bool, as_tensors: bool = True
) -> _Rehearsal:
    hidden = torch.empty(1, _TOKENS, width, device="meta")
    labels = torch.arange(_TOKENS)[None]
    copy = _hollow(model, site.path, hidden)
    forward = type(model).forward
    # A router's loss is added to ours, and needs no logits.
    known = {"input_ids": labels.clone(), "labels": labels, "output_router_logits": False}
    inputs = {
        name: known.get(name, hidden)
        for name, p in list(inspect.signature(forward).parameters.items())[1:]
        if name in known or (p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)
    }
    with torch.enable_grad(), torch.device("cpu"), torch.random.fork_rng([]):
        call = _Rehearsal(options, defers, as_tensors)
        with call.notes:
            call.run(copy, site, labels, lambda: forward(copy, **inputs))
    return call


def _widths(model: Any, site: Site) -> list[int]:
    """Only the backbone knows how wide its output is. These are the widths of what may follow."""
    modules = site.modules(model)
    head = modules[-1]
    later = [head, *(module for module in modules[1:-1] if not is_backbone(module))]
    widths = [getattr(inner, "in_features", None) for module in later for inner in module.modules()]
    widths.append(getattr(decoder_config(model), "hidden_size", None))
    return list(dict.fromkeys(filter(None, widths))) or [1]


def _probe_site(model: Any, site: Site, options: dict[str, Any]) -> Findings:
    errors: list[str] = []
    for width, defers in itertools.product(_widths(model, site), (True, False)):
        try:
            call = _rehearse(model, site, options, width, defers)
        except Exception as error:
            errors.append(textwrap.shorten(f"{type(error).__name__}: {error}", 200))
        else:
            obstacle = call.reason if defers else f"the model fails without logits ({errors[-1]})"
            findings = Findings(site, obstacle, bool(call.losses), call.used_loss_function)
            findings = findings._replace(
                shifts_labels=call.shifts_labels, has_softcap=call.has_softcap
            )
            with contextlib.suppress(Exception):
                steps = _rehearse(model, site, options, width, defers, as_tensors=False).steps
                findings = findings._replace(ignores_their_type=steps == call.steps)
            return findings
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
