"""Checks of the lists of classes that a row may have: `ids`, `support` and a `TopK`'s."""

import torch
from torch import Tensor

from ..._kernels.labels import require
from ..._kernels.transfers import taken_from_caller
from .arguments import LABEL_DTYPES, check_tensor


def checked_classes(name: str, classes: Tensor, logits: Tensor, may_be_on_host: bool) -> Tensor:
    """`target` has the shape of the logits' rows, and the others one more axis."""
    on_host = may_be_on_host and isinstance(classes, Tensor) and classes.is_cpu
    check_tensor(name, classes, None if on_host else logits.device)
    if classes.dtype not in LABEL_DTYPES:
        raise TypeError(f"{name} has dtype {classes.dtype}: expected integer classes")
    rows = list(logits.shape[:-1])
    more_axes = 0 if name == "target" else 1
    if classes.ndim != len(rows) + more_axes or list(classes.shape[: len(rows)]) != rows:
        expected = f"{rows} and one more axis" if more_axes else rows
        raise ValueError(
            f"{name} has shape {list(classes.shape)}: expected {expected}, for logits "
            f"{list(logits.shape)} with the classes last"
        )
    return taken_from_caller(name, classes.long(), logits.device)


def checked_list(name: str, ids: Tensor, live: Tensor | None, classes: int) -> Tensor:
    """The same ids, but that the rows that are not live are all padding."""
    if not (ids.shape[-1] and classes):
        raise ValueError(
            f"{name} has {ids.shape[-1]} ids a row, of {classes} classes: expected at least one"
        )
    ids = ids if live is None else ids.where(live.unsqueeze(-1), -1)
    expected = f"is out of bounds: expected a class in [0, {classes}), or -1 as padding"
    require((ids >= -1) & (ids < classes), IndexError, name, ids, expected)
    return ids.contiguous()


def first_places(ids: Tensor) -> tuple[Tensor, Tensor]:
    """For each id: where in its row it first comes, and whether that is where it stands."""
    ordered, places = ids.sort(stable=True)
    first = places.gather(-1, torch.searchsorted(ordered, ids))
    return first, first == torch.arange(ids.shape[-1], device=ids.device)
