"""Hands checked updates to their back ends."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backend_for, reference
from ..contract import Backend, UpdateBatch, UpdateEntry
from ..reference.sums import widest_dtype
from ..tensors.memory import is_dense
from .checks import Updates, checked_updates, out_of_order
from .columns import Column, take


class Launch(NamedTuple):
    """What a back end's update takes, but for the algorithm's own options."""

    backend: Backend
    batch: UpdateBatch
    grad_factor: Tensor | None  # 0-D and wide
    skip: Tensor | None  # 0-D bool


def launches(
    updates: Updates,
    grad_factor: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    chosen: range | None = None,
    writes_gradients: bool = False,
) -> Iterator[Launch]:
    """For all of these updates, or the `chosen` ones. Run each under `no_grad` before the next.

    Most updates share one launch. A staged one has its own, on copies that are then written back.
    """
    batch, device = updates.batch, updates.batch.device
    backend = reference if updates.wrapped else backend_for(device)
    if grad_factor is not None:
        grad_factor = grad_factor.to(device, widest_dtype(device))
    if skip is not None:
        skip = skip.to(device)
    rows = range(len(batch.table)) if chosen is None else chosen
    written = [role for role in batch.tensors if role != "grad" or writes_gradients]
    changed = chain(*(batch.tensors[role][rows.start : rows.stop] for role in written))
    torch.autograd.graph.increment_version(list(changed))

    staged = sorted(updates.staged.intersection(rows)) if updates.staged else []
    if direct := [row for row in rows if row not in updates.staged] if staged else rows:
        yield Launch(backend, _part(batch, direct), grad_factor, skip)
    for row in staged:
        originals = {role: column[row] for role, column in batch.tensors.items()}
        copies = _dense_copies(originals)
        entry = UpdateEntry(*batch.table[row].tolist())
        columns = {role: Column.of([tensor]) for role, tensor in (originals | copies).items()}
        (dense,) = checked_updates(
            columns, lambda role, _: f"a copy of {role}", [entry.stream], [entry.first_element]
        )
        yield Launch(backend, dense.batch, grad_factor, skip)
        for role in copies.keys() & written:
            originals[role].copy_(copies[role])


def _part(batch: UpdateBatch, rows: Sequence[int]) -> UpdateBatch:
    if len(rows) == len(batch.table):
        return batch
    tensors = {role: take(column, rows) for role, column in batch.tensors.items()}
    return UpdateBatch(batch.device, batch.dtypes, batch.table[rows], tensors)


def _dense_copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of those that are out of order. The weight's order is kept, where a kernel can take it."""
    model = tensors["weight"]
    if "scales" in tensors or not is_dense(model):
        model = model.contiguous()
    copies = {}
    for role, tensor in out_of_order(tensors, model).items():
        if model.is_contiguous():  # the scales have a shape of their own
            copies[role] = tensor.new_empty(tensor.shape).copy_(tensor)
        else:
            copies[role] = torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)
    return copies
