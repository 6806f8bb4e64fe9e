"""Labels that are out of range."""

from torch import Tensor

from .._torch import assert_async


def bad_labels(target: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    bad = (target < 0) | (target >= classes)
    return bad if ignore_index is None else bad & (target != ignore_index)


def assert_on_device(labels_are_good: Tensor) -> None:
    """Fails without making the host wait, as torch's own GPU losses do."""
    assert_async(labels_are_good, "target holds a label that is out of bounds")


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
