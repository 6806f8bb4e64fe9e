"""Loads and stores. Addresses are integers. Narrow elements widen to 32 bits as they load."""

from collections.abc import Callable
from typing import Any, NamedTuple, get_type_hints

import torch
from llvmlite import ir

from ...tensors.pages import CACHE_LINE
from .conversion import (
    STORED,
    from_stored,
    lane_order,
    narrow,
    to_stored,
    widen,
)
from .target import is_x86
from .vector import (
    I8,
    I32,
    I64,
    Operand,
    Vec,
    bits_of,
    branch,
    builder,
    call_llvm,
    concatenate,
    from_lanes,
    iota,
    mangled,
    minimum,
    where,
)


def _pointer(address: Vec, to: ir.Type, lane: int = 0) -> ir.Value:
    return builder().inttoptr(address.lane(lane), to.as_pointer())


def _opaque(vector: ir.Value) -> Vec:
    """The same value, with its origin hidden from LLVM.

    For AVX-512, LLVM 22 folds a masked load into the arithmetic that uses it, and may later split
    it out again without the mask. That reads past the tensor.
    """
    slot = stack_buffer(vector.type.count * bits_of(vector.type.element) // 8)
    builder().store(vector, _pointer(slot, vector.type), align=1)
    barrier = ir.FunctionType(ir.VoidType(), [I64])
    builder().asm(barrier, "", "r,~{memory}", [slot.lane()], side_effect=True)
    return Vec(builder().load(_pointer(slot, vector.type), align=1))


class Span(NamedTuple):
    """Where a vector lives: `lanes` elements from `address`, of which the first `present` exist."""

    dtype: torch.dtype
    address: Vec
    lanes: int = 1
    present: Vec | None = None  # None: all of them
    stride: Vec | None = None  # in elements; None: adjacent
    # For adjacent `PAIRABLE` elements: the even ones fill the first lanes, the odd ones the rest.
    # That converts with few shuffles, but all the spans whose lanes meet must agree on it.
    paired: bool = False
    # Stores go round the cache, which saves reading the lines that they replace. The address must
    # be that of a cache line, and the kernel must end with `finish_streaming`.
    streaming: bool = False

    def load(self) -> Vec:
        """The lanes past `present` hold anything."""
        stored = STORED[self.dtype]
        vector = ir.VectorType(stored, self.lanes)
        if self.stride is not None:
            lanes = [builder().load(_pointer(a, stored), align=1) for a in self._lane_addresses()]
            return widen(from_lanes(lanes), self.dtype)
        pointer = _pointer(self.address, vector)

        def tail() -> Vec:
            name = f"llvm.masked.load.{mangled(vector)}.p0"
            return _opaque(call_llvm(name, vector, pointer, I32(1), self._mask(), vector(None)))

        loaded = self._whole_or(lambda: Vec(builder().load(pointer, align=1)), tail)
        return from_stored(loaded, self.dtype, self.paired)

    def store(self, x: Vec, noise: "Operand | None" = None) -> None:
        x = x.broadcast(self.lanes)
        stored = to_stored(x, self.dtype, self.paired, noise)
        if self.stride is not None:
            # Lanes past `present` land on the last real element, which is written after them.
            for lane, address in reversed(list(enumerate(self._lane_addresses()))):
                builder().store(stored.lane(lane), _pointer(address, stored.element), align=1)
            return
        pointer = _pointer(self.address, stored.value.type)

        def whole() -> None:
            store = builder().store(stored.value, pointer, CACHE_LINE if self.streaming else 1)
            if self.streaming:
                store.set_metadata("nontemporal", builder().module.add_metadata([I32(1)]))

        def tail() -> None:
            name = f"llvm.masked.store.{mangled(stored.value.type)}.p0"
            call_llvm(name, ir.VoidType(), stored.value, pointer, I32(1), self._mask())

        self._whole_or(whole, tail)

    def pad(self, x: Vec, filler: float) -> Vec:
        """`x`, with `filler` in the lanes past `present`."""
        x = x.broadcast(self.lanes)
        order = lane_order(self.lanes, self.paired)
        return self._whole_or(lambda: x, lambda: where(order < self._present(), x, filler))

    def prefetch(self, bytes_ahead: Operand) -> None:
        """Ask for what lies ahead of an unstrided span. A prefetch cannot fault."""
        for line in range(0, self.lanes * self.dtype.itemsize, CACHE_LINE):
            pointer = _pointer(self.address + bytes_ahead + line, I8)
            call_llvm("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

    def _whole_or(self, whole: Callable[[], Vec | None], tail: Callable[[], Vec | None]) -> Any:
        # Masked accesses cost a branch a lane on some targets, so only the tail takes them.
        if self.present is None or self.lanes == 1:
            return whole()
        return branch(self.present >= self.lanes, whole, tail)

    def _mask(self) -> ir.Value:
        return (iota(self.lanes) < self._present()).value

    def _present(self) -> Vec:
        assert self.present is not None
        return self.present

    def _lane_addresses(self) -> list[Vec]:
        assert self.stride is not None
        last = self.lanes - 1 if self.present is None else self.present - 1
        step = self.stride * self.dtype.itemsize
        zero = self.address * 0
        return [self.address + minimum(zero + lane, last) * step for lane in range(self.lanes)]


class Pieces(NamedTuple):
    """Where a vector lives that has `width` elements, from `first` on, of each of several rows."""

    dtype: torch.dtype
    rows: list[Vec]  # their addresses
    first: Vec
    width: int
    paired: bool = False  # as for a `Span`

    def load(self) -> Vec:
        whole = concatenate([Vec(builder().load(pointer, align=1)) for pointer in self._pointers()])
        return from_stored(whole, self.dtype, self.paired)

    def store(self, x: Vec, noise: "Operand | None" = None) -> None:
        """Where a row comes twice, its first piece stays."""
        x = x.broadcast(len(self.rows) * self.width)
        whole = to_stored(x, self.dtype, self.paired, noise)
        for index, pointer in reversed(list(enumerate(self._pointers()))):
            piece = whole.shuffle(list(range(index * self.width, (index + 1) * self.width)))
            builder().store(piece.value, pointer, align=1)

    def _pointers(self) -> list[ir.Value]:
        # Indexed, not added: LLVM would otherwise redo each row's sum in the inner loop.
        stored = STORED[self.dtype]
        piece = ir.VectorType(stored, self.width).as_pointer()
        firsts = (builder().gep(_pointer(row, stored), [self.first.lane()]) for row in self.rows)
        return [builder().bitcast(first, piece) for first in firsts]


def element(dtype: torch.dtype, base: Vec, index: Operand = 0) -> Span:
    """The span of base[index] alone."""
    return Span(dtype, base + index * dtype.itemsize)


def gather(dtype: torch.dtype, base: Vec, indices: Vec) -> Vec:
    first = _pointer(base, STORED[dtype])
    pointers = (builder().gep(first, [indices.lane(lane)]) for lane in range(indices.lanes))
    return widen(from_lanes([builder().load(p, align=1) for p in pointers]), dtype)


def scatter(dtype: torch.dtype, addresses: Vec, x: Vec) -> None:
    stored = narrow(x, dtype)
    for lane in range(addresses.lanes):
        builder().store(stored.lane(lane), _pointer(addresses, stored.element, lane), align=1)


def stack_buffer(size: int) -> Vec:
    """The address of `size` bytes that last as long as the kernel's call."""
    with builder().goto_entry_block():  # numba's `alloca_once` would clear it, a byte at a time
        buffer = builder().alloca(ir.ArrayType(I8, size))
    buffer.align = CACHE_LINE
    return from_lanes([builder().ptrtoint(buffer, I64)], weak=True)


def finish_streaming() -> None:
    """On x86, only this orders streaming stores before what the thread does next."""
    if is_x86():
        call_llvm("llvm.x86.sse.sfence", ir.VoidType())


def fetch_and_increment(address: Vec) -> Vec:
    counted = builder().atomic_rmw("add", _pointer(address, I64), I64(1), "acq_rel")
    return from_lanes([counted], weak=True)


def read_record(record: type, address: Vec) -> Any:
    """A NamedTuple of ints, floats and such tuples, from consecutive 8-byte fields."""
    offsets = iter(range(0, 1 << 16, 8))

    def read(kind: type) -> Any:
        if kind not in (int, float):
            return kind(*map(read, get_type_hints(kind).values()))
        dtype = torch.int64 if kind is int else torch.float64
        return Span(dtype, address + next(offsets)).load().scalar()

    return read(record)
