"""Hands checked updates to their back ends."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backend_for, reference
from ..contract import COLUMN, LABELS, Backend, Tracking, UpdateBatch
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
    chosen: Sequence[int] | None = None,
    only_reads: Collection[str] = ("grad",),
) -> Iterator[Launch]:
    """For all of these updates, or the `chosen` ones. Run each under `no_grad` before the next.

    Most updates share one launch. A staged one has its own, on copies that are then written back.
    """
    batch = updates.batch
    device = batch.device
    backend = reference if updates.wrapped else backend_for(device)
    if grad_factor is not None:
        grad_factor = grad_factor.to(device, widest_dtype(device))
    if skip is not None:
        skip = skip.to(device)
    rows = range(len(batch.table)) if chosen is None else chosen
    written = [role for role in batch.tensors if role not in only_reads]
    changed = chain(*(take(batch.tensors[role], rows) for role in written))
    torch.autograd.graph.increment_version(list(changed))

    staged = sorted(updates.staged.intersection(rows)) if updates.staged else []
    if direct := [row for row in rows if row not in updates.staged] if staged else rows:
        yield Launch(backend, _part(batch, direct), grad_factor, skip)
    for row in staged:
        originals = {role: column[row] for role, column in batch.tensors.items()}
        copies = _dense_copies(originals)
        tensors = {role: [tensor] for role, tensor in (originals | copies).items()}
        (dense,) = with_tensors(updates, [row], tensors)
        yield Launch(backend, dense.batch, grad_factor, skip)
        for role in copies.keys() & written:
            originals[role].copy_(copies[role])


def with_tensors(
    updates: Updates, rows: Sequence[int], tensors: Mapping[str, list[Tensor]]
) -> list[Updates]:
    """Those `rows`, with their labels and their tracking, but with these tensors and no others."""
    batch = updates.batch
    columns = {role: Column.of(column) for role, column in tensors.items()}
    labels = {label: batch.table[rows, COLUMN[label]].tolist() for label in LABELS}
    checked = checked_updates(columns, lambda role, _: f"a kernel's {role}", **labels)
    return [tracked(each, batch.tracking) for each in checked]


def tracked(updates: Updates, tracking: Tracking) -> Updates:
    return updates._replace(batch=updates.batch._replace(tracking=tracking))


def _part(batch: UpdateBatch, rows: Sequence[int]) -> UpdateBatch:
    if len(rows) == len(batch.table):
        return batch
    tensors = {role: take(column, rows) for role, column in batch.tensors.items()}
    return batch._replace(table=batch.table[rows], tensors=tensors)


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
