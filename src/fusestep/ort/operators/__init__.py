"""Operators as graph nodes. Importing a module adds its own to the table."""

from . import (  # noqa: F401
    arithmetic,
    gradients,
    indexing,
    layers,
    losses,
    optimizers,
    recurrent,
    resizing,
    selection,
    windows,
)
from .links import link_gradients
from .registry import OPERATORS, Operator

__all__ = ["OPERATORS", "Operator", "link_gradients"]
