"""A drop-in `transformers.Trainer`."""

import math
import warnings
from contextlib import nullcontext
from typing import Any

import torch
import transformers

from ..optim import AdamW
from .patching import causal_lm, is_patched, loss_only, patch


class Trainer(transformers.Trainer):
    """Patches a causal LM, and trains any model with `fusestep.AdamW`, which also clips.

    A model that is patched already keeps its options. An optimizer that is passed in, or any
    `optim` but torch's AdamW, is used as it is, with the usual clipping.
    """

    optimizer_cls_and_kwargs: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._own_optimizer: AdamW | None = None
        super().__init__(*args, **kwargs)
        self._patch(self.model)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        return self._patch(super().call_model_init(*args, **kwargs))

    def _patch(self, model: Any) -> Any:
        if causal_lm(model) is None or is_patched(model):
            return model
        if self.args.n_gpu > 1:
            warnings.warn(
                "fusestep: DataParallel cannot replicate a patched model, so the loss is not "
                "fused. Launch with torchrun instead",
                stacklevel=2,
            )
            return model
        return patch(model)

    def _shards_are_hidden(self) -> bool:
        """DeepSpeed and the first FSDP know the global norm; an optimizer under them cannot."""
        return self.is_deepspeed_enabled or (self.is_fsdp_enabled and not self.accelerator.is_fsdp2)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        given = self.optimizer is not None or self.optimizer_cls_and_kwargs is not None
        if (
            given
            or self.args.optim not in ("adamw_torch", "adamw_torch_fused")
            or self._shards_are_hidden()
        ):
            return super().create_optimizer(*args, **kwargs)
        options = {
            "lr": self.args.learning_rate,
            "betas": (self.args.adam_beta1, self.args.adam_beta2),
            "eps": self.args.adam_epsilon,
            "max_grad_norm": self._max_grad_norm(),
        }
        self.optimizer_cls_and_kwargs = (AdamW, options)  # the decay groups stay the base class's
        try:
            self._own_optimizer = super().create_optimizer(*args, **kwargs)
        finally:
            self.optimizer_cls_and_kwargs = None
        return self._own_optimizer

    def _max_grad_norm(self) -> float:
        """`inf` clips nothing, but still gives a norm to log."""
        return self.args.max_grad_norm if (self.args.max_grad_norm or 0) > 0 else math.inf

    def _clipping_optimizer(self) -> AdamW | None:
        unwrapped = getattr(self.optimizer, "optimizer", self.optimizer)
        return self._own_optimizer if unwrapped is self._own_optimizer else None

    def _clip_grad_norm(self, model: Any) -> Any:
        return None if self._clipping_optimizer() else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        optimizer = self._clipping_optimizer()
        if optimizer is None:
            return super()._get_grad_norm(model, grad_norm)
        # The arguments outrank a checkpoint, as in the base class.
        for group in optimizer.param_groups:
            group["max_grad_norm"] = self._max_grad_norm()
        return None  # not known until the step has run

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if optimizer := self._clipping_optimizer():
            grad_norm = optimizer.grad_norm
        return super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def prediction_step(
        self,
        model: torch.nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with loss_only(self.model) if prediction_loss_only else nullcontext():
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
