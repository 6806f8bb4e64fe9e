"""`patch`, `unpatch`, `status`, `loss_only` and `count_tokens`.

The model's own forward runs unchanged. For the length of one call with labels, its head gives
`deferred.Logits`, which reach the loss without having been computed.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ..loss.calls.arguments import loss_spec
from ..loss.head import check_gemm_options
from .bound_forward import is_wrapped, notice_copy, unwrap_forward, wrap_forward
from .call import GEMM_OPTIONS, TokenCounts
from .forward import (
    REPLACED,
    call_options_of,
    obstacle,
    patched_forward,
    require_our_forward,
    with_call_options,
)
from .patch_state import (
    ATTRIBUTE,
    Patch,
    language_model,
    patch_of,
    required_language_model,
    unwrapped,
)
from .probe import probe

# Models that 0.1 and 0.2 pickled name them so.
_Patch = Patch
_forward = patched_forward

LOSS_OPTIONS = (
    "weight",
    "ignore_index",
    "label_smoothing",
    "logit_scale",
    "softcap",
    "z_loss",
    *GEMM_OPTIONS,
)


@dataclass(frozen=True)
class Status:
    """What `status` finds. In a condition, it is true if the model is fused.

    Attributes:
        fused: Whether a training call goes without logits. None: only a first call can tell.
        reason: Why not, or why it cannot be told.
    """

    fused: bool | None
    reason: str | None = None

    def __bool__(self) -> bool:
        return bool(self.fused)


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

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1))
        >>> tokens = torch.arange(8)[None]
        >>> outputs = patch(model)(tokens, labels=tokens)
        >>> outputs.loss.shape, outputs.logits
        (torch.Size([]), None)
    """
    return patched(model, Patch(loss_options, strict))


def patched(model: Any, state: Patch) -> Any:
    lm = required_language_model(model)
    loss_options = state.options
    if unknown := loss_options.keys() - set(LOSS_OPTIONS):
        raise TypeError(f"patch got the options {sorted(unknown)}: expected some of {LOSS_OPTIONS}")
    _check_values(**loss_options)

    findings = probe(lm, loss_options)
    state.findings = findings
    if not findings.takes_our_loss:
        problem = f"{type(lm).__name__} computes its loss in its own way: {obstacle(lm, findings)}"
        if loss_options:
            raise ValueError(f"{problem}. So the options {sorted(loss_options)} cannot be applied")
        state.report_fallback(problem)
    elif state.strict and (reason := obstacle(lm, findings)):
        state.report_fallback(reason)
    _forget(lm)
    vars(lm)[ATTRIBUTE] = state
    state.hooks.append(lm.register_forward_pre_hook(notice_copy))
    if loss_options or state.strict:
        state.hooks.append(lm.register_forward_pre_hook(require_our_forward))
        if lm.base_model is not lm:
            state.hooks.append(lm.base_model.register_forward_pre_hook(state.notice_bypass))
    wrap_forward(lm, patched_forward)
    return model


def _check_values(
    weight: Any = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    max_scratch_bytes: int | None = None,
    gemm_dtype: torch.dtype | None = None,
) -> None:
    """Now, and not at the first call. Only that can tell whether the weight fits."""
    ignored = -100 if ignore_index is None else ignore_index
    loss_spec(-1, ignored, "mean", label_smoothing, logit_scale, softcap, z_loss)
    check_gemm_options(max_scratch_bytes, gemm_dtype)


def _forget(lm: Any) -> None:
    if (state := vars(lm).pop(ATTRIBUTE, None)) is not None:
        for hook in state.hooks:
            hook.remove()


def unpatch(model: Any) -> Any:
    """Undo `patch`. A model that is not patched is left alone.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1))
        >>> tokens = torch.arange(8)[None]
        >>> unpatch(patch(model))(tokens, labels=tokens).logits.shape
        torch.Size([1, 8, 99])
    """
    if (lm := unwrapped(model)) is not None:
        _forget(lm)
        unwrap_forward(lm, patched_forward)
    return model


def status(model: Any) -> Status:
    """Whether a model trains without logits and, if not, why.

    It goes by the last training call; or, before the first, by a rehearsal without weights.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1))
        >>> status(model)
        Status(fused=False, reason='the model is not patched')
        >>> status(patch(model))
        Status(fused=True, reason=None)
    """
    lm = unwrapped(model)
    state = patch_of(model)
    if state is None:
        why = "is not patched" if language_model(model) else "takes no labels for a vocabulary head"
        return Status(fused=False, reason=f"the model {why}")
    if not is_wrapped(lm, patched_forward):
        return Status(fused=False, reason=REPLACED)
    findings = state.findings_for(lm)
    reason = obstacle(lm, findings) or state.shortfall
    if reason:
        return Status(fused=False, reason=reason)
    if not state.has_trained:  # an adapter may have come since the patch
        findings = probe(lm, state.options)
        if findings.doubt:
            reason = f"it has not been called, and a rehearsal gave {findings.doubt}"
            return Status(fused=None, reason=reason)
    return Status(findings.obstacle is None, findings.obstacle)


def _require_patched(model: Any) -> None:
    if patch_of(model) is None:
        raise ValueError("the model is not patched: call fusestep.hf.patch(model) first")


@contextmanager
def loss_only(model: Any) -> Iterator[None]:
    """Inside the block, a patched model's calls with labels go without logits in any mode.

    Use it to measure a perplexity. It holds for this thread alone.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1))
        >>> tokens = torch.arange(8)[None]
        >>> with torch.no_grad(), loss_only(patch(model).eval()):
        ...     outputs = model(tokens, labels=tokens)
        >>> outputs.loss.shape, outputs.logits
        (torch.Size([]), None)
    """
    _require_patched(model)
    with with_call_options(model, loss_only=True, reader=None):
        yield


def counting(model: Any, counts: TokenCounts | None) -> AbstractContextManager[None]:
    """Adds to these counts too, beside any that the model is already keeping."""
    if counts is None:
        return nullcontext()
    return with_call_options(model, counts=(*call_options_of(model).counts, counts))


@contextmanager
def count_tokens(model: Any) -> Iterator[TokenCounts]:
    """Count the labels that a patched model predicts rightly, in this thread's calls in a block.

    It gives an object with `correct`, `total` and `accuracy`. No logits are built for it.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1))
        >>> tokens = torch.arange(8)[None]
        >>> with count_tokens(patch(model)) as counts:
        ...     outputs = model(tokens, labels=tokens)
        >>> int(counts.total)  # nothing predicts the first token
        7
    """
    _require_patched(model)
    counts = TokenCounts()
    with counting(model, counts):
        yield counts
