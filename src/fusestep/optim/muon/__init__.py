"""Muon for a model's hidden matrices, with AdamW for the rest."""

from .groups import muon_groups
from .optimizer import Muon

__all__ = ["Muon", "muon_groups"]
