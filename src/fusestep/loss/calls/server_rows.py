"""Reads rows of log-probabilities as an inference server returns them."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Row = list[tuple[int, float]]


def stacked_rows(rows: Any) -> tuple[Tensor, Tensor]:
    """The ids and their log-probabilities, with the shorter rows padded."""
    flat: list[Row] = []
    shape = _read(rows, "rows", flat)
    width = max([1, *map(len, flat)])
    padded = [entry for row in flat for entry in (*row, *[(-1, -math.inf)] * (width - len(row)))]
    ids = torch.tensor([id_ for id_, _ in padded], dtype=torch.int64, device="cpu")
    log_probs = torch.tensor([value for _, value in padded], dtype=torch.float32, device="cpu")
    return ids.view(*shape, width), log_probs.view(*shape, width)


def _read(value: Any, place: str, flat: list[Row]) -> tuple[int, ...]:
    """Adds its rows to `flat`, and gives their shape."""
    if value is None or isinstance(value, Mapping):
        flat.append([_entry(place, *item) for item in (value or {}).items()])
        return ()
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise TypeError(
            f"{place} is a {type(value).__name__}: expected a mapping from ids to "
            "log-probabilities, None, or a list of those"
        )
    shapes = [_read(item, f"{place}[{index}]", flat) for index, item in enumerate(value)]
    for index, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"{place}[{index}] has rows of shape {list(shape)}, and {place}[0] "
                f"{list(shapes[0])}: expected the same. Pad a short sequence with None, on the "
                "side where its tokens are padded"
            )
    return (len(shapes), *(shapes[0] if shapes else ()))


def _entry(place: str, key: Any, value: Any) -> tuple[int, float]:
    """JSON has turned an id into text, and an object into a mapping."""
    digits = key.removeprefix("token_id:") if isinstance(key, str) else ""
    try:
        id_ = int(digits) if digits.isdecimal() else operator.index(key)
    except TypeError:
        raise TypeError(f"{place} has the key {key!r}: expected a token's id") from None
    if isinstance(value, Mapping):
        number: Any = value.get("logprob")
    else:
        number = getattr(value, "logprob", value)
    if not hasattr(number, "__float__"):
        raise TypeError(
            f"{place}[{key!r}] is {value!r}: expected a number, or something with a logprob"
        )
    return id_, float(number)
