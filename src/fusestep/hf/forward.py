"""The forward of a patched model, which decides for each call whether to defer the logits."""

import inspect
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import heads
from .bound_forward import is_wrapped
from .call import Call, CallOptions, loss_of
from .patch_state import ATTRIBUTE, Patch, patch_of
from .per_thread import bound, lookup
from .probe import Findings

_WITHOUT_LABELS = (
    "the model is being trained without labels, so a loss outside it gets whole logits. If that is "
    "transformers' Trainer with label_smoothing_factor, use fusestep.hf.Trainer"
)
_UNDER_TRL = "TRL computes its own loss: use fusestep.hf.patch_trl()"
_IN_EVALUATION_MODE = (
    "the model is being trained in evaluation mode, where it builds its logits: call "
    "model.train(), or use fusestep.hf.loss_only(model)"
)
REPLACED = (
    "something has replaced the model's forward since it was patched. If that is Liger-Kernel, "
    "turn its loss off: liger_kernel_config={'fused_linear_cross_entropy': False}. Or else call "
    "fusestep.hf.patch again"
)


def require_our_forward(model: Any, arguments: Any = ()) -> None:
    """Also a forward pre-hook. Without our forward, the loss's options would vanish in silence."""
    if not torch.compiler.is_compiling() and not is_wrapped(model, patched_forward):
        raise RuntimeError(f"fusestep: {REPLACED}")


def call_options_of(model: Any) -> CallOptions:
    return lookup(patch_of(model), "call_options", CallOptions())


def with_call_options(model: Any, **changes: Any) -> AbstractContextManager[None]:
    """For this thread's calls of a patched model inside the block. Any other model ignores it."""
    return bound(patch_of(model), "call_options", call_options_of(model)._replace(**changes))


def obstacle(model: Any, findings: Findings) -> str | None:
    """Asked at every call, since a hook may be added after the patch."""
    return heads.obstacle(findings.site.modules(model)) or findings.obstacle


def patched_forward(model: Any, previous: Any, /, *args: Any, **kwargs: Any) -> Any:
    forward = partial(previous or partial(type(model).forward, model), *args, **kwargs)
    patch = vars(model).get(ATTRIBUTE)
    if patch is None or lookup(patch, "is_running"):  # it is inside another of ours
        return forward()
    labels = _labels_of(model, args, kwargs)
    under_trl = kwargs.get("fused_lm_head")
    with bound(patch, "is_running", True):
        if labels is not None and not under_trl:
            has_count = kwargs.get("num_items_in_batch") is not None
            return _with_our_loss(model, patch, forward, labels, has_count)
        if model.training and torch.is_grad_enabled():
            patch.report_bypass(_UNDER_TRL if under_trl else _WITHOUT_LABELS)
        return forward()


def _labels_of(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    labels = kwargs.get("labels")
    if labels is None and len(args) > 1:
        labels = (
            inspect.signature(type(model).forward)
            .bind_partial(model, *args)
            .arguments.get("labels")
        )
    if labels is not None and kwargs.get("shift_labels") is not None:
        return kwargs["shift_labels"]
    return labels


def _with_our_loss(model: Any, patch: Patch, forward: Any, labels: Tensor, has_count: bool) -> Any:
    findings = patch.findings_for(model)
    wanted = lookup(patch, "call_options", CallOptions())
    tries = model.training or wanted.loss_only
    reason = obstacle(model, findings) if tries else None
    if tries and not reason and not patch.on_purpose and wanted.reader is not None:
        reason = f"{wanted.reader} (if it does not, call fusestep.hf.patch yourself)"
    if tries and not reason and torch.compiler.is_compiling() and not findings.ignores_their_type:
        reason = "the model may ask whether its logits are a tensor, and compiled they are not"
    if reason:
        patch.note_training_call(reason)
        patch.report_fallback(reason)

    call = Call(patch.options, wanted, tries and not reason, findings.uses_loss_function)
    call.has_count = has_count
    outputs = call.run(model, findings.site, labels, forward)
    if call.needs_our_loss and not call.losses:
        raise RuntimeError(
            f"fusestep: {type(model).__name__} computes its loss in its own way, or in a "
            "checkpoint, so hf.patch can neither apply options to it nor count its tokens"
        )
    if call.defers:
        patch.note_training_call(call.reason)
        if call.reason is not None:
            patch.report_fallback(call.reason)
    elif not tries and torch.is_grad_enabled():
        _notice_training(patch, loss_of(outputs))
    return outputs


def _notice_training(patch: Patch, loss: Any) -> None:
    """Only a backward pass shows that a call in evaluation mode was for training."""

    def notice(_: Tensor) -> None:
        patch.note_training_call(_IN_EVALUATION_MODE)
        if patch.strict:
            patch.report_fallback(_IN_EVALUATION_MODE)

    if torch.compiler.is_compiling():  # a compiled backward cannot run it
        patch.note_training_call(_IN_EVALUATION_MODE)
    elif isinstance(loss, Tensor) and loss.requires_grad:
        loss.register_hook(notice)
