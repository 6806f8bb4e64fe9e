"""Adam, AdamW and Muon, their state and their checkpoints."""

from .adam import Adam, AdamW
from .muon import Muon, muon_groups

__all__ = ["Adam", "AdamW", "Muon", "muon_groups"]
