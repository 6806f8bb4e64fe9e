"""Labels that are out of range."""

import torch
from torch import Tensor

from .._torch import assert_async, in_torch_func
from .tensors.memory import is_wrapper


def bad_labels(target: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    bad = (target < 0) | (target >= classes)
    return bad if ignore_index is None else bad & (target != ignore_index)


def assert_on_device(labels_are_good: Tensor) -> None:
    """Fails without making the host wait, as torch's own GPU losses do."""
    assert_async(labels_are_good, "target holds a label that is out of bounds")


def check_ids(ids: Tensor, live: Tensor, classes: int) -> None:
    """`ids` has one more axis than `live`. Those of ignored rows may be anything."""
    bad = bad_labels(ids, classes, -1) & live.unsqueeze(-1)
    if not can_be_read(bad):
        assert_async(~bad.any(), "ids holds a class that is out of bounds")
    elif bad.any():
        position = bad.nonzero()[0].tolist()
        raise IndexError(
            f"ids holds {int(ids[tuple(position)])} at position {position}, which is out of "
            f"bounds: expected a class in [0, {classes}), or -1 as padding"
        )


def require(good: Tensor, kind: type[Exception], name: str, values: Tensor, problem: str) -> None:
    """Raise for the first of these values that is not good."""
    if in_torch_func():  # vmap allows no branch on a value, but indexing checks its bounds
        index = torch.where(good, 0, 1).reshape(-1)
        torch.zeros(1, device=good.device).gather(0, index)
    elif not can_be_read(good):
        assert_async(good.all(), f"{name} holds a value that {problem}")
    elif not good.all():
        position = (~good).nonzero()[0].tolist()
        value = values[tuple(position)].item()
        raise kind(f"{name} holds {value} at position {position}, which {problem}")


def can_be_read(tensor: Tensor) -> bool:
    """Whether the host is to check its values. If not, the device asserts them."""
    return not (asserts_on_device(tensor) or is_wrapper(tensor))


def asserts_on_device(tensor: Tensor) -> bool:
    """That spares a stall, or a break in a graph. Other devices, such as MPS, may be unable to."""
    return tensor.is_cuda or tensor.is_meta or torch.compiler.is_compiling()


def label_error(target: Tensor, classes: int, ignore_index: int | None) -> IndexError | None:
    """The error for the first label that is out of range, if there is one."""
    bad = bad_labels(target, classes, ignore_index)
    if not bad.any():
        return None
    position = tuple(bad.nonzero()[0].tolist())
    allowed = "" if ignore_index is None else f" or ignore_index ({ignore_index})"
    return IndexError(
        f"target holds the label {int(target[position])} at position {list(position)}, "
        f"which is out of bounds: expected a class in [0, {classes}){allowed}"
    )
