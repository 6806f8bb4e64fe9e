"""What passes between the host and a GPU, and what a CUDA graph allows of that.

A graph replays the device's work alone. Whatever the host read or decided while it was captured
stays as it was then, so anything that may change must reach the kernels on the device.
"""

import torch
from torch import Tensor


def is_capturing() -> bool:
    """Whether this thread's CUDA work is being recorded in a graph, and not run."""
    if torch.compiler.is_compiling() or not torch.cuda.is_initialized():
        return False
    return torch.cuda.is_current_stream_capturing()


def refuse_host_read_in_capture(name: str, tensor: Tensor, remedy: str = "pass a number") -> None:
    """For a tensor whose values the host is about to use."""
    if is_capturing():
        raise RuntimeError(
            f"{name} is a tensor on {tensor.device} that the host must read, so a CUDA graph would "
            f"keep its present value at every replay: {remedy}"
        )
