"""TRL's trainers on the fused losses. See docs/trl.md."""

from .patching import patch_trl, unpatch_trl

__all__ = ["patch_trl", "unpatch_trl"]
