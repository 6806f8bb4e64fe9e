"""Adam and AdamW, their state and their checkpoints."""

from .adam import Adam, AdamW

__all__ = ["Adam", "AdamW"]
