"""The names of `onnxruntime.training.api`, at the same path."""

from .module import Module
from .optimizer import LinearLRScheduler, Optimizer
from .state import CheckpointState

__all__ = ["CheckpointState", "LinearLRScheduler", "Module", "Optimizer"]
