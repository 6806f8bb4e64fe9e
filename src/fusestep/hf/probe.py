"""Finds out what a model does between its head and its loss, by running that part on known logits.

Config names mislead: one family multiplies by its `logit_scale`, another divides, a third ignores
it. The probe runs the model's own forward on a copy with stand-ins for all its modules, so it needs
no weights, and works on a model that is sharded, quantised or on the meta device.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Transform(NamedTuple):
    """softcap * tanh(logit_scale * x / softcap)"""

    logit_scale: float = 1.0
    softcap: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        z = x * self.logit_scale
        return z if self.softcap is None else self.softcap * torch.tanh(z / self.softcap)


class Findings(NamedTuple):
    transform: Transform | None = None  # None: it is not one that the kernels know
    uses_loss_function: bool = True  # or the model computes its loss in its own way


_TINY, _HUGE = 2.0**-20, 2.0**40


class _BackboneOutput:
    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _Backbone:
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden
        self.decoder = self

    def __call__(self, *args: Any, **kwargs: Any) -> _BackboneOutput:
        return _BackboneOutput(self.hidden)


class _Head:
    def __init__(self, logits: Tensor) -> None:
        self.logits, self.calls = logits, 0
        self.weight = logits.new_empty(0)  # some models cast the hidden state to its dtype

    def __call__(self, hidden: Tensor) -> Tensor:
        self.calls += 1
        return self.logits


def _known_logits(classes: int) -> Tensor:
    """Two tokens' worth, of both signs and every size. Each class sees different values."""
    count = 2 * classes
    sizes = torch.logspace(-3, 4, count, dtype=torch.float64, device="cpu")
    sizes[1::2] *= -1
    sizes[:2] = sizes.new_tensor([_TINY, _HUGE])
    return sizes.view(1, 2, classes)


def _fit(x: Tensor, y: Tensor) -> Transform | None:
    if y.shape != x.shape:
        return None
    scale = float(f"{y[0, 0, 0].item() / _TINY:.12g}")
    limit = abs(y.flatten()[1].item())
    transform = Transform(scale, limit if 0 < limit < abs(scale) * _HUGE / 2 else None)
    return transform if torch.allclose(transform(x), y.double(), rtol=1e-6, atol=0) else None


def probe(model: Any, head: nn.Module) -> Findings:
    x = _known_logits(
        getattr(head, "out_features", None) or model.config.get_text_config().vocab_size
    )
    stand_in = _Head(x.clone())
    backbone = _Backbone(x.new_zeros(1, 2, getattr(head, "in_features", 1)))
    labels, marker = torch.tensor([[0, 1]], device="cpu"), x.new_tensor(0.375)
    seen: list[tuple[Tensor, Tensor]] = []

    def record(logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        seen.append((logits, labels))
        return marker.clone()

    # With no parameters or buffers of its own, a model that applies one after the head fails here.
    shell = object.__new__(type(model))
    vars(shell).update(vars(model))
    nn.Module.__init__(shell)
    children = (pair for pair in model.named_modules(remove_duplicate=False) if "." not in pair[0])
    modules = {name: stand_in if m is head else backbone for name, m in children if name}
    vars(shell).update(modules, training=model.training, _loss_function=record)
    forward = type(model).forward
    extras = {"output_router_logits": False}  # that loss is added to ours, and needs no logits
    extras = {k: v for k, v in extras.items() if k in inspect.signature(forward).parameters}
    try:
        with torch.no_grad(), torch.device("cpu"):
            loss = forward(shell, input_ids=labels.clone(), labels=labels.clone(), **extras)[0]
    except Exception:
        return Findings()
    if not seen:
        return Findings(uses_loss_function=False)
    logits, passed_labels = seen[0]
    plain = (
        len(seen) == stand_in.calls == 1
        and torch.equal(stand_in.logits, x)
        and torch.equal(passed_labels, labels)
        and bool(loss == marker)
    )
    return Findings(_fit(x, logits) if plain else None)
