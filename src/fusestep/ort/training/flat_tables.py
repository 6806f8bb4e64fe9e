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
    return _read(Table(data, Table(data, 0).Indirect(0)), schema)


def _read(table: Table, schema: Schema) -> dict[str, Any]:
    return {
        field: _read_field(table, table.Offset(4 + 2 * slot), kind)
        for slot, (field, kind) in enumerate(schema.items())
    }


def _read_field(table: Table, at: int, kind: Any) -> Any:
    if isinstance(kind, Scalar):
        return table.Get(kind.flags, table.Pos + at) if at else kind.default
    if kind is None or not at:
        return [] if isinstance(kind, list) else None
    if isinstance(kind, dict):
        return _read(Table(table.Bytes, table.Indirect(table.Pos + at)), kind)
    start, count = table.Vector(at), table.VectorLen(at)
    if isinstance(kind, list):
        places = (table.Indirect(start + 4 * index) for index in range(count))
        return [_read(Table(table.Bytes, place), kind[0]) for place in places]
    values = np.frombuffer(table.Bytes, np.uint8 if kind is str else kind, count, start)
    return values.tobytes().decode() if kind is str else values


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
