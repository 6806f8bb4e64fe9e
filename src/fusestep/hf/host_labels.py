"""Brings labels to the host, where the loss can find the ignored rows, and keeps the device busy.

The copy is queued before the model's layers and awaited at its loss. By then the device has all of
those layers to run while the host carries on.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._torch import version


def _may_wait_for(labels: Tensor) -> bool:
    """A graph must do the same work whatever the labels are."""
    return (
        not torch.compiler.is_compiling()
        and type(labels) is Tensor
        and labels.is_cuda
        and not torch.cuda.is_current_stream_capturing()
    )


def send_to_host(labels: Tensor) -> Callable[[Tensor], Tensor]:
    """The result gives the host's copy of these labels, in any shape. Others it leaves alone."""
    if not _may_wait_for(labels) or (sent := version(labels)) is None:
        return lambda target: target
    copy = labels.to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream(labels.device).record_event()

    def on_host(target: Tensor) -> Tensor:
        same = target is labels or (
            target.is_contiguous()
            and labels.is_contiguous()
            and (target.data_ptr(), target.numel()) == (labels.data_ptr(), labels.numel())
        )
        if not same or version(labels) != sent:
            return target
        arrival.synchronize()
        return copy.reshape(target.shape)

    return on_host
