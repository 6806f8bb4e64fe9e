"""What a patched model carries: its options, and what its calls have shown so far."""

import inspect
import warnings
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .._torch import not_compiled, wrapped_module
from . import heads
from .per_thread import lookup
from .probe import Findings, probe

ATTRIBUTE = "_fusestep_patch"


class Patch:
    def __init__(
        self, options: dict[str, Any], strict: bool = False, on_purpose: bool = True
    ) -> None:
        self.options = options
        self.strict = strict
        self.on_purpose = on_purpose  # False if a trainer has patched the model by itself.
        self.hooks: list[Any] = []  # their handles
        self.findings: Findings | None = None
        self.has_trained = False
        self.shortfall: str | None = None  # why the last training call was not fused
        self.warned_of_fallback = self.warned_of_bypass = False

    def __getstate__(self) -> dict[str, Any]:
        """The rest is found again, so that a pickle does not depend on how it is held."""
        return {name: getattr(self, name) for name in ("options", "strict", "on_purpose", "hooks")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of 0.1 have only the options. Those of 0.2 and 0.3 have one hook, or none.
        strict = state.get("strict", False)
        on_purpose = state.get("on_purpose", True)
        Patch.__init__(self, state["options"], strict, on_purpose)
        self.hooks = state.get("hooks", [state["watch"]] if state.get("watch") else [])

    def findings_for(self, model: Any) -> Findings:
        _rehearse_once(model)
        assert self.findings is not None
        return self.findings

    def note_training_call(self, shortfall: str | None) -> None:
        self.has_trained = True
        self.shortfall = shortfall

    def notice_bypass(self, backbone: nn.Module, arguments: Any) -> None:
        if backbone.training and torch.is_grad_enabled() and not lookup(self, "is_running"):
            self.report_bypass(
                "the model's backbone is being trained without its head. If one of TRL's trainers "
                "does that, use fusestep.hf.patch_trl()"
            )

    def report_bypass(self, reason: str) -> None:
        """For a training call that does not use the model's own loss."""
        self.note_training_call(reason)
        if self.strict:
            self.report_fallback(reason)
        self.report_idle_options(reason)

    def report_idle_options(self, reason: str) -> None:
        if self.options and not self.warned_of_bypass:
            self.warned_of_bypass = True
            _warn(f"the options {sorted(self.options)} of hf.patch have no effect, since {reason}")

    def report_fallback(self, reason: str) -> None:
        if self.strict:
            raise RuntimeError(f"fusestep cannot fuse this model, and strict is set: {reason}")
        if not self.warned_of_fallback:
            self.warned_of_fallback = True
            _warn(f"{reason}, so the loss is computed from real logits")


@not_compiled
def _warn(message: str) -> None:
    warnings.warn(f"fusestep: {message}", stacklevel=2)


# Before torch 2.13 a module is no constant, but a patched model's graph has other breaks there.
_untraced = torch.compiler.assume_constant_result if torch.__version__ >= "2.13" else not_compiled


@_untraced
def _rehearse_once(model: Any) -> None:
    """A copy has no findings yet. torch.compile runs this as it is."""
    patch = vars(model)[ATTRIBUTE]
    if patch.findings is None:
        patch.findings = probe(model, patch.options)


def unwrapped(model: Any) -> Any:
    """The transformers model inside a peft, DDP or compiled wrapper, if there is one."""
    while model is not None and not isinstance(model, PreTrainedModel):
        if hasattr(type(model), "get_base_model"):
            model = model.get_base_model()
        else:
            model = wrapped_module(model) if isinstance(model, nn.Module) else None
    return model


def language_model(model: Any) -> Any:
    """Unwrapped; or None unless it takes labels, and has a vocabulary head."""
    lm = unwrapped(model)
    takes_labels = lm is not None and "labels" in inspect.signature(type(lm).forward).parameters
    return lm if takes_labels and heads.sites(lm) else None


def required_language_model(model: Any) -> Any:
    lm = language_model(model)
    if lm is None:
        raise TypeError(
            f"model is a {type(model).__name__}: expected a transformers model that takes labels "
            "and has a vocabulary head"
        )
    return lm


def patch_of(model: Any) -> Patch | None:
    lm = unwrapped(model)
    return None if lm is None else vars(lm).get(ATTRIBUTE)
