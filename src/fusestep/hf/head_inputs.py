"""`before_head`."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dtensor import is_dtensor
from ..loss import Head
from ..loss.linear.gemms import default_gemm_dtype
from ..loss.sharded.gathering import gathered_for
from . import heads
from .deferred import Logits, Recorder, replaced
from .patch_state import patch_of, required_language_model
from .per_thread import bound, overridden
from .probe import probe
from .product import Product, summed
from .readers import reader_around


class BeforeHead(NamedTuple):
    """What `before_head` gives.

    Attributes:
        hidden: The head's input, at every position. It is not shifted.
        head: With the model's bias, scale, softcap and adapter.
        outputs: The model's own, such as a router's loss, with None for the logits.
        gemm_dtype: That in which the model would have multiplied. Accelerate's autocast ends with
            the model's call, so pass it to the loss for the same speed.
    """

    hidden: Tensor
    head: Head
    outputs: Any
    gemm_dtype: torch.dtype


def before_head(model: Any, /, *args: Any, **inputs: Any) -> BeforeHead:
    """Run a model's own forward as far as its logits, for a loss of your own on the linear losses.

    It needs no `patch`. It raises if the logits are not a product that a `Head` can state.

    Args:
        model: A transformers model with a vocabulary head, inside any PEFT or DDP wrapper that you
            train it through.
        **inputs: The model's, without `labels`.

    Examples:
        >>> import fusestep
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1))
        >>> tokens = torch.arange(8)[None]
        >>> parts = before_head(model, input_ids=tokens)
        >>> scores = fusestep.linear_log_probs(parts.hidden[:, :-1], parts.head, tokens[:, 1:])
        >>> scores.log_prob.shape
        torch.Size([1, 7])
    """
    lm = required_language_model(model)
    if inputs.get("labels") is not None:
        raise ValueError("labels is given, but before_head computes no loss: leave it out")
    if reader := reader_around(model):
        raise _refusal(f"{reader}, or change them")
    call = _Call(lm)
    patch = patch_of(model)
    if patch is not None and lm.training and torch.is_grad_enabled():
        patch.report_idle_options("before_head leaves the loss to you")
    # A patch would take this for training that goes round it.
    as_if_inside = nullcontext() if patch is None else bound(patch, "is_running", True)
    with as_if_inside, overridden(lm, "forward", call.forward):
        outputs = model(*args, **inputs)
    return call.results(outputs)


def _site(lm: Any) -> heads.Site:
    if (patch := patch_of(lm)) is not None:
        return patch.findings_for(lm).site
    first, *others = heads.sites(lm)
    return probe(lm, {}).site if others else first


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"fusestep cannot stop this model before its head: {reason}")


def _key_of_logits(outputs: Any) -> Any:
    """With no labels there is no loss before them."""
    if isinstance(outputs, dict):
        return "logits" if "logits" in outputs else next(iter(outputs))
    return 0


def _with_logits(outputs: Any, key: Any, value: Any) -> Any:
    if isinstance(outputs, dict):
        return type(outputs)(**{**outputs, key: value})
    return value, *outputs[1:]


class _Call(Recorder):
    def __init__(self, lm: Any) -> None:
        super().__init__(follows_values=False)
        self.lm = lm
        self.site = _site(lm)
        self.key: Any = None  # of the logits, among the outputs
        self.product: Product | None = None
        self.names: list[str | None] = []  # of the parameter that each part is

    def cross_entropy(self, logits: Logits, target: Tensor, **options: Any) -> Tensor:
        raise _refusal("it computes a loss. Leave out any labels")

    def forward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        modules = self.site.modules(self.lm)
        if reason := heads.obstacle(modules):
            raise _refusal(reason)
        head_calls = heads.HeadCalls(modules[-1], self.site.classes, self, defers=True)
        try:
            with head_calls.catching():
                outputs = replaced(original(*args, **kwargs), lambda logits: logits)
            self.key = _key_of_logits(outputs)
            logits = outputs[self.key]
            if reason := self.shortfall(head_calls):
                raise _refusal(reason)
            if (
                not isinstance(logits, Logits)
                or logits.product is None
                or logits.product.axis != -1
            ):
                raise _refusal("its logits are not its head's product, with the classes last")
            self.product = product = logits.product
            product.require_unchanged()
        finally:
            self.finish()
        parameters = dict(modules[-1].named_parameters(remove_duplicate=False))
        self.names = [_name_of(part, parameters) for part in product.parts]
        # DDP and FSDP2 look in the outputs for all that backward will reach.
        others = [] if product.sharded is not None else [*product.parts, product.bias]
        reachable = [tensor[:0] for tensor in others if tensor is not None and tensor.requires_grad]
        return _with_logits(
            replaced(outputs, lambda _: None), self.key, (product.hidden, *reachable)
        )

    def results(self, outputs: Any) -> BeforeHead:
        z = self.product
        if z is None:
            raise _refusal("the wrapper around it did not call its forward")
        hidden, *_ = outputs[self.key]
        hidden = hidden.to(z.hidden.dtype)  # Accelerate widens all that a model returns.
        module = self.site.modules(self.lm)[-1]
        bias = z.bias
        if z.sharded is not None:
            parts = [module.weight]
            (own_bias,) = gathered_for(hidden, module.bias)
            bias = summed(own_bias, bias)
        else:
            parts = [_still_there(*pair, module) for pair in zip(z.parts, self.names, strict=True)]
        head = Head(parts[0] if len(parts) == 1 else tuple(parts), bias, **z.transform())
        dtype = z.gemm_dtype or default_gemm_dtype(z.like.dtype, z.like.dtype, hidden.device)
        return BeforeHead(hidden, head, _with_logits(outputs, self.key, None), dtype)


def _name_of(part: Tensor, parameters: dict[str, Any]) -> str | None:
    plain = {name: p for name, p in parameters.items() if not is_dtensor(p)}
    same = (name for name, p in plain.items() if not is_dtensor(part) and part.is_set_to(p))
    return next(same, None)


def _still_there(part: Tensor, name: str | None, module: Any) -> Tensor:
    """FSDP2 may have freed what it gathered. The losses then gather the sharded parameter again."""
    if part.untyped_storage().nbytes() or not part.numel():
        return part
    if name is None:
        raise _refusal("FSDP has freed its head, of which the model takes only a part or a view")
    return module.get_parameter(name)
