"""`fusestep.AdamW` or `fusestep.Muon` under any transformers or TRL trainer."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers

from ..._torch import has_step_hooks
from ...optim import AdamW, Muon
from ...optim.base import FusedOptimizer
from ...optim.muon.group_keys import ADAMW_ONLY
from ...optim.muon.groups import split_by_kind
from .muon_kinds import chosen_kinds, save_kinds
from .optim_args import asks_for_ours, parse_optim_args
from .overrides import require_private_methods


def _obstacle(trainer: Any) -> str | None:
    """Why the trainer cannot take our optimizer. None if it can, or has it already."""
    if getattr(trainer, "_own_optimizer", None):
        return None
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
    if reason := _obstacle(trainer):
        if asks_for_ours(args.optim_args):
            raise ValueError(
                f"optim_args is for fusestep.AdamW, which the trainer cannot use: {reason}"
            )
        return None
    options = parse_optim_args(args.optim_args)
    if not options.get("step_in_backward"):
        # The trainer clips. `inf` clips nothing more, but skips a step that is not finite.
        return {**options, "max_grad_norm": math.inf}
    if args.max_grad_norm is not None and args.max_grad_norm > 0:
        raise ValueError(
            "step_in_backward frees gradients before their norm is known, but max_grad_norm is "
            f"{args.max_grad_norm}: pass max_grad_norm=0"
        )
    if args.fp16:
        raise ValueError("step_in_backward cannot be used with fp16's loss scaler: use bf16")
    return {**options, "max_grad_norm": None}


# torch's ways to run a step. Ours has one, and `fused=True` would change who unscales.
_IMPLEMENTATION_OPTIONS = ("fused", "foreach", "capturable")
_MUON_DEFAULTS = (
    "lr",
    "weight_decay",
    "max_grad_norm",
    "weight_update",
    "state_dtype",
    "seed",
    "ema_decay",
)


def _why_irreplaceable(trainer: Any) -> str | None:
    built = trainer.optimizer
    if type(built) is not torch.optim.AdamW:
        return f"it builds a {type(built).__name__}, not torch's AdamW"
    if built.state or has_step_hooks(built) or trainer.lr_scheduler is not None:
        return "it gives torch's AdamW a scheduler, hooks or state as it builds it"
    return None


def _group_options(group: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Those of `checked_options` that this group takes."""
    others = {"step_in_backward", "algorithm", "adamw_modules", "muon_modules"}
    others.update(ADAMW_ONLY if group.get("algorithm") == "muon" else ["momentum"])
    return {key: value for key, value in options.items() if key not in others}


def _on_the_trainers_groups(trainer: Any, options: dict[str, Any]) -> FusedOptimizer:
    def own(settings: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in settings.items() if key not in _IMPLEMENTATION_OPTIONS}
        return kept | _group_options(settings, options)

    groups = list(map(own, trainer.optimizer.param_groups))
    defaults = own(trainer.optimizer.defaults)
    if options.get("algorithm") != "muon":
        return AdamW(groups, **defaults)
    kinds = chosen_kinds(trainer.model, options, trainer._resumed_from)
    pieces = [piece for group in groups for piece in split_by_kind(group, kinds)]
    shared = {key: defaults[key] for key in _MUON_DEFAULTS if key in defaults}
    return Muon(pieces, adjust_lr_fn="match_rms_adamw", **shared)


def _built_and_replaced(trainer: Any, build: Callable[[], Any]) -> Any:
    """The trainer builds torch's AdamW in its own way, and ours then takes over those groups."""
    outer_options = trainer._options_in_build
    args = trainer.args
    options = outer_options or checked_options(trainer)
    if options is None or trainer.optimizer is not None:
        return build()
    optim_args = args.optim_args
    args.optim_args = None  # transformers would fail to parse them
    trainer._options_in_build = options  # `build` may come back here, through a base class
    try:
        built = build()
    finally:
        args.optim_args = optim_args
        trainer._options_in_build = outer_options
    if trainer.optimizer is None:
        trainer.optimizer = built
    if trainer.optimizer is not trainer._own_optimizer:
        if reason := _why_irreplaceable(trainer):
            trainer.optimizer = None
            trainer._give_up(reason)
            trainer.optimizer = built
            return built
        ours = _on_the_trainers_groups(trainer, options)
        trainer.optimizer = trainer._own_optimizer = ours
    trainer._apply_options(trainer.optimizer)
    return trainer.optimizer


class _Insisting:
    """A mixin that precedes the trainer's class, whose `create_optimizer` may skip its base's."""

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        build = super().create_optimizer  # type: ignore[misc]
        return _built_and_replaced(self, lambda: build(*args, **kwargs))


class _KeepingOptions(transformers.TrainerCallback):
    """It runs even for a trainer whose `training_step` does not call its base class's."""

    def __init__(self, trainer: "WithAdamW") -> None:
        self.trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        """Any checkpoint has been loaded by now, and the arguments outrank it."""
        if (optimizer := self.trainer._our_optimizer()) is not None:
            self.trainer._apply_options(optimizer)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if self.trainer._steps_in_backward() and not self.trainer._stepped_in_backward:
            raise RuntimeError("step_in_backward needs your training_step to call its base class's")


class WithAdamW(transformers.Trainer):
    """Steps with `fusestep.AdamW`."""

    _own_optimizer: FusedOptimizer | None = None
    _options_in_build: dict[str, Any] | None = None
    _expects_ours = False  # whether the arguments asked for it, and nothing has said otherwise
    _stepped_in_backward = False
    _resumed_from: str | None = None

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._resumed_from = kwargs.get("resume_from_checkpoint")  # it builds the optimizer
        callback = _KeepingOptions(self)
        self.add_callback(callback)
        try:
            return super()._inner_training_loop(*args, **kwargs)
        finally:
            self._resumed_from = None
            self.remove_callback(callback)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer = self._our_optimizer()
        # First, since a checkpoint that has a scheduler and lacks this file passes for one of 0.3.
        if isinstance(optimizer, Muon) and self.args.should_save:
            save_kinds(self.model, optimizer.param_groups, output_dir)
        super()._save_optimizer_and_scheduler(output_dir)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        build = super().create_optimizer
        return _built_and_replaced(self, lambda: build(*args, **kwargs))

    def _give_up(self, reason: str) -> None:
        message = f"the trainer cannot use fusestep.AdamW: {reason}"
        if isinstance(self, _Insisting) or asks_for_ours(self.args.optim_args):
            raise ValueError(message)
        self._expects_ours = False
        warnings.warn(f"fusestep: {message}", stacklevel=2)

    def _apply_options(self, optimizer: FusedOptimizer) -> None:
        options = checked_options(self) or {}
        for group in optimizer.param_groups:
            group.update(_group_options(group, options))

    def _steps_in_backward(self) -> bool:
        """Checked at each step, since a callback may set a `max_grad_norm` that cannot apply."""
        if self._our_optimizer() is None:
            return False
        options = checked_options(self)
        return bool(options and options.get("step_in_backward"))

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._our_optimizer()
        if optimizer is None:
            if self._expects_ours:
                self._give_up("it builds its own optimizer")
            return super().training_step(*args, **kwargs)
        in_backward = self._steps_in_backward() and self.accelerator.sync_gradients
        self._stepped_in_backward = in_backward
        if not in_backward:
            return super().training_step(*args, **kwargs)
        # The accelerator owns any scaler, and any wrapper that would average the gradients.
        accelerator = self.accelerator
        is_alone = accelerator.distributed_type == "NO" or accelerator.is_fsdp2
        final = is_alone and accelerator.scaler is None
        with optimizer.step_in_backward(gradients_are_final=final):
            return super().training_step(*args, **kwargs)

    def _our_optimizer(self) -> FusedOptimizer | None:
        unwrapped = getattr(self.optimizer, "optimizer", self.optimizer)
        return self._own_optimizer if unwrapped is self._own_optimizer else None

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._stepped_in_backward:  # The trainer found no gradients, and would log a norm of 0.
            logs = {name: value for name, value in logs.items() if name != "grad_norm"}
        super().log(logs, *args, **kwargs)


def use_adamw(trainer: Any) -> Any:
    """Make any transformers or TRL trainer step with `fusestep.AdamW`.

    It takes over the groups and options of the AdamW that the trainer builds. The trainer's
    `optim_args` give the rest; "algorithm=muon" makes it a `fusestep.Muon`.
    Call it before `train`. The trainer is changed in place, and returned.

    Examples:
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
    if reason := _obstacle(trainer):
        raise ValueError(f"the trainer cannot use fusestep.AdamW: {reason}")
    require_private_methods()
    checked_options(trainer)
    if not isinstance(trainer, _Insisting):
        # `WithAdamW` is last, so that the trainer's own overrides still run first.
        kind = type(trainer)
        bases: tuple[type, ...] = (kind, WithAdamW)
        if kind is transformers.Trainer:
            bases = (WithAdamW,)
        elif issubclass(kind, WithAdamW):
            bases = (kind,)
        # TRL goes by the class's name.
        trainer.__class__ = type(
            kind.__name__, (_Insisting, *bases), {"__module__": kind.__module__}
        )
    trainer._expects_ours = True
    return trainer
