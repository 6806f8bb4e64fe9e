"""One forward of a patched model: its head is deferred, and its cross-entropy is ours."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from ..loss import cross_entropy, linear_cross_entropy
from .deferred import Logits, Recorder, replaced
from .heads import Site, StandIn, overridden
from .host_labels import send_to_host
from .product import Product, capped, scaled, summed

GEMM_OPTIONS = ("max_scratch_bytes", "gemm_dtype")


@dataclass
class TokenCounts:
    """Of the labels that are not ignored. They become tensors, so that no device is awaited."""

    correct: Any = 0
    total: Any = 0

    @property
    def accuracy(self) -> float:
        """NaN if there were no labels."""
        return int(self.correct) / int(self.total) if self.total else float("nan")


class Smoothed(NamedTuple):
    """The loss that Trainer computes from the logits when it smooths labels."""

    labels: Tensor
    shift: bool
    epsilon: float
    normalizer: Any


class Wishes(NamedTuple):
    """Of whoever is calling the model."""

    loss_only: bool = False  # so evaluation may go without logits too
    smoothed: Smoothed | None = None
    counts: tuple[TokenCounts, ...] = ()
    plain_losses: list[Tensor] | None = None  # gets the mean loss without the options


def has_causal_loss(model: Any) -> bool:
    by_type = LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss)
    return vars(model).get("_loss_function", by_type) is ForCausalLMLoss


class Call(Recorder):
    def __init__(
        self, options: dict[str, Any], wishes: Wishes, defers: bool, uses_loss_function: bool
    ) -> None:
        self.needs_our_loss = bool(options or wishes.counts) or wishes.plain_losses is not None
        # A `loss_function` finds us by itself.
        super().__init__(follows_values=self.needs_our_loss and not uses_loss_function)
        self.options, self.wishes, self.defers = options, wishes, defers
        self.on_host: Callable[[Tensor], Tensor] = lambda target: target
        self.took_loss = self.used_loss_function = False
        self.reason: str | None = None  # why there were real logits, although it defers

    def run(self, model: Any, site: Site, labels: Tensor, forward: Callable[[], Any]) -> Any:
        *_, parent, head = site.modules(model)
        stand_in = StandIn(head, site.classes, self, self.defers)
        if self.defers:
            self.on_host = send_to_host(labels)
        try:
            with ExitStack() as overrides:
                if has_causal_loss(model):
                    overrides.enter_context(overridden(model, "_loss_function", self.causal_loss))
                if (self.defers or self.follows_values) and not isinstance(head, nn.ModuleList):
                    overrides.enter_context(overridden(parent, site.path[-1], stand_in))
                outputs = forward()
            if self.wishes.smoothed is not None:
                outputs = self._with_smoothed_loss(outputs, self.wishes.smoothed)
            self.reason = self._shortfall(stand_in)
            fused = self.defers and self.reason is None
            return replaced(outputs, lambda logits: None if fused else logits.values())
        finally:
            self.pending = []  # a cycle would keep the hidden states until the next collection

    def _shortfall(self, stand_in: StandIn) -> str | None:
        if stand_in.failure is not None:
            return stand_in.failure
        if not stand_in.called:
            return "the model does not call its head"
        if self.needed_by is not None:
            return (
                f"the model needs the logits for `{self.needed_by}`, between its head and its "
                "loss or after that"
            )
        return None if self.took_loss else "the model takes no cross-entropy of its head's logits"

    def _with_smoothed_loss(self, outputs: Any, smoothed: Smoothed) -> Any:
        """This must be done before the forward ends, when FSDP and DDP look at its outputs."""
        logits = outputs["logits"] if isinstance(outputs, dict) else outputs[0]
        loss = self.cross_entropy(
            logits,
            self._shifted(smoothed.labels, -100) if smoothed.shift else smoothed.labels,
            ignore_index=-100,
            label_smoothing=smoothed.epsilon,
            normalizer=smoothed.normalizer,
        )
        return (
            type(outputs)(**outputs, loss=loss) if isinstance(outputs, dict) else (loss, *outputs)
        )

    def _shifted(self, labels: Tensor, ignore_index: int) -> Tensor:
        return F.pad(self.on_host(labels)[..., 1:], (0, 1), value=ignore_index)

    def causal_loss(
        self,
        logits: Any,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Any = None,
        ignore_index: int | None = None,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """In place of the standard `loss_function`, which would shift the labels on the device."""
        self.used_loss_function = True
        if ignore_index is not None and "ignore_index" in self.options:
            self.options = {**self.options, "ignore_index": ignore_index}
        ignore_index = -100 if ignore_index is None else ignore_index
        target = self._shifted(labels, ignore_index) if shift_labels is None else shift_labels
        return self.cross_entropy(
            logits, target, ignore_index=ignore_index, normalizer=num_items_in_batch
        )

    def cross_entropy(self, logits: Any, target: Tensor, **own: Any) -> Tensor:
        """Classes are last. `own` are the model's options, which the patch's replace."""
        self.took_loss = True
        options, rows = {**own, **self.options}, self.on_host(target).reshape(-1)
        if options["ignore_index"] != own["ignore_index"]:
            rows = rows.masked_fill(rows == own["ignore_index"], options["ignore_index"])
        product = logits.product if isinstance(logits, Logits) else None
        if product is not None and product.axis == -1 and _with_options(product, options):
            loss = self._from_product(product, rows, options).to(product.like.device)
        else:
            self.compute_pending("softcap" if "softcap" in options else "cross_entropy")
            loss = self._from_values(replaced(logits, Logits.values), rows, options)
        return loss.view(target.shape) if options.get("reduction") == "none" else loss

    def _from_values(self, logits: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
        options = {name: value for name, value in options.items() if name not in GEMM_OPTIONS}
        logits, target = logits.reshape(-1, logits.shape[-1]), target.to(logits.device)
        return self._measured(partial(cross_entropy, logits), target, options)

    def _from_product(self, z: Product, target: Tensor, options: dict[str, Any]) -> Tensor:
        hidden = z.hidden.reshape(-1, z.hidden.shape[-1])
        target = target if target.is_cpu else target.to(hidden.device)
        eager = not torch.compiler.is_compiling()
        if self.wishes.counts and eager and target.is_cpu and options.get("reduction") != "none":
            # An argmax is found for every row, so the loss itself would not skip these.
            (live,) = (target != options["ignore_index"]).nonzero(as_tuple=True)
            hidden, target = hidden[live], target[live]
        losses = []

        def head_forward(hidden: Tensor) -> Tensor:
            weight, bias = z.weight, z.bias
            if z.sharded is not None:
                weight, bias = z.sharded.weight, summed(z.sharded.bias, bias)

            def loss(target: Tensor, **options: Any) -> Any:
                options.update(_with_options(z, options).transform())
                options["gemm_dtype"] = options.get("gemm_dtype") or z.gemm_dtype
                return linear_cross_entropy(hidden, weight, target, linear_bias=bias, **options)

            losses.append(self._measured(loss, target, options, hidden.device))
            return losses[0]

        if z.sharded is None:
            return head_forward(hidden)
        # FSDP hooks its backward on the very tensor that this gives, and may then cast a copy.
        with overridden(z.sharded, "forward", head_forward):
            z.sharded(hidden)
        return losses[0].clone()

    def _measured(
        self, loss: Callable[..., Any], target: Tensor, options: dict[str, Any], device: Any = None
    ) -> Tensor:
        """The loss, and what else is wished for."""
        if options.get("weight") is not None:
            options = {**options, "weight": options["weight"].to(device or target.device)}
        if self.wishes.plain_losses is not None:
            kept = {k: v for k, v in options.items() if k in ("ignore_index", *GEMM_OPTIONS)}
            self.wishes.plain_losses.append(loss(target, **kept).detach())
        if not self.wishes.counts:
            return loss(target, **options)
        result, stats = loss(target, return_stats=True, **options)
        target = target.to(result.device)
        live = target != options["ignore_index"]
        for counts in self.wishes.counts:
            counts.correct = counts.correct + (live & (stats.argmax == target)).sum()
            counts.total = counts.total + live.sum()
        return result


def _with_options(z: Any, options: dict[str, Any]) -> Any:
    """After the patch's scale and softcap. None if the kernels cannot do both those and its own."""
    z = scaled(z, options.get("logit_scale", 1.0))
    return z if z is None or options.get("softcap") is None else capped(z, options["softcap"])
