"""Lists of tensors, read one attribute at a time.

A step may have thousands of small tensors. Reading one attribute of them all with `map`, and
comparing whole lists, costs a fraction of a Python loop over the tensors.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")
_CPU = torch.device("cpu")


def attribute_of_each(values: Sequence[Any], name: str) -> list[Any]:
    return list(map(attrgetter(name), values))


class Column(NamedTuple):
    """The tensor that has one role in each of many updates.

    Shapes are not kept: thousands of new tuples at each step would set off the garbage collector.
    """

    tensors: list[Tensor]
    types: set[type]
    dtypes: list[torch.dtype]
    devices: list[torch.device]

    @staticmethod
    def of(tensors: list[Tensor], types: set[type] | None = None) -> "Column":
        """`types` spares a caller that has found them already."""
        # Asking for a device makes a new object, which takes twice as long.
        on_cpu = all(map(attrgetter("is_cpu"), tensors))
        devices = [_CPU] * len(tensors) if on_cpu else attribute_of_each(tensors, "device")
        dtypes = attribute_of_each(tensors, "dtype")
        return Column(tensors, types or set(map(type, tensors)), dtypes, devices)


def rows_without(found: list[Any], expected: Any) -> list[int]:
    """The rows that do not hold this one value."""
    if found.count(expected) == len(found):
        return []
    return [row for row, value in enumerate(found) if value != expected]


def differing_rows(found: list[Any], expected: list[Any]) -> list[int]:
    if found == expected:
        return []
    return [row for row, (a, b) in enumerate(zip(found, expected, strict=True)) if a != b]


def rows_alike(*keys: Sequence[Hashable]) -> list[Sequence[int]]:
    """The numbers of the rows, in sets that agree in every key. There is at least one row."""
    varying = [key for key in keys if key.count(key[0]) != len(key)]
    if not varying:
        return [range(len(keys[0]))]
    sets = defaultdict(list)
    for row, values in enumerate(zip(*varying, strict=True)):
        sets[values].append(row)
    return list(sets.values())


def take(values: list[Item], rows: Sequence[int]) -> list[Item]:
    """`rows` are in rising order. If they are all the rows, the result is `values` itself."""
    return values if len(rows) == len(values) else list(map(values.__getitem__, rows))
