"""In place of `onnxruntime.training` 1.19.2. See docs/onnxruntime.md."""

from . import api
from .api import CheckpointState, LinearLRScheduler, Module, Optimizer

__all__ = ["CheckpointState", "LinearLRScheduler", "Module", "Optimizer", "api"]
