"""Checks the tensors of Adam updates, and hands them to their back ends in batches."""

import functools
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import backend_for, reference
from .contract import (
    BLOCK,
    FLOAT_DTYPES,
    MOMENTS,
    AdamBatch,
    AdamDtypes,
    AdamEntry,
    AdamSpec,
    AdamTensors,
)
from .reference.sums import widest_dtype
from .tensors.lists import addresses, extents_intersect
from .tensors.memory import (
    extent,
    is_dense,
    is_wrapper,
    require_disjoint,
    require_memory,
    require_writable,
    same_order,
)

_ENTRY = len(AdamEntry._fields)
_GRAD, _STREAM = map(AdamEntry._fields.index, ("grad", "stream"))
_MOST_WRITTEN = len(AdamTensors._fields) - 1
_FLOATS = FLOAT_DTYPES, "float32, float64, bfloat16 or float16"
_BYTES, _SHORTS = ((torch.uint8,), "uint8"), ((torch.int16,), "int16")


@dataclass(frozen=True, eq=False)
class Kind:
    """Updates of one kind share a launch. Each kind is made once, and compared by identity."""

    device: torch.device
    dtypes: AdamDtypes
    roles: tuple[str, ...]  # of the written tensors: fields of `AdamTensors`
    wrapped: bool  # a tensor has no memory of its own, so only torch operations can update it
    staged: bool  # the layouts differ, or have gaps, so the update works on copies


_kind = functools.cache(Kind)


class Updates(NamedTuple):
    """Checked updates. They are held in columns, since a step may have thousands."""

    kinds: list[Kind]
    # An `AdamEntry` without the gradient, then each written tensor's extent. A footprint holds
    # while the tensors keep their form and, but for the gradient, their addresses.
    footprints: list[bytes]
    grads: list[Tensor]
    written: list[Sequence[Tensor]]

    @staticmethod
    def join(parts: Iterable["Updates"]) -> "Updates":
        whole = Updates([], [], [], [])
        for part in parts:
            for column, more in zip(whole, part, strict=True):
                column.extend(more)  # type: ignore[attr-defined]
        return whole

    def records(self) -> np.ndarray:
        words = np.frombuffer(b"".join(self.footprints), np.int64)
        return words.reshape(-1, _ENTRY + 2 * _MOST_WRITTEN)

    def by_role(self) -> Iterator[dict[str, Tensor]]:
        for kind, grad, written in zip(self.kinds, self.grads, self.written, strict=True):
            yield dict(zip(kind.roles, written, strict=True), grad=grad)

    def may_share_memory(self) -> bool:
        """False if no two written tensors do. It is far quicker than `require_separate`."""
        return extents_intersect(self.records()[:, _ENTRY:].reshape(-1, 2))

    def require_separate(self, names: Sequence[str]) -> None:
        """An update's first written tensor is called by its name, and the others by their roles."""
        require_disjoint(
            (name if role == kind.roles[0] else f"{role} of {name}", tensor)
            for name, kind, written in zip(names, self.kinds, self.written, strict=True)
            for role, tensor in zip(kind.roles, written, strict=True)
            if not is_wrapper(tensor)
        )


def describe(
    tensors: Mapping[str, Tensor], names: Mapping[str, str], stream: int = 0, first_element: int = 0
) -> Updates:
    """One update; or an error, unless it is safe. Both mappings are keyed by role."""
    weight = tensors["weight"]
    plain = {role: tensor for role, tensor in tensors.items() if not is_wrapper(tensor)}
    for role, tensor in plain.items():
        require_memory(names[role], tensor)
    operands = {role: tensor for role, tensor in tensors.items() if role != "step"}
    row_axes = tensors["scales"].ndim - 2 if "scales" in tensors else 0
    for role, tensor in operands.items():
        shape = weight.shape
        if role == "scales":
            shape = scales_shape(shape, row_axes, len(tensors.keys() & MOMENTS))
        is_bytes = "scales" in tensors and (role == "scales" or role in MOMENTS)
        allowed, in_words = _BYTES if is_bytes else _SHORTS if role == "low_bits" else _FLOATS
        _require_form(names[role], tensor, allowed, in_words, shape, weight.device)
    roles = tuple(role for role in tensors if role != "grad")
    written = {role: plain[role] for role in roles if role in plain}
    for role, tensor in written.items():
        require_writable(names[role], tensor)

    dtypes = AdamDtypes(**{role: tensor.dtype for role, tensor in operands.items()})
    direct = is_dense(weight) and not _out_of_order(operands, weight)
    kind = _kind(weight.device, dtypes, roles, len(plain) < len(tensors), not direct)
    places = {role: tensor.data_ptr() for role, tensor in written.items()}
    width = math.prod(weight.shape[row_axes:])
    entry = AdamEntry(
        weight.numel(), **places, width=width, stream=stream, first_element=first_element
    )
    extents = [*map(extent, written.values()), *[(0, 0)] * (_MOST_WRITTEN - len(written))]
    footprint = array("q", chain(entry, *extents)).tobytes()
    return Updates([kind], [footprint], [tensors["grad"]], [[tensors[role] for role in roles]])


def scales_shape(shape: Sequence[int], row_axes: int, moments: int) -> torch.Size:
    return torch.Size((*shape[:row_axes], -(-math.prod(shape[row_axes:]) // BLOCK), moments))


def _require_form(
    name: str,
    tensor: Tensor,
    dtypes: Sequence[torch.dtype],
    dtypes_in_words: str,
    shape: torch.Size,
    device: torch.device,
) -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}: expected {dtypes_in_words}")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}: expected {list(shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}: expected {device}")


def _out_of_order(tensors: Mapping[str, Tensor], model: Tensor) -> dict[str, Tensor]:
    """Those that a kernel cannot take as they lie. Blocks follow the axes, not the memory."""
    in_order = Tensor.is_contiguous if "scales" in tensors else functools.partial(same_order, model)
    return {
        role: tensor
        for role, tensor in tensors.items()
        if role != "step" and (tensor.is_neg() or not in_order(tensor))
    }


def run_adam(
    updates: Updates, spec: AdamSpec, grad_factor: Tensor | None = None, skip: Tensor | None = None
) -> None:
    """Call it under `no_grad`."""
    changed = chain(updates.grads if spec.write_delta else (), *updates.written)
    torch.autograd.graph.increment_version(list(changed))
    for kind in dict.fromkeys(updates.kinds):
        chosen = [other is kind for other in updates.kinds]
        members = Updates._make(list(compress(column, chosen)) for column in updates)
        backend, device = reference if kind.wrapped else backend_for(kind.device), kind.device
        factor = None if grad_factor is None else grad_factor.to(device, widest_dtype(device))
        for batch in _staged(members, spec) if kind.staged else [_batch(members)]:
            backend.adam(batch, spec, factor, None if skip is None else skip.to(device))


def _batch(updates: Updates) -> AdamBatch:
    kind, table = updates.kinds[0], updates.records()[:, :_ENTRY].copy()
    if not kind.wrapped:
        table[:, _GRAD] = addresses(updates.grads)
    tensors = (AdamTensors(**tensors) for tensors in updates.by_role())
    return AdamBatch(kind.device, kind.dtypes, table, tensors)


def _staged(updates: Updates, spec: AdamSpec) -> Iterator[AdamBatch]:
    """A batch of dense copies for each update, written back when the next is asked for."""
    noise_keys = updates.records()[:, _STREAM:_ENTRY].tolist()
    for originals, noise_key in zip(updates.by_role(), noise_keys, strict=True):
        model = originals["weight"]
        model = model if is_dense(model) and "scales" not in originals else model.contiguous()
        copies = {
            role: tensor.new_empty(tensor.shape).copy_(tensor)
            if model.is_contiguous()
            else torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)
            for role, tensor in _out_of_order(originals, model).items()
        }
        yield _batch(describe(originals | copies, {role: role for role in originals}, *noise_key))
        for role, copy in copies.items():
            if role != "grad" or spec.write_delta:
                originals[role].copy_(copy)


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """Over checked tensors of any layout, dtypes and devices; on the first one's device."""
    kinds: dict[tuple[torch.device, torch.dtype, bool], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        dense = tensor if is_dense(tensor) else tensor.contiguous()
        kinds[tensor.device, tensor.dtype, is_wrapper(tensor)].append(dense)
    first, *others = (
        (reference if wrapped else backend_for(device)).sum_of_squares(members)
        for (device, _, wrapped), members in kinds.items()
    )
    return sum((other.to(first) for other in others), first)
