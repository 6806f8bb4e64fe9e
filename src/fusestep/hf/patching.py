"""`patch` and `unpatch`.

The model's own forward runs unchanged. For the length of one call with labels, its head computes
the loss instead of the logits, and its `loss_function` hands that loss over. The work must happen
inside the head's forward, because FSDP frees the head's weight when that returns.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from .._kernels.tensors.memory import PLAIN_TYPES
from .._torch import module_hooks, not_compiled, wrapped_module
from ..loss import cross_entropy, linear_cross_entropy
from .host_labels import send_to_host
from .probe import Transform, probe

_GEMM_OPTIONS = ("max_scratch_bytes", "gemm_dtype")
LOSS_OPTIONS = (
    "weight",
    "ignore_index",
    "label_smoothing",
    "logit_scale",
    "softcap",
    "z_loss",
    *_GEMM_OPTIONS,
)
_ATTRIBUTE = "_fusestep_patch"


@dataclass
class _Patch:
    options: dict[str, Any]
    transform: Transform | None  # the model's and the user's together, if the kernels can do that
    fuse_in_eval: bool = False
    warned: bool = False
    computing_loss: bool = False
    watch: Any = None  # the handle of the hook that calls `notice_bypass`, until that has warned

    def notice_bypass(self, backbone: nn.Module, arguments: Any) -> None:
        if backbone.training and torch.is_grad_enabled() and not self.computing_loss:
            self.warn_of_bypass()

    @not_compiled
    def warn_of_bypass(self) -> None:
        if self.watch is not None:
            self.stop_watching()
            warnings.warn(
                "fusestep: this model is being trained without its own loss, so the options "
                f"{sorted(self.options)} of hf.patch have no effect. TRL's trainers "
                "compute their own: for those, use hf.patch_trl()",
                stacklevel=2,
            )

    def stop_watching(self) -> None:
        if self.watch is not None:
            self.watch.remove()
            self.watch = None

    @not_compiled
    def warn_once(self, message: str) -> None:
        if not self.warned:
            self.warned = True
            warnings.warn(f"fusestep: {message}", stacklevel=2)


def causal_lm(model: Any) -> Any:
    """The causal LM inside a peft, DDP or compiled wrapper; None for any other model."""
    while not isinstance(model, PreTrainedModel):
        if hasattr(type(model), "get_base_model"):
            model = model.get_base_model()
        elif isinstance(model, nn.Module) and (inner := wrapped_module(model)) is not None:
            model = inner
        else:
            return None
    by_type = LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss)
    is_causal = (
        vars(model).get("_loss_function", by_type) is ForCausalLMLoss
        and model.can_generate()
        and not model.config.is_encoder_decoder
        and "labels" in inspect.signature(type(model).forward).parameters
        and model.get_output_embeddings() is not None
    )
    return model if is_causal else None


def is_patched(model: Any) -> bool:
    return _ATTRIBUTE in vars(causal_lm(model) or model)


def patch(model: Any, **loss_options: Any) -> Any:
    """Make a transformers causal LM compute its training loss without building the logits.

    In training mode, a call with labels then returns `logits=None`; other calls get real logits.
    Patching again replaces the options.

    Args:
        model: Perhaps inside a peft or DDP wrapper. It is changed in place, and returned.
        **loss_options: Of `linear_cross_entropy`: `weight`, `ignore_index`, `label_smoothing`,
            `z_loss`, `max_scratch_bytes`, `gemm_dtype`; and `logit_scale` and `softcap`, applied
            after the model's own.
    """
    lm = causal_lm(model)
    if lm is None:
        raise TypeError(
            f"model is a {type(model).__name__}: expected a transformers causal language model "
            "with its standard loss_function"
        )
    if unknown := loss_options.keys() - set(LOSS_OPTIONS):
        raise TypeError(f"patch got the options {sorted(unknown)}: expected some of {LOSS_OPTIONS}")
    blank = torch.zeros(1, 1, device="cpu")
    scalars = {k: v for k, v in loss_options.items() if k not in ("weight", "max_scratch_bytes")}
    linear_cross_entropy(blank[:0], blank, blank[0, :0].long(), **scalars)  # checks their values

    findings = probe(lm, lm.get_output_embeddings())
    if not findings.uses_loss_function:
        problem = f"{type(lm).__name__} computes its loss in its own way"
        if loss_options:
            raise ValueError(f"{problem}, so the options {sorted(loss_options)} cannot be applied")
        warnings.warn(f"fusestep: {problem}, and is left as it is", stacklevel=2)
        return model
    _forget(lm)
    state = vars(lm)[_ATTRIBUTE] = _Patch(loss_options, _combined(findings.transform, loss_options))
    if loss_options and lm.base_model is not lm:
        state.watch = lm.base_model.register_forward_pre_hook(state.notice_bypass)
    current = vars(lm).get("forward")
    if getattr(current, "func", None) is not _forward:
        # A partial of the model survives deepcopy and pickle, and peft calls `forward` directly.
        wrapper: Any = functools.partial(_forward, lm, current)
        wrapper.__signature__ = inspect.signature(lm.forward)
        lm.forward = wrapper
    return model


def _forget(lm: Any) -> None:
    if (state := vars(lm).pop(_ATTRIBUTE, None)) is not None:
        state.stop_watching()


def unpatch(model: Any) -> Any:
    """Undo `patch`. A model that is not patched is left alone."""
    attributes = vars(causal_lm(model) or model)
    _forget(causal_lm(model) or model)  # a wrapper that others have since wrapped now does nothing
    if getattr(attributes.get("forward"), "func", None) is _forward:
        previous = attributes.pop("forward").args[1]
        if previous is not None:
            attributes["forward"] = previous
    return model


@contextmanager
def loss_only(model: Any) -> Iterator[None]:
    """Fuse in evaluation too, for a caller that will not look at the logits."""
    state = vars(causal_lm(model) or model).get(_ATTRIBUTE) or _Patch({}, None)
    state.fuse_in_eval = True
    try:
        yield
    finally:
        state.fuse_in_eval = False


def _combined(own: Transform | None, options: dict[str, Any]) -> Transform | None:
    asked = Transform(options.get("logit_scale", 1.0), options.get("softcap"))
    if own is None or asked == Transform():
        return own
    return (
        asked._replace(logit_scale=own.logit_scale * asked.logit_scale)
        if own.softcap is None
        else None
    )


def _is_under_early_trl(model: Any) -> bool:
    """TRL's trainers tag their model. Later ones have a head of their own, and do not come here."""
    utils = sys.modules.get("trl.trainer.utils")
    early = utils is not None and not hasattr(utils, "add_fused_lm_head")
    return early and "sft" in (getattr(model, "model_tags", None) or ())


def _obstacle(model: Any, head: nn.Module, state: _Patch) -> str | None:
    """Asked at every call, since an adapter may be added after the patch."""
    if state.transform is None:
        return "the model does something between its head and its loss that the kernels do not"
    if _is_under_early_trl(model):
        return "this version of TRL's SFTTrainer reads the logits for its metrics (1.17 does not)"
    if type(head).forward is not nn.Linear.forward or "forward" in vars(head):
        return (
            f"the head ({type(head).__name__}) is wrapped or adapted, and no longer a plain Linear"
        )
    if (hooks := module_hooks(head)) is None:
        return "this torch does not say whether the head has hooks"
    for hook in hooks:
        if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
            return "the head has a hook that expects real logits"
    return None


@contextmanager
def _overridden(module: Any, name: str, value: Any) -> Iterator[None]:
    attributes = module.__dict__
    previous = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if previous is None:
            del attributes[name]
        else:
            attributes[name] = previous


class _Call:
    """One forward with labels."""

    def __init__(self, state: _Patch, head: Any, labels: Tensor, kwargs: dict[str, Any]) -> None:
        self.state, self.head, self.labels = state, head, labels
        self.shift_labels = kwargs.get("shift_labels")
        self.options = {**state.options, "normalizer": kwargs.get("num_items_in_batch")}
        self.options["ignore_index"] = kwargs.get(
            "ignore_index", state.options.get("ignore_index", -100)
        )
        self.loss: Tensor | None = None
        self.took_logits = False

    def _targets(self, labels: Tensor, shift_labels: Tensor | None) -> Tensor:
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=self.options["ignore_index"])
        return shift_labels.reshape(-1)

    def _options_on(self, device: torch.device) -> dict[str, Any]:
        weight = self.options.get("weight")
        return self.options if weight is None else {**self.options, "weight": weight.to(device)}

    def fused_head(self) -> Callable[[Tensor], Tensor]:
        targets = self._targets(self.labels, self.shift_labels)
        return functools.partial(self._head_forward, send_to_host(targets))

    def _head_forward(self, receive_targets: Callable[[], Tensor], hidden: Tensor) -> Tensor:
        head, transform = self.head, self.state.transform
        assert transform is not None
        if type(head.weight) not in PLAIN_TYPES and not torch.compiler.is_compiling():
            self.state.warn_once(_fallback(f"the head's weight is a {type(head.weight).__name__}"))
            return F.linear(hidden, head.weight, head.bias)
        targets = receive_targets()
        self.loss = (
            linear_cross_entropy(
                hidden.flatten(0, -2),
                head.weight,
                targets if targets.is_cpu else targets.to(hidden.device),
                linear_bias=head.bias,
                **{**self._options_on(hidden.device), **transform._asdict()},
            )
            .view(1, 1, 1)
            .clone()
        )
        # FSDP hooks its backward on this very tensor. What the model makes of it is thrown away.
        return self.loss

    def loss_function(self, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.loss is not None:
            return self.loss.sum()
        self.took_logits, options = True, self._options_on(logits.device)
        options = {k: v for k, v in options.items() if k not in _GEMM_OPTIONS}
        targets = self._targets(labels, kwargs.get("shift_labels", self.shift_labels))
        return cross_entropy(logits.flatten(0, -2), targets.to(logits.device), **options)


def _fallback(reason: str) -> str:
    return f"{reason}, so the loss is computed from real logits: still fused, but with more memory"


def _forward(model: Any, previous: Any, /, *args: Any, **kwargs: Any) -> Any:
    forward = previous or functools.partial(type(model).forward, model)
    state, labels = vars(model).get(_ATTRIBUTE), kwargs.get("labels")
    if state is not None and labels is None and len(args) > 1:
        labels = inspect.signature(type(model).forward).bind(model, *args).arguments.get("labels")
    if state is None or labels is None:
        return forward(*args, **kwargs)

    head = model.get_output_embeddings()
    call = _Call(state, head, labels, kwargs)
    with ExitStack() as overrides:
        overrides.enter_context(_overridden(model, "_loss_function", call.loss_function))
        overrides.enter_context(_overridden(state, "computing_loss", True))
        if model.training or state.fuse_in_eval:
            if reason := _obstacle(model, head, state):
                state.warn_once(_fallback(reason))
            else:
                overrides.enter_context(_overridden(head, "forward", call.fused_head()))
        outputs = forward(*args, **kwargs)
    if call.loss is None:
        if not call.took_logits:  # a forward under ours had a head of its own
            state.warn_of_bypass()
        return outputs
    if isinstance(outputs, tuple):  # the logits come after the losses
        position = next(i for i, value in enumerate(outputs) if getattr(value, "ndim", 0) == 3)
        return (*outputs[:position], None, *outputs[position + 1 :])
    return type(outputs)(**{**outputs, "logits": None})
