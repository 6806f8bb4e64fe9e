"""Starts a kernel on a tensor's own device and the current stream, and gets tables there."""

import functools
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from ..plan import Call
from .maths import INTERPRETED
from .tiles import WARP

TRITON_DTYPES = {
    None: None,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.int16: tl.int16,
    torch.uint8: tl.uint8,
}


def loss_options(call: Call, transforms: bool) -> dict[str, Any]:
    _, tuning = call.placement
    # Fusing scale * x - top would leave the largest logit a rounding error away from 0.
    return {"num_warps": tuning.warps, "enable_fp_fusion": not transforms}


def compiler_options(
    lanes: int, num_warps: int = 4, enable_fp_fusion: bool = True, **constants: Any
) -> dict[str, Any]:
    """For a device with so many lanes a warp. Triton's default for fusion differs by version."""
    # Tiles are cut for a number of threads, and `num_warps` counts those in 32s. ROCm may have 64.
    warps = max(1, num_warps * WARP // lanes)
    return {"num_warps": warps, "enable_fp_fusion": enable_fp_fusion, **constants}


@functools.cache
def _lanes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).warp_size


def launch(
    kernel: Any, device: torch.device, programs: int, *arguments: Any, **options: Any
) -> None:
    if programs == 0:
        return
    if device.type == "cuda":
        with torch.cuda.device(device.index):
            options = compiler_options(_lanes(device), **options)
            kernel[(programs,)](*arguments, **options)
    elif INTERPRETED.value:
        with np.errstate(all="ignore"):  # a GPU does not warn about infinities either
            kernel[(programs,)](*arguments, **compiler_options(WARP, **options))
    else:
        raise ValueError(
            f"the gpu back end got a tensor on {device}: expected CUDA, or TRITON_INTERPRET=1"
        )


class _GraphMemory:
    """Pinned memory for the tables of captured steps.

    A CUDA graph copies from the same host address at every replay, so this is never reused. It is
    reserved ahead, during warm-up, because allocating pinned memory can break a capture.
    """

    WORDS = 1 << 18

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []
        self._used = 0

    def reserve(self, words: int) -> None:
        if not self._blocks or self._used + words > len(self._blocks[-1]):
            size = max(self.WORDS, words)
            self._blocks.append(torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=True))
            self._used = 0

    def keep(self, table: Tensor) -> Tensor:
        self.reserve(len(table))
        self._used += len(table)
        return self._blocks[-1][self._used - len(table) : self._used].copy_(table)


_graph_memory = _GraphMemory()


def upload(device: torch.device, *arrays: np.ndarray) -> Tensor:
    """The int64 arrays, end to end, in one asynchronous copy."""
    table = torch.from_numpy(np.concatenate([array.ravel() for array in arrays]))
    if device.type != "cuda":
        return table
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            return _graph_memory.keep(table).to(device, non_blocking=True)
        _graph_memory.reserve(_GraphMemory.WORDS // 2)
        return table.pin_memory().to(device, non_blocking=True)
