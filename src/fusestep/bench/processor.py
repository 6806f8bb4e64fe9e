"""The processor's peak rate of arithmetic, and the size of the pages that a contender gets."""

import ctypes
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from .._kernels.cpu.build import kernel, processor_features
from .._kernels.cpu.jobs import PeakJob
from .._kernels.cpu.threads import launch, pack
from .timing import Contender

_PR_SET_THP_DISABLE = 41


def at_the_peak(flops: int) -> Contender:
    """Does that many float32 operations on every thread there is, and touches no memory."""
    lanes = 16 if "+avx512f" in processor_features() else 8
    job = PeakJob(products=flops // 2, blocks=1024)

    def run() -> tuple[()]:
        launch(kernel("multiply_adds", lanes), pack(job), job.blocks, results=1)
        return ()

    return Contender(run)


def ask_for_huge_pages() -> bool:
    """Whether torch will use them. It reads the variable when it allocates its first tensor."""
    return sys.platform == "linux" and os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1") == "1"


def on_small_pages(contender: Contender) -> Contender:
    """As it runs without `THP_MEM_ALLOC_ENABLE`, where Linux gives huge pages only on request."""
    prctl = ctypes.CDLL(None).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]

    def run() -> Sequence[Tensor]:
        prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
        try:
            return contender.run()
        finally:
            prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)

    return replace(contender, run=run)
