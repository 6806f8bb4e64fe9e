"""Brings labels to the host, where the loss can find the ignored rows, and keeps the device busy.

The copy is queued before the model's layers and awaited at its head. By then the device has all of
those layers to run while the host carries on.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def _may_wait_for(labels: Tensor) -> bool:
    """A graph must do the same work whatever the labels are."""
    return (
        not torch.compiler.is_compiling()
        and type(labels) is Tensor
        and labels.is_cuda
        and not torch.cuda.is_current_stream_capturing()
    )


def send_to_host(labels: Tensor) -> Callable[[], Tensor]:
    """The result gives the labels: on the host if that can be, and otherwise where they are."""
    if not _may_wait_for(labels):
        return lambda: labels
    copy = labels.to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream(labels.device).record_event()

    def receive() -> Tensor:
        arrival.synchronize()
        return copy

    return receive
