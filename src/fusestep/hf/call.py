"""One forward of a patched model: its head is deferred, and its cross-entropy is ours."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.utils import ModelOutput

from .._kernels.transfers import to_device
from ..loss import Head, cross_entropy, linear_cross_entropy
from .deferred import Logits, Recorder, replaced
from .heads import HeadCalls, Site
from .host_labels import HostLabels, LabelsAsTheyAre, send_to_host
from .per_thread import overridden, own_attribute
from .product import Product, capped, scaled, summed

GEMM_OPTIONS = ("max_scratch_bytes", "gemm_dtype")


@dataclass
class TokenCounts:
    """Counts of the labels that are not ignored, held as tensors so that no device is awaited."""

    correct: Any = 0
    total: Any = 0

    @property
    def accuracy(self) -> float:
        """NaN if there were no labels."""
        return int(self.correct) / int(self.total) if self.total else float("nan")


class Smoothing(NamedTuple):
    """The loss that a trainer wants in place of the model's, with `label_smoothing_factor`."""

    epsilon: float
    normalizer: Any


class CallOptions(NamedTuple):
    """What the caller wants from one forward, beside its loss."""

    loss_only: bool = False  # so evaluation may go without logits too
    smoothing: Smoothing | None = None
    counts: tuple[TokenCounts, ...] = ()
    plain_losses: list[Tensor] | None = None  # gets the mean loss without the patch's options
    count_fits_options: bool = False  # `num_items_in_batch` allows for the patch's options
    # What may read the logits after the call. It matters if only a trainer has patched the model.
    reader: str | None = "code outside the trainer that patched the model may read the logits"


Wishes = CallOptions  # Models that 0.2 pickled hold one by this name.


def _loss_function_of(model: Any) -> Any:
    """`model.loss_function`, whether or not another thread's call stands in for it now."""
    by_type = LOSS_MAPPING.get(getattr(model, "loss_type", None), LOSS_MAPPING["ForCausalLM"])
    return own_attribute(model, "_loss_function", by_type)


def loss_of(outputs: Any) -> Any:
    return outputs.get("loss") if isinstance(outputs, dict) else outputs[0]


def _without_logits(outputs: Any) -> Any:
    """None takes their place, so that `outputs[1]` is never some other output in their stead."""
    without = replaced(outputs, lambda _: None)
    if not isinstance(outputs, ModelOutput):
        return without
    # Its constructor has dropped each key whose value is None.
    for key in outputs:
        without[key] = without.get(key)
        without.move_to_end(key)
    return without


def changes_the_divisor(options: dict[str, Any]) -> bool:
    """Whether, with these options, a mean does not divide by the labels that are not -100."""
    return options.get("weight") is not None or options.get("ignore_index") not in (None, -100)


class Call(Recorder):
    def __init__(
        self, options: dict[str, Any], wanted: CallOptions, defers: bool, uses_loss_function: bool
    ) -> None:
        self.needs_our_loss = (
            bool(options or wanted.counts or wanted.smoothing) or wanted.plain_losses is not None
        )
        # A `loss_function` finds us by itself.
        super().__init__(follows_values=self.needs_our_loss and not uses_loss_function)
        self.options = options
        self.wanted = wanted
        self.defers = defers
        self.labels: HostLabels | LabelsAsTheyAre = LabelsAsTheyAre()
        self.losses: list[Tensor] = []
        self.has_count = False  # whether the model was given `num_items_in_batch`
        self.used_loss_function = False
        self.reason: str | None = None  # why there were real logits, although it defers

    def run(self, model: Any, site: Site, labels: Tensor, forward: Callable[[], Any]) -> Any:
        head = site.modules(model)[-1]
        head_calls = HeadCalls(head, site.classes, self, self.defers)
        self.labels = self._on_their_way(labels)
        try:
            with ExitStack() as overrides:
                own = _loss_function_of(model)
                overrides.enter_context(
                    overridden(model, "_loss_function", self._loss_function, own)
                )
                if (self.defers or self.follows_values) and not isinstance(head, nn.ModuleList):
                    overrides.enter_context(head_calls.catching())
                # The outputs let go of their tensors here, so any that lives on is held elsewhere.
                outputs = replaced(forward(), lambda logits: logits)
            self.reason = self.shortfall(head_calls)
            if self.reason is None and not self.losses:
                self.reason = "the model takes no cross-entropy of its head's logits"
            if not self.defers or self.reason is not None:
                self.compute_pending("its outputs")
                outputs = replaced(outputs, Logits.values)
            else:
                outputs = _without_logits(outputs)
            return outputs if self.wanted.smoothing is None else self._with_smoothed_loss(outputs)
        finally:
            self.finish()

    def _on_their_way(self, labels: Tensor) -> HostLabels | LabelsAsTheyAre:
        return send_to_host(labels) if self.defers else LabelsAsTheyAre()

    def _with_smoothed_loss(self, outputs: Any) -> Any:
        """Without any other term, as in transformers. FSDP and DDP must find it in the outputs."""
        if len(self.losses) != 1:
            raise RuntimeError(
                f"fusestep found {len(self.losses)} cross-entropies in the model's own loss, so it "
                "cannot tell which labels label_smoothing_factor is for"
            )
        if isinstance(outputs, dict):
            return type(outputs)(**{**outputs, "loss": self.losses[0]})
        return self.losses[0], *outputs[1:]

    def _loss_function(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The model's own runs. Even real logits are followed through it, to its cross-entropy."""
        if self.is_checkpointed():
            return original(*args, **kwargs)
        self.used_loss_function = True
        follows_values = self.follows_values
        self.follows_values = True
        if args:
            args = (self.for_the_model(self.follow(args[0])), *args[1:])
        elif "logits" in kwargs:
            kwargs["logits"] = self.for_the_model(self.follow(kwargs["logits"]))
        with self.labels.following():
            loss = original(*args, **kwargs)
        self.follows_values = follows_values
        return loss

    def cross_entropy(self, logits: Any, target: Tensor, **own: Any) -> Tensor:
        """Classes are last. `own` are the model's options, which the patch's replace."""
        shape = target.shape if own.get("reduction") == "none" else ()
        if (smoothing := self.wanted.smoothing) is not None:
            own = {"ignore_index": own["ignore_index"], "label_smoothing": smoothing.epsilon}
            own["normalizer"] = smoothing.normalizer
        self._require_fitting_count(own)
        options = {**own, **self.options}
        rows = self.labels.on_host(target).reshape(-1)
        if options["ignore_index"] is None:
            options["ignore_index"] = own["ignore_index"]
        if options["ignore_index"] != own["ignore_index"]:
            rows = rows.masked_fill(rows == own["ignore_index"], options["ignore_index"])

        product = logits.product if isinstance(logits, Logits) else None
        is_product = product is not None and product.axis == -1 and self.is_as_at_the_start()
        if is_product and product is not None and _with_options(product, options):
            loss = self._from_product(product, rows, options).to(product.like.device)
            self.fused_a_loss = True
        else:
            self.compute_pending("softcap" if "softcap" in options else "cross_entropy")
            loss = self._from_values(replaced(logits, Logits.values), rows, options)
        self.losses.append(loss)
        if smoothing is not None:  # the model may change its copy, and what it makes is dropped
            return loss.expand(shape).clone()
        return loss.view(shape) if shape or loss.ndim else loss

    def _require_fitting_count(self, own: dict[str, Any]) -> None:
        is_summed = own.get("reduction", "mean") != "mean"
        uses_count = own.get("normalizer") is not None or (self.has_count and is_summed)
        if uses_count and changes_the_divisor(self.options) and not self.wanted.count_fits_options:
            raise ValueError(
                "num_items_in_batch counts the labels that are not -100, but fusestep.hf.patch was "
                "given a weight or an ignore_index, which change the mean's divisor: train with "
                "fusestep.hf.Trainer, which allows for them"
            )

    def _from_values(self, logits: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
        options = {name: value for name, value in options.items() if name not in GEMM_OPTIONS}
        logits = logits.reshape(-1, logits.shape[-1])
        target = to_device(target, logits.device)
        return self._measured(partial(cross_entropy, logits), target, options, logits.device)

    def _from_product(self, z: Product, target: Tensor, options: dict[str, Any]) -> Tensor:
        z.require_unchanged()
        hidden = z.hidden.reshape(-1, z.hidden.shape[-1])
        target = target if target.is_cpu else target.to(hidden.device)
        eager = not torch.compiler.is_compiling()
        if self.wanted.counts and eager and target.is_cpu and options.get("reduction") != "none":
            # An argmax is found for every row, so the loss itself would not skip these.
            (live,) = (target != options["ignore_index"]).nonzero(as_tuple=True)
            hidden = hidden[to_device(live, hidden.device)]
            target = target[live]

        def head_loss(hidden: Tensor, weight: Any, own_bias: Tensor | None) -> Tensor:
            bias = summed(own_bias, z.bias)

            def loss(target: Tensor, **options: Any) -> Any:
                head = Head(weight, bias, **_with_options(z, options).transform())
                options.pop("logit_scale", None)
                options.pop("softcap", None)
                options["gemm_dtype"] = options.get("gemm_dtype") or z.gemm_dtype
                return linear_cross_entropy(hidden, head, target, **options)

            return self._measured(loss, target, options, hidden.device)

        if z.sharded is None:
            return head_loss(hidden, z.parts, None)
        return z.sharded.run(head_loss, hidden)

    def _measured(
        self,
        loss: Callable[..., Any],
        target: Tensor,
        options: dict[str, Any],
        device: torch.device,
    ) -> Tensor:
        """The loss. It also sees to the counts and the plain loss, if they are wanted."""
        if options.get("weight") is not None:
            options = {**options, "weight": to_device(options["weight"], device)}
        if self.wanted.plain_losses is not None:
            kept = {k: v for k, v in options.items() if k in ("ignore_index", *GEMM_OPTIONS)}
            self.wanted.plain_losses.append(loss(target, **kept).detach())
        if not self.wanted.counts:
            return loss(target, **options)
        result, stats = loss(target, return_stats=True, **options)
        target = to_device(target, result.device)
        live = target != options["ignore_index"]
        for counts in self.wanted.counts:
            counts.correct = counts.correct + (live & (stats.argmax == target)).sum()
            counts.total = counts.total + live.sum()
        return result


def _with_options(z: Any, options: dict[str, Any]) -> Any:
    """After the patch's scale and softcap. None if the kernels cannot do both those and its own."""
    z = scaled(z, options.get("logit_scale", 1.0))
    if z is None or options.get("softcap") is None:
        return z
    return capped(z, options["softcap"])
