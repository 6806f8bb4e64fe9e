"""Says so if one of TRL's trainers computes its loss in a way that `patch_trl` does not reach."""

import functools
import warnings
from typing import Any

from transformers import TrainerCallback

from ..patch_state import language_model, patch_of

_was_used = False


def note_use() -> None:
    global _was_used
    _was_used = True


class _Watch(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.trainer_name = type(trainer).__name__
        self.has_looked = False

    def on_step_end(self, *args: Any, model: Any = None, **kwargs: Any) -> None:
        if self.has_looked:
            return
        patch = patch_of(model)
        is_fused = _was_used or (patch is not None and patch.has_trained and not patch.shortfall)
        if not is_fused and language_model(model) is not None:
            warnings.warn(
                f"fusestep: {self.trainer_name} computes its loss from whole logits, in a way "
                "that patch_trl does not replace, so its head is not fused",
                stacklevel=1,
            )
        self.has_looked = True


def watched_train(base: Any) -> Any:
    """For the base class of TRL's trainers. It looks at what the first step has used."""
    train = base.train

    @functools.wraps(train)
    def watched(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        global _was_used
        _was_used = False
        watch = _Watch(trainer)
        trainer.add_callback(watch)
        try:
            return train(trainer, *args, **kwargs)
        finally:
            trainer.remove_callback(watch)

    return watched
