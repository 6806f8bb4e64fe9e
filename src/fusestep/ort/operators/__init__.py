"""Operators as graph nodes. Importing a module adds its own to the table."""

from . import (  # noqa: F401
    arithmetic,
    gradients,
    indexing,
    layers,
    losses,
    noise,
    optimizers,
    recurrent,
    resizing,
    sequences,
    windows,
)
from .links import link_gradients
from .registry import OPERATORS, STAND_INS, Operator
from .stand_ins import CHECKED_IN_ONNX

__all__ = ["CHECKED_IN_ONNX", "OPERATORS", "STAND_INS", "Operator", "link_gradients"]
