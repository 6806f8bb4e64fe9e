"""What the updates share: the walk over their tensors, and a vector of each in any format."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...contract import BLOCK, MOMENTS, Sums, UpdateDtypes, UpdateEntry, working_dtype
from ...noise import noise_bits, noise_key
from ..jobs import PIECE, UpdateVariant
from ..simd.access import Span, element
from ..simd.binding import inlined
from ..simd.conversion import HALF_UP, PAIRABLE, lane_order, narrow, widen, working_type
from ..simd.vector import F32, F64, I32, Vec, branch, fma, where
from .common import claim_block, first_piece, job_reader, tensor_holding
from .packing import decode, decode_linear, encode, encode_linear, join_weight
from .squares import SLOTS, Squares


def _lanes(dtypes: UpdateDtypes) -> int:
    return 16 if dtypes.scales is None else BLOCK


def next_step(entry: UpdateEntry) -> Vec:
    return element(torch.float32, entry.step).load().to(F64) + 1.0


def key_of(seed: Vec, entry: UpdateEntry, step: Vec) -> Vec:
    return noise_key(*(x.to(I32) for x in (seed, seed >> 32, entry.stream, step)))


def _difference(a: Vec, b: Vec) -> Vec:
    """It is 0 between equal infinities."""
    return where(a == b, 0.0, a - b)


class Stored:
    """Vector number `vector` of an update, which starts at element `i`. A short one has `left`."""

    def __init__(
        self,
        dtypes: UpdateDtypes,
        entry: UpdateEntry,
        ema_decay: Vec,
        squares: Squares | None,
        vector: Vec,
        i: Vec,
        left: Vec | None,
    ) -> None:
        self.dtypes = dtypes
        self.entry = entry
        self.vector = vector
        self.i = i
        self.left = left
        self.ema_decay = ema_decay
        self.squares = squares
        self.real = working_type(dtypes.weight)
        self.lanes = _lanes(dtypes)
        self.paired = set(dtypes) <= {*PAIRABLE, None}
        self.moments = [role for role in MOMENTS if getattr(dtypes, role)]

    def span(self, role: str) -> Span:
        dtype = getattr(self.dtypes, role)
        address = getattr(self.entry, role) + self.i * dtype.itemsize
        return Span(dtype, address, self.lanes, self.left, paired=self.paired)

    def _scale(self, role: str) -> Span:
        place = self.vector * len(self.moments) + self.moments.index(role)
        return element(torch.uint8, self.entry.scales, place)

    def load(self, role: str, linear: bool = False) -> Vec:
        x = self.span(role).load()
        if self.dtypes.scales is not None and role in self.moments:
            scale = self._scale(role).load()
            x = decode_linear(x, scale) if linear else decode(x, scale, role)
        return x.to(self.real)

    def gradient(self) -> Vec:
        grad = self.load("grad")
        if self.squares is not None:  # It comes straight from memory, so it need not rest.
            self.squares.add(Sums().grad, self.span("grad").pad(grad, 0.0))
        return grad

    def weight(self, follow_rounded: bool) -> Vec:
        w = self.load("weight")
        narrower = self.dtypes.rounded
        if self.dtypes.low_bits is not None:
            w = join_weight(w, self.span("low_bits").load())
        if follow_rounded and narrower is not None:
            rounded = self.load("rounded")
            w = where(widen(narrow(w, narrower), narrower) == rounded, w, rounded)
        return w

    def noise(self, key: Vec, grad: Vec, wanted: bool) -> tuple[Vec | None, ...]:
        """For the weight, the first moment and the others."""
        if not wanted:
            return None, None, None
        index = lane_order(self.lanes, self.paired) + (self.entry.first_element + self.i)
        return noise_bits(key, index, grad.to(F32).view(I32))

    def store_moment(
        self, role: str, x: Vec, noise: Vec | None, linear_change: Vec | None = None
    ) -> None:
        """`linear_change` is how far it has moved, if its codes are linear."""
        if self.dtypes.scales is not None:
            x = self.span(role).pad(x, 0.0)
            if linear_change is None:
                x, new_scale = encode(x, noise, role)
            else:
                x, new_scale = encode_linear(x, linear_change, noise)
            self._scale(role).store(new_scale.shuffle([0]))
        self.span(role).store(x, noise)

    def move_weight(self, before: Vec, w: Vec, noise: Vec | None) -> None:
        self.span("weight").store(w, noise if self.dtypes.low_bits is None else HALF_UP)
        if self.dtypes.low_bits is not None:
            self.span("low_bits").store(w.view(I32))
        if self.dtypes.rounded is not None:
            self.span("rounded").store(w)
        if self.squares is not None or self.dtypes.average is not None:
            is_rounded = self.dtypes.weight.itemsize == 2 and self.dtypes.low_bits is None
            after = self.load("weight") if is_rounded else w
            self.track(after)
            self._measure(Sums().change, _difference(after, before))

    def track(self, w: Vec) -> None:
        """For the weight as it is stored."""
        self._measure(Sums().weight, w)
        if self.dtypes.average is not None:
            old = self.load("average")
            decay = self.ema_decay
            from_old = decay > 0.5
            share = where(from_old, 1.0 - decay, -decay)
            self.span("average").store(fma(_difference(w, old), share, where(from_old, old, w)))

    def _measure(self, column: int, x: Vec) -> None:
        if self.squares is not None:
            self.squares.add_later(column, self.span("weight").pad(x, 0.0), self.vector)


def update_kernel(
    job_type: type, variant: UpdateVariant, prepare: Callable[..., Any], update: Callable[..., None]
) -> Callable[[int], None]:
    """A kernel that calls `update(job, constants, stored)` for each vector of a list of tensors.

    `prepare(job, number)` gives a tensor's entry and its constants.
    """
    read_job = job_reader(job_type)
    lanes = _lanes(variant.dtypes)
    prepared = inlined(prepare)

    real = working_dtype(variant.dtypes.weight)
    slots = SLOTS if variant.measures else 0

    @inlined
    def new_ring(memory: Vec) -> Vec:
        return Squares.new_ring(real, lanes) if variant.measures else memory

    def squares_of(job: Any, ring: Vec, piece: Vec) -> Squares | None:
        return Squares(real, lanes, ring, job.tracking.sums, piece) if variant.measures else None

    @inlined
    def empty_slot(job: Any, ring: Vec, piece: Vec, slot: Vec) -> None:
        if squares := squares_of(job, ring, piece):
            squares.empty_slot(slot)

    @inlined
    def update_whole_or_tail(
        job: Any,
        entry: UpdateEntry,
        constants: Any,
        ring: Vec,
        piece: Vec,
        vector: Vec,
        i: Vec,
        left: Vec,
    ) -> None:
        # One branch, not one an access, lets LLVM overlap the moments' long chains.
        squares = squares_of(job, ring, piece)
        stored = partial(Stored, variant.dtypes, entry, job.tracking.ema_decay, squares, vector, i)
        run = partial(update, job, constants)
        branch(left >= lanes, lambda: run(stored(None)), lambda: run(stored(left)))

    def kernel(memory: int) -> None:
        job, _ = read_job(memory)
        partition = job.partition
        ring = new_ring(memory)
        while True:
            block = claim_block(memory)
            if block >= partition.blocks:
                break
            first = block * partition.pieces_per_block
            tensor = tensor_holding(partition, first)
            for piece in range(first, min(first + partition.pieces_per_block, partition.pieces)):
                while first_piece(partition, tensor + 1) <= piece:
                    tensor += 1
                entry, constants = prepared(job, tensor)
                start = (piece - first_piece(partition, tensor)) * PIECE
                # A piece has the vectors that start in it. No vector crosses the end of a row.
                stop = min(start + PIECE, entry.numel)
                width = entry.width
                row = start // width
                done = (start % width + lanes - 1) // lanes
                vector = row * ((width + lanes - 1) // lanes) + done
                row_stop = (row + 1) * width
                i = min(row * width + done * lanes, row_stop)
                while i < stop:
                    row_stop += width if i == row_stop else 0
                    update_whole_or_tail(
                        job, entry, constants, ring, piece, vector, i, row_stop - i
                    )
                    vector += 1
                    i = min(i + lanes, row_stop)
                for slot in range(slots):
                    empty_slot(job, ring, piece, slot)

    return kernel
