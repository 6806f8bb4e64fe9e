"""Operators as graph nodes: inputs by position, attributes by keyword."""

# Each module registers its own.
from . import arithmetic, gradients, indexing, layers, losses, optimizers, windows  # noqa: F401
from .registry import OPERATORS, REPLACEMENTS, Operator, Replacement
from .windows import with_pooled_inputs

__all__ = ["OPERATORS", "REPLACEMENTS", "Operator", "Replacement", "with_pooled_inputs"]
