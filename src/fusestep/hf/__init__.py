"""Hugging Face causal LMs and Trainer, on the fused kernels. See docs/huggingface.md."""

from typing import TYPE_CHECKING, Any

from .._extras import require_extra

require_extra("hf", "fusestep.hf", "transformers")

from .patching import patch, unpatch  # noqa: E402

if TYPE_CHECKING:
    from .trainer import Trainer

__all__ = ["Trainer", "patch", "unpatch"]


def __getattr__(name: str) -> Any:
    if name == "Trainer":  # slow to import, and needs accelerate
        require_extra("hf", "fusestep.hf.Trainer", "accelerate")
        from .trainer import Trainer

        return Trainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
