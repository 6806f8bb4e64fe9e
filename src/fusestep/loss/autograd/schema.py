"""A record of options as the flat, typed arguments that a registered op takes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

_SCHEMA_TYPES: dict[Any, str] = {kind: kind.__name__ for kind in (bool, int, float, str)}
_SCHEMA_TYPES |= {int | None: "int?", float | None: "float?"}
_SCHEMA_TYPES |= {Sequence[bool]: "bool[]", Sequence[int]: "int[]", torch.dtype: "ScalarType"}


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
        parts = [
            f"{field} {prefix}{name}" if isinstance(field, str) else field.declaration(f"{name}_")
            for name, field in self.fields.items()
        ]
        return ", ".join(filter(None, parts))  # a record may have no fields

    def rebuild(self, flat: Iterator[Any]) -> Any:
        fields = self.fields.values()
        return self.record(*[next(flat) if isinstance(f, str) else f.rebuild(flat) for f in fields])


def flatten(options: Any) -> list[Any]:
    names = getattr(type(options), "__match_args__", None)
    if names is None:
        return [options]
    return [value for name in names for value in flatten(getattr(options, name))]


def split_off_varying(options: list[Any]) -> tuple[Tensor | None, list[Any]]:
    """The floats that torch.compile has seen change, as a tensor; and the options, with NaN there.

    As an op's `float` argument, each new value of one would be compiled anew. Constants stay
    arguments, since a tensor on the host would keep the op out of a CUDA graph.
    """
    if not torch.compiler.is_compiling():
        return None, options
    from torch.fx.experimental.symbolic_shapes import has_static_value

    varying = []
    rest = []
    for value in options:
        if isinstance(value, float) and not has_static_value(value):
            varying.append(as_tensor(value, torch.float64, torch.device("cpu")))
            value = math.nan
        rest.append(value)
    return torch.stack(varying) if varying else None, rest


def filled_in(options: list[Any], varying: Tensor) -> Iterator[Any]:
    """The reverse. No option is NaN otherwise."""
    floats = iter(varying.tolist())
    for value in options:
        yield next(floats) if isinstance(value, float) and math.isnan(value) else value


def as_tensor(number: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """torch.compile keeps a number variable in a product, but not in `torch.full`."""
    return torch.ones((), dtype=dtype, device=device) * number
