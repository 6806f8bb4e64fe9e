"""Reads and writes an update's tensors in any of the contract's formats, with torch operations."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..contract import (
    BLOCK,
    ELEMENT_ROLES,
    MOMENTS,
    Sums,
    Tracking,
    UpdateBatch,
    UpdateEntry,
    UpdateTensors,
    working_dtype,
)
from ..noise import noise_bits, noise_key
from ..tensors.memory import is_wrapper
from .packing import decode, decode_linear, encode, encode_linear, join_weight, split_weight
from .slices import boxes, slice_size
from .sums import sum_of_squares, widest_dtype


class _Unsigned:
    """32-bit unsigned arithmetic, which torch lacks, on int64 tensors or ints."""

    def __init__(self, value: "Tensor | int") -> None:
        self.value = value & 0xFFFFFFFF

    @staticmethod
    def _of(other: "_Unsigned | int") -> "Tensor | int":
        return other.value if isinstance(other, _Unsigned) else other

    def __add__(self, other: "_Unsigned | int") -> "_Unsigned":
        return _Unsigned(self.value + self._of(other))

    def __xor__(self, other: "_Unsigned") -> "_Unsigned":
        return _Unsigned(self.value ^ other.value)

    def __mul__(self, other: int) -> "_Unsigned":
        return _Unsigned(self.value * other)

    def __and__(self, other: int) -> "_Unsigned":
        return _Unsigned(self.value & other)

    def __rshift__(self, other: int) -> "_Unsigned":
        return _Unsigned(self.value >> other)


class StoredUpdate:
    """One update's tensors, as numbers in the working dtype. If `skip` is set, no store has effect.

    With a `seed`, what is stored in bfloat16 or in bytes is rounded at random. `step` is this
    step's number, for tensors that have no count of their own.
    """

    def __init__(
        self,
        tensors: UpdateTensors,
        entry: UpdateEntry,
        tracking: Tracking,
        skip: Tensor | None,
        seed: int | None,
        step: int | None,
    ) -> None:
        self.tensors = tensors
        self.skip = skip
        self.dtype = working_dtype(tensors.weight.dtype)
        self.entry = entry
        self._tracking = tracking
        device = tensors.weight.device
        if tensors.step is None:
            self.step = torch.full((), step or 0, dtype=widest_dtype(device), device=device)
        else:
            self.step = tensors.step.to(widest_dtype(device)) + 1
        self._moments = [role for role in MOMENTS if getattr(tensors, role) is not None]
        self._noise = {} if seed is None else self._noise_by_role(entry, seed)

    def _noise_by_role(self, entry: UpdateEntry, seed: int) -> dict[str, Tensor]:
        weight = self.tensors.weight
        grad = self.tensors.grad
        parts: list[Tensor | int] = [seed, seed >> 32, entry.stream, self.step.long()]
        key = noise_key(*map(_Unsigned, parts))
        order = torch.arange(weight.numel(), device=weight.device) + entry.first_element
        element = _Unsigned(order.as_strided(weight.shape, weight.stride()))
        bits = noise_bits(key, element, _Unsigned(grad.float().view(torch.int32).long()))
        own, first, second = (part.value.int() for part in bits)
        return {
            "weight": own,
            "first_moment": first,
            "second_moment": second,
            "peak_moment": second,
        }

    def gradient(self, factor: Tensor | None) -> Tensor:
        grad = self.tensors.grad.to(self.dtype)
        self._measure(Sums().grad, grad)
        return grad if factor is None else grad * factor.to(self.dtype)

    def weight(self, follow_rounded: bool = True) -> Tensor:
        """With `follow_rounded`, a master gives way wherever its rounded copy has been changed."""
        stored = self.tensors.weight
        rounded = self.tensors.rounded
        low_bits = self.tensors.low_bits
        weight = stored.to(self.dtype) if low_bits is None else join_weight(stored, low_bits)
        if rounded is None or not follow_rounded:
            return weight
        return torch.where(weight.to(rounded.dtype) == rounded, weight, rounded.to(self.dtype))

    def moment(self, role: str, linear: bool = False) -> Tensor:
        stored = getattr(self.tensors, role)
        if self.tensors.scales is not None:
            scales = self.tensors.scales[..., self._moments.index(role)]
            stored = decode_linear(stored, scales) if linear else decode(stored, scales, role)
        return stored.to(self.dtype)

    def store_weight(self, weight: Tensor) -> None:
        measures = self._tracking.sums is not None
        before = self.weight().clone() if measures else None
        if self.tensors.low_bits is None:
            self.store(self.tensors.weight, weight, self._noise.get("weight"))
        else:
            high, low = split_weight(weight)
            self.store(self.tensors.weight, high)
            self.store(self.tensors.low_bits, low)
        if self.tensors.rounded is not None:
            self.store(self.tensors.rounded, weight)
        if measures or self.tensors.average is not None:
            after = self.weight(follow_rounded=False)
            self.track(after)
            if before is not None:
                self._measure(Sums().change, _difference(after, before))

    def track(self, weight: Tensor) -> None:
        """For the weight as it is stored."""
        self._measure(Sums().weight, weight)
        if (average := self.tensors.average) is not None:
            decay = self._tracking.ema_decay
            gap = _difference(weight, average)
            self.store(
                average, average + (1 - decay) * gap if decay > 0.5 else weight - decay * gap
            )

    def _measure(self, column: int, x: Tensor) -> None:
        if self._tracking.sums is not None:
            total = self._tracking.sums[self.entry.sums_row, column]
            self.store(total, total + sum_of_squares([x]))

    def store_moment(self, role: str, moment: Tensor, linear_change: Tensor | None = None) -> None:
        """`linear_change` is how far it has moved, if its codes are linear."""
        noise = self._noise.get(role)
        if self.tensors.scales is not None:
            row_axes = self.tensors.scales.ndim - 2
            if linear_change is not None:
                moment, scales = encode_linear(moment, row_axes, noise, linear_change)
            else:
                moment, scales = encode(moment, row_axes, role, noise)
            self.store(self.tensors.scales[..., self._moments.index(role)], scales)
        self.store(getattr(self.tensors, role), moment, noise)

    def store(self, into: Tensor, x: Tensor, noise: Tensor | None = None) -> None:
        if noise is not None and into.dtype is torch.bfloat16:
            truncated = ((x.float().view(torch.int32) + noise) & -0x10000).view(torch.float32)
            x = torch.where(x.isnan(), x, truncated)
        into.copy_(x if self.skip is None else torch.where(self.skip, into, x.to(into.dtype)))


def _difference(a: Tensor, b: Tensor) -> Tensor:
    """It is 0 between equal infinities."""
    return torch.where(a == b, 0, a - b)


def hold(batch: UpdateBatch, skip: Tensor | None) -> None:
    for update in stored_updates(batch, skip, None, counts_step=False):
        if update.tensors.grad is not None:
            update.gradient(None)
        update.track(update.weight())


def stored_updates(
    batch: UpdateBatch,
    skip: Tensor | None,
    seed: int | None,
    step: int | None = None,
    *,
    counts_step: bool = True,
) -> Iterator[StoredUpdate]:
    """Each update, a slice at a time. Its step is counted once the last has been dealt with."""
    entries = list(map(UpdateEntry._make, batch.table.tolist()))
    most = slice_size(max(entry.numel for entry in entries))
    for tensors, entry in zip(batch.updates(), entries, strict=True):
        for part in _slices(tensors, entry, most):
            update = StoredUpdate(*part, batch.tracking, skip, seed, step)
            yield update
        if counts_step and tensors.step is not None:
            update.store(tensors.step, update.step)


def _slices(
    tensors: UpdateTensors, entry: UpdateEntry, most: int
) -> Iterator[tuple[UpdateTensors, UpdateEntry]]:
    """Runs of whole blocks. A wrapper's memory is not ours to cut up."""
    scales = tensors.scales
    found = {role: getattr(tensors, role) for role in ELEMENT_ROLES}
    elementwise = {role: tensor for role, tensor in found.items() if tensor is not None}
    if entry.numel <= most or any(map(is_wrapper, elementwise.values())):
        yield tensors, entry
        return
    width = entry.numel if scales is None else entry.width
    shape = (entry.numel // width, width)
    blocks_a_row = -(-width // BLOCK)
    for rows, blocks in boxes((shape[0], blocks_a_row), most // BLOCK):
        box = rows, slice(blocks.start * BLOCK, blocks.stop * BLOCK)
        parts = {role: t.as_strided(shape, (width, 1))[box] for role, t in elementwise.items()}
        if scales is not None:
            parts["scales"] = scales.view(shape[0], blocks_a_row, -1)[rows, blocks]
        first = entry.first_element + rows.start * width + blocks.start * BLOCK
        yield tensors._replace(**parts), entry._replace(first_element=first)
