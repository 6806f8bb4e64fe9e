"""FlatBuffers tables as dicts, by a schema.

A schema maps each field, in slot order, to its kind: a `Scalar`, `str`, a NumPy dtype for a vector
of numbers, another schema, or a list that holds one for a vector of tables. None skips a slot.
"""

from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

Schema = dict[str, Any]


class Scalar(NamedTuple):
    name: str  # as flatbuffers spells it
    default: Any = 0

    @property
    def flags(self) -> Any:
        return getattr(number_types, f"{self.name}Flags")


def read_root(data: bytes, schema: Schema) -> dict[str, Any]:
    """Vectors are views of `data`. The package checks few bounds, so damage raises many errors."""
    return _Reader(data).table(Table(data, 0).Indirect(0), schema)


class _Reader:
    """Its work is bounded by the size of the data.

    Many fields may point to one table, so a small file could describe a huge tree. Whatever is read
    is therefore counted against the file's size. Only strings, which writers do share, count once.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._unread = len(data)
        self._strings: dict[int, str] = {}

    def _count(self, size: int) -> None:
        self._unread -= size
        if self._unread < 0:
            raise ValueError("its tables describe more data than the file holds")

    def table(self, place: int, schema: Schema) -> dict[str, Any]:
        self._count(8)  # its own first word, and the one that points to it
        table = Table(self._data, place)
        return {
            field: self._field(table, table.Offset(4 + 2 * slot), kind)
            for slot, (field, kind) in enumerate(schema.items())
        }

    def _field(self, table: Table, at: int, kind: Any) -> Any:
        if isinstance(kind, Scalar):
            return table.Get(kind.flags, table.Pos + at) if at else kind.default
        if kind is None or not at:
            return [] if isinstance(kind, list) else None
        if isinstance(kind, dict):
            return self.table(table.Indirect(table.Pos + at), kind)
        start = table.Vector(at)
        count = table.VectorLen(at)
        if isinstance(kind, list):
            return [self.table(table.Indirect(start + 4 * i), kind[0]) for i in range(count)]
        if kind is not str:
            return self._vector(kind, count, start)
        if start not in self._strings:
            self._strings[start] = self._vector(np.uint8, count, start).tobytes().decode()
        return self._strings[start]

    def _vector(self, dtype: Any, count: int, start: int) -> np.ndarray:
        values = np.frombuffer(self._data, dtype, count, start)
        self._count(values.nbytes)
        return values


def write_root(values: dict[str, Any], schema: Schema, identifier: bytes, size: int) -> memoryview:
    """`size` is a first guess at the result's."""
    builder = flatbuffers.Builder(size)
    builder.Finish(_write(builder, values, schema), identifier)
    return memoryview(builder.Bytes)[builder.Head() :]


def _write(builder: Any, values: dict[str, Any], schema: Schema) -> int:
    present = {field: value for field, value in values.items() if value is not None}
    places = {
        field: _write_child(builder, value, schema[field])
        for field, value in present.items()
        if not isinstance(schema[field], Scalar)
    }
    builder.StartObject(len(schema))
    for slot, (field, kind) in enumerate(schema.items()):
        if field in places:
            builder.PrependUOffsetTRelativeSlot(slot, places[field], 0)
        elif field in present:
            builder.PrependSlot(kind.flags, slot, present[field], kind.default)
    return builder.EndObject()


def _write_child(builder: Any, value: Any, kind: Any) -> int:
    if kind is str:
        return builder.CreateString(value)
    if isinstance(kind, dict):
        return _write(builder, value, kind)
    if not isinstance(kind, list):
        return builder.CreateNumpyVector(np.asarray(value, kind))
    members = [_write(builder, member, kind[0]) for member in value]
    builder.StartVector(4, len(members), 4)
    for member in reversed(members):
        builder.PrependUOffsetTRelative(member)
    return builder.EndVector()
