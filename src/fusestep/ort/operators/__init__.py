"""The training operators as graph nodes: inputs by position, attributes by keyword."""

from . import gradients, losses, optimizers  # noqa: F401  # each registers its own
from .registry import OPERATORS, Operator

__all__ = ["OPERATORS", "Operator"]
