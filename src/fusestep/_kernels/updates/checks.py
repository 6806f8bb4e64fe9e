"""Checks the tensors of many updates, so that a kernel may be given their addresses.

Every step checks everything, a column at a time, and nothing is remembered for the next.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..contract import (
    ARRAY_ROLES,
    COLUMN,
    ELEMENT_ROLES,
    FLOAT_DTYPES,
    MOMENTS,
    ROLES,
    UpdateBatch,
    UpdateDtypes,
    scales_shape,
)
from ..tensors.lists import extents_intersect, integers
from ..tensors.memory import (
    extent,
    is_dense,
    is_wrapper,
    is_wrapper_type,
    readable,
    require_disjoint,
    require_memory,
    require_writable,
    same_order,
)
from .columns import Column, differing_rows, rows_alike, rows_without, take

Namer = Callable[[str, int], str]  # from a role and a row, to what errors call that tensor


class Updates(NamedTuple):
    """Checked updates, with one device and one set of dtypes."""

    rows: Sequence[int]  # where they were in the columns that were checked
    name: Namer  # which goes by those rows
    batch: UpdateBatch
    # Of the tensors that are written: rows of (the first address, the one after the last).
    extents: np.ndarray
    wrapped: bool  # a tensor has no memory of its own, so only torch operations can update it
    staged: frozenset[int]  # the updates whose layouts differ or have gaps, and so need copies


def checked_updates(
    columns: Mapping[str, Column], name: Namer, **labels: list[int]
) -> list[Updates]:
    """`columns` has one for each role, and `labels` has a list for any of the `LABELS`."""
    _require_shapes(columns, name)
    _require_devices(columns, name)
    weights = columns["weight"]
    wrapped = _rows_with_wrappers(columns)
    result = []
    for rows in rows_alike(weights.devices, wrapped, *(c.dtypes for c in columns.values())):
        first = rows[0]
        dtypes = {role: column.dtypes[first] for role, column in columns.items()}
        _require_dtypes(dtypes, name, first)
        arrays = UpdateDtypes._make(map(dtypes.get, ARRAY_ROLES))
        tensors = {role: take(column.tensors, rows) for role, column in columns.items()}
        table = _table_of_sizes(tensors)
        for label, values in labels.items():
            table[:, COLUMN[label]] = take(values, rows)
        batch = UpdateBatch(weights.devices[first], arrays, table, tensors)
        extents, staged = _check_memory(batch, wrapped[first], name, rows)
        result.append(Updates(rows, name, batch, extents, wrapped[first], staged))
    return result


def _require_devices(columns: Mapping[str, Column], name: Namer) -> None:
    expected = columns["weight"].devices
    for role, column in columns.items():
        for row in differing_rows(column.devices, expected):
            raise ValueError(
                f"{name(role, row)} is on {column.devices[row]}: expected {expected[row]}"
            )


def _require_shapes(columns: Mapping[str, Column], name: Namer) -> None:
    """A step count needs no check, since only its first element is used."""
    roles = ["weight", *(role for role in columns if role != "weight" and role in ELEMENT_ROLES)]
    by_role = (map(attrgetter("shape"), columns[role].tensors) for role in roles)
    for row, shapes in enumerate(zip(*by_role, strict=True)):
        if shapes.count(shapes[0]) < len(roles):
            for role, shape in zip(roles, shapes, strict=True):
                _require_shape(name(role, row), shape, shapes[0])
    if "scales" in columns:
        moments = len(columns.keys() & MOMENTS)
        pairs = zip(columns["weight"].tensors, columns["scales"].tensors, strict=True)
        for row, (weight, scales) in enumerate(pairs):
            expected = scales_shape(weight.shape, max(scales.ndim - 2, 0), moments)
            _require_shape(name("scales", row), scales.shape, expected)


def _require_shape(name: str, found: torch.Size, expected: torch.Size) -> None:
    if found != expected:
        raise ValueError(f"{name} has shape {list(found)}: expected {list(expected)}")


def _require_dtypes(dtypes: Mapping[str, torch.dtype], name: Namer, row: int) -> None:
    for role, dtype in dtypes.items():
        is_code = role in MOMENTS and "scales" in dtypes
        fixed = torch.uint8 if is_code else ROLES[role].dtype
        if dtype not in (FLOAT_DTYPES if fixed is None else (fixed,)):
            expected = fixed or "float32, float64, bfloat16 or float16"
            raise TypeError(f"{name(role, row)} has dtype {dtype}: expected {expected}")


def _rows_with_wrappers(columns: Mapping[str, Column]) -> list[bool]:
    lists = [column.tensors for column in columns.values()]
    if not any(is_wrapper_type(kind) for column in columns.values() for kind in column.types):
        return [False] * len(lists[0])
    return [any(map(is_wrapper, row)) for row in zip(*lists, strict=True)]


def _table_of_sizes(tensors: Mapping[str, Sequence[Tensor]]) -> np.ndarray:
    """An `UpdateEntry` for each update, with no addresses yet."""
    weights = tensors["weight"]
    table = np.zeros((len(weights), len(COLUMN)), np.int64)
    table[:, COLUMN["numel"]] = table[:, COLUMN["width"]] = integers(Tensor.numel, weights)
    if "scales" in tensors:
        pairs = zip(weights, tensors["scales"], strict=True)
        table[:, COLUMN["width"]] = [math.prod(w.shape[scales.ndim - 2 :]) for w, scales in pairs]
    return table


def _check_memory(
    batch: UpdateBatch, wrapped: bool, name: Namer, rows: Sequence[int]
) -> tuple[np.ndarray, frozenset[int]]:
    """Puts the addresses in the batch's table. Gives the `extents` and `staged` of `Updates`."""
    roles = list(batch.tensors)
    count = len(batch.table)
    extents = np.zeros((len(roles), count, 2), np.int64)
    unusual = range(count) if wrapped else _locate_contiguous(batch, extents)
    staged = set()
    for index in unusual:
        tensors = {role: column[index] for role, column in batch.tensors.items()}
        for place, (role, tensor) in enumerate(tensors.items()):
            if not is_wrapper(tensor):
                tensors[role] = tensor = _usable(name(role, rows[index]), role, tensor)
                extents[place, index] = extent(tensor)
        if "grad" in tensors:
            batch.tensors["grad"][index] = tensors["grad"]
        if not is_dense(tensors["weight"]) or out_of_order(tensors, tensors["weight"]):
            staged.add(index)
    batch.table[:, [COLUMN[role] for role in roles]] = extents[:, :, 0].T
    if "grad" in roles:
        extents[roles.index("grad")] = 0  # gradients are only read, so they may share memory
    return extents.reshape(-1, 2), frozenset(staged)


def _locate_contiguous(batch: UpdateBatch, extents: np.ndarray) -> Sequence[int]:
    """Fills in `extents` as if every tensor were plain and contiguous. Gives the other rows."""
    unusual: set[int] = set()
    starts, offsets, held, counts = np.empty((4, *extents.shape[:2]), np.int64)
    counts[:] = batch.table[:, COLUMN["numel"]]
    # One role's tensors are finished before the next, while they are still in the cache.
    for place, (role, tensors) in enumerate(batch.tensors.items()):
        starts[place] = integers(Tensor.data_ptr, tensors)
        offsets[place] = integers(Tensor.storage_offset, tensors)
        storages = map(Tensor.untyped_storage, tensors)
        held[place] = np.fromiter(
            map(torch.UntypedStorage.nbytes, storages), np.int64, len(tensors)
        )
        if ROLES[role].per == "update":
            counts[place] = 1
            continue
        if ROLES[role].per == "block":
            counts[place] = integers(Tensor.numel, tensors)
        elif role in ("weight", "rounded"):  # either may be the parameter
            unusual.update(rows_without(list(map(Tensor.is_inference, tensors)), expected=False))
        unusual.update(rows_without(list(map(Tensor.is_contiguous, tensors)), expected=True))
        unusual.update(rows_without(list(map(Tensor.is_neg, tensors)), expected=False))

    itemsizes = np.array([[tensors[0].itemsize] for tensors in batch.tensors.values()])
    before = offsets * itemsizes
    sizes = counts * itemsizes
    extents[:, :, 0] = starts
    extents[:, :, 1] = starts + sizes
    lacks_memory = (held < before + sizes) | (starts == before)
    return sorted(unusual.union(lacks_memory.nonzero()[1].tolist()))


def _usable(name: str, role: str, tensor: Tensor) -> Tensor:
    """The tensor itself; or a copy of a gradient whose values are not in its memory."""
    if role == "grad" and not tensor.is_meta:
        return readable(name, tensor, strided=True)
    require_memory(name, tensor)
    require_writable(name, tensor)
    return tensor


def out_of_order(tensors: Mapping[str, Tensor], model: Tensor) -> dict[str, Tensor]:
    """Those that a kernel cannot take as they lie, beside a dense `model` of their shape."""
    in_blocks = "scales" in tensors  # which follow the axes, and not the memory
    return {
        role: tensor
        for role, tensor in tensors.items()
        if role in ARRAY_ROLES
        and (
            tensor.is_neg()
            or not (tensor.is_contiguous() if in_blocks else same_order(model, tensor))
        )
    }


def require_separate(checked: Sequence[Updates]) -> None:
    """Raise if two of the tensors that these updates write share memory."""
    if checked and extents_intersect(np.concatenate([updates.extents for updates in checked])):
        # Strided tensors may interleave, and devices may have the same addresses.
        require_disjoint(
            (updates.name(role, row), tensor)
            for updates in checked
            for role, column in updates.batch.tensors.items()
            for row, tensor in zip(updates.rows, column, strict=True)
            if role != "grad" and not is_wrapper(tensor)
        )
