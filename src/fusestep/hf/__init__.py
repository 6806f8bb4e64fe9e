"""Hugging Face models, Trainer and TRL on the fused kernels. See docs/huggingface.md."""

from typing import TYPE_CHECKING, Any

from .._extras import require_extra

require_extra("hf", "fusestep.hf", "transformers")

from .head_inputs import before_head  # noqa: E402
from .patching import count_tokens, loss_only, patch, status, unpatch  # noqa: E402
from .trl import patch_trl, unpatch_trl  # noqa: E402

if TYPE_CHECKING:
    from .trainer import Seq2SeqTrainer, Trainer, use_adamw

__all__ = [
    "Seq2SeqTrainer",
    "Trainer",
    "before_head",
    "count_tokens",
    "loss_only",
    "patch",
    "patch_trl",
    "status",
    "unpatch",
    "unpatch_trl",
    "use_adamw",
]


def __getattr__(name: str) -> Any:
    if name in ("Seq2SeqTrainer", "Trainer", "use_adamw"):  # slow to import, and need accelerate
        require_extra("hf", f"fusestep.hf.{name}", "accelerate")
        from . import trainer

        return getattr(trainer, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
