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


def taken_from_caller(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """For an argument that may lie on the host while the work is on a GPU.

    The result is then a copy, since a loop may refill its buffer before backward reads it again.
    """
    if not tensor.is_cpu or device.type != "cuda":
        return tensor
    refuse_host_read_in_capture(name, tensor, f"put it on {device}")
    return tensor.clone()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor's present values on the device. The host does not wait for a GPU to take them."""
    if tensor.device == device:
        return tensor
    if not tensor.is_cpu or device.type != "cuda":
        return tensor.to(device)
    if torch.compiler.is_compiling():
        return _upload_op(tensor, device)
    return _upload(tensor, device)


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    refuse_host_read_in_capture("an argument", tensor, f"put it on {device}")
    # A large copy from pageable memory waits for the device. One from pinned memory is made later,
    # so that memory must be ours, which nobody refills.
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


# A compiler would drop the pinned copy, since it changes no value.
_upload_op = torch.library.custom_op(
    "fusestep::upload", _upload, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
_upload_op.register_fake(lambda tensor, device: tensor.new_empty(tensor.shape, device=device))
_upload_op.register_autograd(lambda _, upstream: (upstream.cpu(), None))
