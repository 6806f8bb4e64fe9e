"""In place of `onnxruntime.training.api` 1.19.2. See docs/onnxruntime.md."""

from .module import Module
from .optimizer import LinearLRScheduler, Optimizer
from .state import CheckpointState

__all__ = ["CheckpointState", "LinearLRScheduler", "Module", "Optimizer"]
