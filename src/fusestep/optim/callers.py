"""Two of torch's wrappers withhold something that the optimizer needs. The call stack has it."""

import sys
from types import FrameType
from typing import Any

import torch


def enclosing_zero_optimizer() -> Any:
    """The ZeroRedundancyOptimizer that is now building its local optimizer, if one is.

    It hands over this rank's share of the parameters as if they were all, which would make the
    clip norm a local one, in silence.
    """
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame: FrameType | None = sys._getframe()
    while module is not None and frame is not None:
        if frame.f_globals is vars(module):
            caller = frame.f_locals.get("self")
            if isinstance(caller, module.ZeroRedundancyOptimizer):
                return caller
        frame = frame.f_back
    return None


def is_grad_scaler_step(frame: FrameType) -> bool:
    """On an overflow, `GradScaler.step` returns without a word to an optimizer that it skips."""
    return frame.f_code is torch.amp.GradScaler.step.__code__
