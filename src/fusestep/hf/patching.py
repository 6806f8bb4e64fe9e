"""`patch`, `unpatch`, `status` and `count_tokens`.

The model's own forward runs unchanged. For the length of one call with labels, its head gives
`deferred.Logits`, which reach the loss without having been computed.
"""

import inspect
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .._torch import not_compiled, wrapped_module
from ..loss import linear_cross_entropy
from . import heads
from .bound_forward import unwrap_forward, wrap_forward
from .call import GEMM_OPTIONS, Call, TokenCounts, Wishes
from .probe import Findings, probe

LOSS_OPTIONS = (
    "weight",
    "ignore_index",
    "label_smoothing",
    "logit_scale",
    "softcap",
    "z_loss",
    *GEMM_OPTIONS,
)
_ATTRIBUTE = "_fusestep_patch"


@dataclass(frozen=True)
class Status:
    """It is true if the model is fused.

    Attributes:
        fused: Whether a training call goes without logits. None: only a first call can tell.
        reason: Why not, or why it cannot be told.
    """

    fused: bool | None
    reason: str | None = None

    def __bool__(self) -> bool:
        return bool(self.fused)


@dataclass
class _Patch:
    """Pickles of release 9b6b733 have only the first two fields."""

    options: dict[str, Any]
    warned: bool = False
    findings: Findings | None = None
    strict: bool = False
    wishes: Wishes = Wishes()  # noqa: RUF009
    has_run: bool = False
    shortfall: str | None = None  # of the last call that tried to fuse
    computing_loss: bool = False
    watch: Any = None  # the handle of the hook that calls `notice_bypass`, until that has warned

    def notice_bypass(self, backbone: nn.Module, arguments: Any) -> None:
        if backbone.training and torch.is_grad_enabled() and not self.computing_loss:
            self.report_bypass()

    @not_compiled
    def report_bypass(self) -> None:
        lost = f"the options {sorted(self.options)} of hf.patch have no effect"
        message = (
            "fusestep: this model is being trained without its own loss, so "
            f"{lost if self.options else 'it is not fused'}. TRL's trainers compute their own: "
            "for those, use hf.patch_trl()"
        )
        if self.strict:
            raise RuntimeError(message)
        self.stop_watching()
        warnings.warn(message, stacklevel=2)

    def stop_watching(self) -> None:
        if self.watch is not None:
            self.watch.remove()
            self.watch = None

    @not_compiled
    def report_fallback(self, reason: str) -> None:
        if self.strict:
            raise RuntimeError(f"fusestep cannot fuse this model, and strict is set: {reason}")
        if not self.warned:
            self.warned = True
            message = f"fusestep: {reason}, so the loss is computed from real logits"
            warnings.warn(message, stacklevel=2)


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


def patch_of(model: Any) -> _Patch | None:
    lm = unwrapped(model)
    return None if lm is None else vars(lm).get(_ATTRIBUTE)


def patch(model: Any, *, strict: bool = False, **loss_options: Any) -> Any:
    """Make a transformers model compute its training loss without building the logits.

    In training mode, a call with labels then returns `logits=None`; other calls get real logits.
    Patching again replaces the options.

    Args:
        model: Any with a vocabulary head, perhaps inside a peft or DDP wrapper. It is changed in
            place, and returned.
        strict: Raise, here or in a call, instead of warning that real logits are needed.
        **loss_options: Of `linear_cross_entropy`: `weight`, `ignore_index`, `label_smoothing`,
            `z_loss`, `max_scratch_bytes`, `gemm_dtype`; and `logit_scale` and `softcap`, applied
            after the model's own.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1))
        >>> tokens = torch.arange(8)[None]
        >>> outputs = patch(model)(tokens, labels=tokens)
        >>> outputs.loss.shape, outputs.logits
        (torch.Size([]), None)
    """
    lm = language_model(model)
    if lm is None:
        raise TypeError(
            f"model is a {type(model).__name__}: expected a transformers model that takes labels "
            "and has a vocabulary head"
        )
    if unknown := loss_options.keys() - set(LOSS_OPTIONS):
        raise TypeError(f"patch got the options {sorted(unknown)}: expected some of {LOSS_OPTIONS}")
    blank = torch.zeros(1, 1, device="cpu")
    scalars = {k: v for k, v in loss_options.items() if k not in ("weight", "max_scratch_bytes")}
    linear_cross_entropy(blank[:0], blank, blank[0, :0].long(), **scalars)  # checks their values

    findings = probe(lm, loss_options)
    state = _Patch(loss_options, findings=findings, strict=strict)
    if not findings.takes_our_loss:
        problem = f"{type(lm).__name__} computes its loss in its own way: {findings.obstacle}"
        if loss_options:
            raise ValueError(f"{problem}. So the options {sorted(loss_options)} cannot be applied")
        state.report_fallback(problem)
    elif strict and (reason := _obstacle(lm, findings)):
        state.report_fallback(reason)
    _forget(lm)
    vars(lm)[_ATTRIBUTE] = state
    if (loss_options or strict) and lm.base_model is not lm:
        state.watch = lm.base_model.register_forward_pre_hook(state.notice_bypass)
    wrap_forward(lm, _forward)
    return model


def _forget(lm: Any) -> None:
    if (state := vars(lm).pop(_ATTRIBUTE, None)) is not None:
        state.stop_watching()


def unpatch(model: Any) -> Any:
    """Undo `patch`. A model that is not patched is left alone.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1))
        >>> tokens = torch.arange(8)[None]
        >>> unpatch(patch(model))(tokens, labels=tokens).logits.shape
        torch.Size([1, 8, 99])
    """
    if (lm := unwrapped(model)) is not None:
        _forget(lm)
        unwrap_forward(lm, _forward)
    return model


def status(model: Any) -> Status:
    """Whether a model trains without logits and, if not, why.

    It goes by the last training call; or, before the first, by a rehearsal without weights.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1))
        >>> status(model)
        Status(fused=False, reason='the model is not patched')
        >>> status(patch(model))
        Status(fused=True, reason=None)
    """
    lm, state = unwrapped(model), patch_of(model)
    if state is None:
        why = "is not patched" if language_model(model) else "takes no labels for a vocabulary head"
        return Status(False, f"the model {why}")
    findings = _findings(lm, state)
    if reason := _obstacle(lm, findings) or state.shortfall:
        return Status(False, reason)
    if not state.has_run:  # an adapter may have come since the patch
        findings = probe(lm, state.options)
        if findings.doubt:
            return Status(None, f"it has not been called, and a rehearsal gave {findings.doubt}")
    return Status(findings.obstacle is None, findings.obstacle)


@contextmanager
def wishing(model: Any, **wishes: Any) -> Iterator[None]:
    """For the calls of a patched model inside the block. Any other model is left alone."""
    state = patch_of(model) or _Patch({})
    with heads.overridden(state, "wishes", state.wishes._replace(**wishes)):
        yield


def counting(model: Any, counts: TokenCounts | None) -> AbstractContextManager[None]:
    """Adds to these counts too, beside any that the model is already keeping."""
    if counts is None or (state := patch_of(model)) is None:
        return nullcontext()
    return wishing(model, counts=(*state.wishes.counts, counts))


@contextmanager
def count_tokens(model: Any) -> Iterator[TokenCounts]:
    """Count the labels that a patched model predicts rightly, over the calls inside the block.

    It gives an object with `correct`, `total` and `accuracy`. No logits are built for it.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1))
        >>> tokens = torch.arange(8)[None]
        >>> with count_tokens(patch(model)) as counts:
        ...     outputs = model(tokens, labels=tokens)
        >>> int(counts.total)  # nothing predicts the first token
        7
    """
    if patch_of(model) is None:
        raise ValueError("the model is not patched: call fusestep.hf.patch(model) first")
    counts = TokenCounts()
    with counting(model, counts):
        yield counts


def _findings(model: Any, state: _Patch) -> Findings:
    if state.findings is None:
        state.findings = not_compiled(probe)(model, state.options)
    return state.findings


def _is_under_early_trl(model: Any) -> bool:
    """TRL's trainers tag their model. Later ones have a head of their own, and do not come here."""
    utils = sys.modules.get("trl.trainer.utils")
    early = utils is not None and not hasattr(utils, "add_fused_lm_head")
    return early and "sft" in (getattr(model, "model_tags", None) or ())


def _obstacle(model: Any, findings: Findings) -> str | None:
    """Asked at every call, since a hook may be added after the patch."""
    if _is_under_early_trl(model):
        return "this version of TRL's SFTTrainer reads the logits for its metrics (1.17 does not)"
    return findings.obstacle or heads.obstacle(findings.site.modules(model))


def _forward(model: Any, previous: Any, /, *args: Any, **kwargs: Any) -> Any:
    forward = partial(previous or partial(type(model).forward, model), *args, **kwargs)
    state: Any = vars(model).get(_ATTRIBUTE)
    if state is None or state.computing_loss:  # it is inside another of ours
        return forward()
    labels, wishes = kwargs.get("labels"), state.wishes
    if labels is None and len(args) > 1:
        labels = inspect.signature(type(model).forward).bind(model, *args).arguments.get("labels")
    if wishes.smoothed is not None:
        labels = wishes.smoothed.labels
    elif labels is not None and kwargs.get("shift_labels") is not None:
        labels = kwargs["shift_labels"]
    if labels is None or kwargs.get("fused_lm_head"):  # which asks for TRL's own head
        return forward()

    findings, defers = _findings(model, state), model.training or wishes.loss_only
    if defers and (reason := _obstacle(model, findings)):
        state.report_fallback(reason)
        defers = False
    call = Call(state.options, wishes, defers, findings.uses_loss_function)
    with heads.overridden(state, "computing_loss", True):
        outputs = call.run(model, findings.site, labels, forward)
    if call.needs_our_loss and not call.took_loss:
        raise RuntimeError(
            f"fusestep: {type(model).__name__} computes its loss in its own way, so hf.patch can "
            "neither apply options to it nor count its tokens"
        )
    if defers:
        state.has_run, state.shortfall = True, call.reason
        if call.reason is not None:
            state.report_fallback(call.reason)
    return outputs
