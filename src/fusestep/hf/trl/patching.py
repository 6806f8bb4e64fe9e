"""`patch_trl` and `unpatch_trl`.

TRL's trainers reach their heads through two private autograd functions. Where its modules look
those up, they find stand-ins with the same `apply`. Only GKDTrainer has a loss of its own. Two
trainers also say how they will use the scores, so that forward can prepare their gradient.
"""

import functools
import importlib
import importlib.util
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._extras import require_extra
from ..._kernels import use_backend
from .coverage import note_use, watched_train
from .losses import (
    OPTIONAL_OUTPUTS,
    chunked_divergence,
    chunked_log_probs,
    expected_use,
    generalized_jsd,
)

OLDEST, NEWEST = (1, 17), (1, 20)
_FUNCTIONS: dict[Any, tuple[str, str]] = {
    chunked_log_probs: ("trl.trainer.utils", "_ChunkedLogProbFunction"),
    chunked_divergence: ("trl.trainer.distillation_trainer", "ChunkedDivergenceFunction"),
}
# In both modules, this says whether TRL drops the masked rows before it calls the function.
_DROPS_MASKED_ROWS = "_use_triton"


def _use_in_sft(trainer: Any) -> str | None:
    return "sum" if getattr(trainer.args, "loss_type", "nll") != "dft" else None


def _use_in_grpo(trainer: Any) -> str | None:
    options = ("entropy_coef", "use_adaptive_entropy")
    return "any" if any(getattr(trainer.args, option, False) for option in options) else None


_USES = {
    ("trl.trainer.sft_trainer", "SFTTrainer"): _use_in_sft,
    ("trl.trainer.grpo_trainer", "GRPOTrainer"): _use_in_grpo,
}

Attribute = tuple[Any, str, Any]  # an owner, a name and a value
_originals: list[Attribute] = []
_INHERITED = object()


def patch_trl(*, allow_untested: bool = False) -> None:
    """Run the losses of TRL's trainers on fusestep's kernels, from their next step on.

    What it replaces is private to TRL. So it first checks those functions' arguments, and their
    results on a small case. If they are not as expected, it raises and changes nothing.

    Args:
        allow_untested: Accept a version of TRL other than 1.17 to 1.20, if it passes those checks.

    Examples:
        >>> patch_trl()  # now build any of TRL's trainers, and train
        >>> unpatch_trl()
    """
    if _originals:
        return
    require_extra("trl", "fusestep.hf.patch_trl", "trl")
    version = importlib.import_module("trl").__version__
    refusal = f"fusestep cannot patch TRL {version}, and has left it as it was"
    if not allow_untested and not OLDEST <= tuple(map(int, version.split(".")[:2])) <= NEWEST:
        known = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
        raise RuntimeError(
            f"{refusal}: it knows only {known}. For a newer one, try patch_trl(allow_untested=True)"
        )
    try:
        replacements = list(_replacements())
    except Exception as error:
        raise RuntimeError(f"{refusal}: a loss is not as expected. {error}") from error
    for owner, name, value in replacements:
        _originals.append((owner, name, vars(owner).get(name, _INHERITED)))
        setattr(owner, name, value)


def unpatch_trl() -> None:
    """Undo `patch_trl`, if it is in force.

    Examples:
        >>> unpatch_trl()
    """
    while _originals:
        owner, name, value = _originals.pop()
        if value is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, value)


class _StandIn:
    def __init__(self, ours: Any, theirs: Any) -> None:
        self.ours = ours
        self.theirs = theirs

    def apply(self, *arguments: Any) -> Any:
        note_use()
        if not any(hasattr(argument, "ds_id") for argument in arguments):
            return self.ours(*arguments)
        warnings.warn(
            "fusestep: DeepSpeed ZeRO-3 frees the head before backward needs it again, "
            "so TRL's own loss runs",
            stacklevel=1,  # one place, so that Python shows it once
        )
        return self.theirs.apply(*arguments)


def _replacements() -> Iterator[Attribute]:
    for ours, (module_name, name) in _FUNCTIONS.items():
        module = importlib.import_module(module_name)
        theirs = getattr(module, name)
        drops = getattr(module, _DROPS_MASKED_ROWS)
        _check(name, ours, _parameters(theirs.forward)[1:], theirs.apply)
        yield module, name, _StandIn(ours, theirs)
        yield module, _DROPS_MASKED_ROWS, lambda on, drops=drops: on.type == "cpu" or drops(on)

    for (module_name, name), use_of in _USES.items():
        trainer = getattr(importlib.import_module(module_name), name)
        yield trainer, "compute_loss", _announcing(trainer.compute_loss, use_of)

    base = importlib.import_module("trl.trainer.base_trainer")._BaseTrainer
    yield base, "train", watched_train(base)

    with warnings.catch_warnings(action="ignore"):  # that the module is experimental
        if importlib.util.find_spec("trl.experimental.gkd") is None:
            return
        trainer = importlib.import_module("trl.experimental.gkd").GKDTrainer
    stock = trainer.generalized_jsd_loss
    _check("GKDTrainer.generalized_jsd_loss", generalized_jsd, _parameters(stock), stock)

    def loss(*args: Any, **kwargs: Any) -> Any:
        note_use()
        result = generalized_jsd(*args, **kwargs)
        return stock(*args, **kwargs) if result is NotImplemented else result

    yield trainer, "generalized_jsd_loss", staticmethod(loss)


def _announcing(compute_loss: Any, use_of: Callable[[Any], str | None]) -> Any:
    """The trainer's own method. Being wrong about its use would cost time, and change no result."""

    @functools.wraps(compute_loss)
    def announced(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        previous = expected_use.set(use_of(trainer))
        try:
            return compute_loss(trainer, *args, **kwargs)
        finally:
            expected_use.reset(previous)

    return announced


def _parameters(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]


@contextmanager
def _as_if_without_zero_3() -> Iterator[None]:
    """Once its arguments exist, TRL takes any head for DeepSpeed's, and tries to gather it."""
    from transformers.integrations import deepspeed

    is_enabled = deepspeed.is_deepspeed_zero3_enabled
    deepspeed.is_deepspeed_zero3_enabled = lambda: False
    try:
        yield
    finally:
        deepspeed.is_deepspeed_zero3_enabled = is_enabled


def _check(name: str, ours: Any, parameters: list[tuple[str, Any]], theirs: Any) -> None:
    if parameters != _parameters(ours):
        raise ValueError(f"{name} takes {[parameter for parameter, _ in parameters]}")
    # The reference back end compiles nothing.
    with (
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        use_backend("reference"),
        _as_if_without_zero_3(),
    ):
        values = torch.arange(60, dtype=torch.float32).square().sin()
        head = values[:12].view(4, 3), values[12:33].view(7, 3), values[33:40]
        teacher = values[40:44].view(4, 1), values[44:51].view(7, 1), values[51:58]
        ids = torch.tensor([[0, 2, -1], [1, 1, 5], [6, 3, 2], [3, -1, -1]])
        cases: dict[Any, tuple[Any, ...]] = {
            chunked_log_probs: (*head, ids[:, 0], 0.7, 4, 1.5, 2.0, OPTIONAL_OUTPUTS, ids, ids),
            chunked_divergence: (*head, *teacher, 0.3, 0.7, 2.0, 1.5, 3.0, 2.5),
            generalized_jsd: (*values.view(2, 2, 3, 5), ids[:2] * 100, 0.3, 0.7),
        }
        torch.testing.assert_close(
            ours(*cases[ours]),
            theirs(*cases[ours]),
            atol=1e-3,
            rtol=0,
            msg=f"{name} gives other results",
        )
