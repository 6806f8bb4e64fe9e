"""A record of options as the flat, typed arguments that a registered op takes."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_origin, get_type_hints

import torch

_SCHEMA_TYPES: dict[Any, str] = {kind: kind.__name__ for kind in (bool, int, float, str)}
_SCHEMA_TYPES |= {int | None: "int?", float | None: "float?"}
_SCHEMA_TYPES |= {Sequence[bool]: "bool[]", torch.dtype: "ScalarType"}


class OptionsSchema:
    """Of a dataclass or NamedTuple, whose fields may be others. Give a generic one its argument."""

    def __init__(self, kind: Any) -> None:
        self.record = get_origin(kind) or kind
        filled = dict(zip(getattr(self.record, "__parameters__", ()), get_args(kind), strict=True))
        hints = get_type_hints(self.record)
        self.fields: dict[str, Any] = {
            name: _SCHEMA_TYPES.get(hints[name])
            or OptionsSchema(filled.get(hints[name], hints[name]))
            for name in self.record.__match_args__
        }

    def declaration(self, prefix: str = "") -> str:
        return ", ".join(
            f"{field} {prefix}{name}" if isinstance(field, str) else field.declaration(f"{name}_")
            for name, field in self.fields.items()
        )

    def rebuild(self, flat: Iterator[Any]) -> Any:
        fields = self.fields.values()
        return self.record(*[next(flat) if isinstance(f, str) else f.rebuild(flat) for f in fields])


def flatten(options: Any) -> list[Any]:
    names = getattr(type(options), "__match_args__", None)
    return [v for name in names for v in flatten(getattr(options, name))] if names else [options]
