"""Brings labels to the host, where the loss can find the ignored rows, and keeps the device busy.

The copy is queued before the model's layers and awaited at its loss. By then the device has all of
those layers to run while the host carries on. A loss function shifts the labels on the device, so
what it does to them is noted, and then done to the copy too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._kernels.transfers import is_capturing
from .._torch import version

# Each gives the same on any device, and changes nothing in place.
_REPEATABLE = {F.pad, Tensor.__getitem__, Tensor.contiguous, Tensor.clone, Tensor.long}
_REPEATABLE |= {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.roll, torch.roll}


class _Twin(NamedTuple):
    tensor: Tensor
    version: int | None
    on_host: Callable[[], Tensor]


class HostLabels(TorchFunctionMode):
    """Knows the host's twin of some labels, and of what is made of them while it is `following`."""

    def __init__(self, labels: Tensor, on_host: Callable[[], Tensor]) -> None:
        super().__init__()
        self._twins = [_Twin(labels, version(labels), on_host)]

    def following(self) -> AbstractContextManager[Any]:
        return self

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        is_move = function is Tensor.to and type(result) is Tensor and result.dtype is args[0].dtype
        can_repeat = is_move or function in _REPEATABLE
        source = self._twin_of(args[0]) if can_repeat else None
        if source is not None:
            if is_move:
                self._twins.append(_Twin(result, version(result), source))
            elif not _has_tensors([*args[1:], *kwargs.values()]):
                twin = _Twin(
                    result, version(result), lambda: function(source(), *args[1:], **kwargs)
                )
                self._twins.append(twin)
        return result

    def _twin_of(self, target: Any) -> Callable[[], Tensor] | None:
        if type(target) is not Tensor or target.is_floating_point():
            return None
        for tensor, seen, on_host in self._twins:
            if seen is not None and version(tensor) == seen and _are_the_same(target, tensor):
                return lambda: on_host().reshape(target.shape)
        return None

    def on_host(self, target: Tensor) -> Tensor:
        """The twin of these labels. Others are left as they are."""
        twin = self._twin_of(target)
        return target if twin is None else twin()


class LabelsAsTheyAre:
    def following(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def on_host(self, target: Tensor) -> Tensor:
        return target


def _has_tensors(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_has_tensors, value))
    if isinstance(value, slice):
        return _has_tensors([value.start, value.stop, value.step])
    return isinstance(value, Tensor)


def _are_the_same(a: Tensor, b: Tensor) -> bool:
    """In any shape."""
    if a is b:
        return True
    are_flat = a.is_contiguous() and b.is_contiguous() and not a.is_meta
    return are_flat and (a.data_ptr(), a.numel(), a.dtype) == (b.data_ptr(), b.numel(), b.dtype)


def send_to_host(labels: Tensor) -> HostLabels | LabelsAsTheyAre:
    """A compiled or captured graph must do the same work whatever the labels are."""
    is_graphed = torch.compiler.is_compiling() or is_capturing()
    if is_graphed or type(labels) is not Tensor or not labels.is_cuda or labels.is_inference():
        return LabelsAsTheyAre()
    copy = labels.to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream(labels.device).record_event()

    def arrived() -> Tensor:
        arrival.synchronize()
        return copy

    return HostLabels(labels, arrived)
