"""`fusestep.AdamW`, with its clipping, under any transformers or TRL trainer."""

import math
from typing import Any

import transformers

from ..optim import AdamW
from .optim_args import asks_for_ours, parse_optim_args

if not hasattr(transformers.Trainer, "_clip_grad_norm"):  # it would clip behind our back
    raise ImportError(
        f"fusestep's trainers need transformers 5.3 or later, not {transformers.__version__}"
    )


def _obstacle(trainer: Any) -> str | None:
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        return "it has an optimizer already"
    if trainer.args.optim not in ("adamw_torch", "adamw_torch_fused"):
        return f"its arguments ask for another, {trainer.args.optim}"
    if trainer.is_deepspeed_enabled or (
        trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    ):
        return "DeepSpeed and FSDP1 hide the global norm from an optimizer"
    return None


def checked_options(trainer: Any) -> dict[str, Any] | None:
    """Of `fusestep.AdamW`, with "step_in_backward". None if the trainer uses another optimizer."""
    args = trainer.args
    if not getattr(trainer, "_own_optimizer", None) and (reason := _obstacle(trainer)):
        if asks_for_ours(args.optim_args):
            raise ValueError(
                f"optim_args is for fusestep.AdamW, which the trainer cannot use: {reason}"
            )
        return None
    options, clips = parse_optim_args(args.optim_args), (args.max_grad_norm or 0) > 0
    if not options.get("step_in_backward"):
        # `inf` clips nothing, but still gives a norm to log.
        return {**options, "max_grad_norm": args.max_grad_norm if clips else math.inf}
    if clips:
        raise ValueError(
            "step_in_backward frees gradients before their norm is known, but max_grad_norm is "
            f"{args.max_grad_norm}: pass max_grad_norm=0"
        )
    if args.fp16:
        raise ValueError("step_in_backward cannot be used with fp16's loss scaler: use bf16")
    return {**options, "max_grad_norm": None}


class WithAdamW(transformers.Trainer):
    """Builds `fusestep.AdamW`, and leaves the clipping to it."""

    optimizer_cls_and_kwargs: Any
    _own_optimizer: AdamW | None = None
    _stepped_in_backward = False

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        options = checked_options(self)
        if options is None or self.optimizer is not None:
            return super().create_optimizer(*args, **kwargs)
        options.pop("step_in_backward", None)
        options |= {
            "lr": self.args.learning_rate,
            "betas": (self.args.adam_beta1, self.args.adam_beta2),
            "eps": self.args.adam_epsilon,
        }
        self.optimizer_cls_and_kwargs = (AdamW, options)  # the decay groups stay the base class's
        try:
            self._own_optimizer = super().create_optimizer(*args, **kwargs)
        finally:
            self.optimizer_cls_and_kwargs = None
        return self._own_optimizer

    def _apply_options(self, optimizer: AdamW) -> bool:
        """The arguments outrank a checkpoint. Gives whether to step in backward."""
        options = checked_options(self) or {}
        in_backward = options.pop("step_in_backward", False)
        for group in optimizer.param_groups:
            group.update(options)
        return in_backward

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._clipping_optimizer()
        if optimizer is None:
            return super().training_step(*args, **kwargs)
        in_backward = self._apply_options(optimizer) and self.accelerator.sync_gradients
        self._stepped_in_backward = in_backward
        if not in_backward:
            return super().training_step(*args, **kwargs)
        # The accelerator owns any scaler, and any wrapper that would average the gradients.
        accelerator = self.accelerator
        is_alone = accelerator.distributed_type == "NO" or accelerator.is_fsdp2
        final = is_alone and accelerator.scaler is None
        with optimizer.step_in_backward(gradients_are_final=final):
            return super().training_step(*args, **kwargs)

    def _clipping_optimizer(self) -> AdamW | None:
        unwrapped = getattr(self.optimizer, "optimizer", self.optimizer)
        return self._own_optimizer if unwrapped is self._own_optimizer else None

    def _clip_grad_norm(self, model: Any) -> Any:
        return None if self._clipping_optimizer() else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        optimizer = self._clipping_optimizer()
        if optimizer is None:
            return super()._get_grad_norm(model, grad_norm)
        if self._apply_options(optimizer) and not self._stepped_in_backward:
            raise RuntimeError("step_in_backward needs your training_step to call its base class's")
        return None  # not known until the step has run

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if optimizer := self._clipping_optimizer():
            grad_norm = optimizer.grad_norm
        return super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)


def use_adamw(trainer: Any) -> Any:
    """Make any transformers or TRL trainer step with `fusestep.AdamW`, which also clips.

    The rate, betas, epsilon, decay groups and `max_grad_norm` are those of the trainer's arguments,
    and `optim_args` gives the other options. Call it before `train`. The trainer is changed in
    place, and returned.

    Example:
        >>> import tempfile, torch
        >>> folder = tempfile.TemporaryDirectory()
        >>> arguments = transformers.TrainingArguments(folder.name, use_cpu=True)
        >>> trainer = transformers.Trainer(torch.nn.Linear(2, 2), arguments)
        >>> type(use_adamw(trainer).create_optimizer())
        <class 'fusestep.optim.adam.AdamW'>
        >>> folder.cleanup()
    """
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"trainer is a {type(trainer).__name__}: expected a transformers.Trainer")
    if not getattr(trainer, "_own_optimizer", None) and (reason := _obstacle(trainer)):
        raise ValueError(f"the trainer cannot use fusestep.AdamW: {reason}")
    checked_options(trainer)
    if not isinstance(trainer, WithAdamW):
        # Last, so that the trainer's own overrides still run first. TRL goes by the class's name.
        kind = type(trainer)
        bases = (WithAdamW,) if kind is transformers.Trainer else (kind, WithAdamW)
        trainer.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})
    return trainer
