"""An online softmax that each lane of a tile keeps for itself, so that the loop needs no barrier.

A logit costs one exponential: of minus its distance from the lane's maximum. That is its own term
if it is the lower of the two, and otherwise the factor by which the lane's sums shrink.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .maths import INF, exp, fma, lowest


class Softmax(NamedTuple):
    """With gap = top - z. Functions take a `decay` of -1 / temperature."""

    top: tensor  # max(z)
    rest: tensor  # sum(exp(decay * gap)) - 1, which keeps its relative accuracy near 0
    mass: tensor  # sum(q)
    target_gap: tensor  # sum(q * gap)
    own_gap: tensor  # sum(exp(decay * gap) * gap)


@triton.jit
def empty(TILE: constexpr, REAL: constexpr) -> Softmax:
    """Its top is finite, so that a logit of -inf is at an infinite distance and not at NaN."""
    zero = tl.full((TILE.rows, TILE.classes), 0, REAL)
    return Softmax(zero + lowest(REAL), zero - 1, zero, zero, zero)


@triton.jit
def times(weight: tensor, gap: tensor) -> tensor:
    """0 times infinity counts as 0."""
    return tl.where(weight == 0, 0.0, weight * gap)


@triton.jit
def absorb(
    lanes: Softmax, z: tensor, q: tensor | None, decay: tensor, ENTROPY: constexpr
) -> Softmax:
    top, rest, mass, target_gap, own_gap = lanes
    rose, distance = z > top, tl.abs(z - top)
    e = exp(distance * decay)
    if q is not None:
        moved = tl.where(rose, mass, q)
        target_gap = tl.where(moved == 0, target_gap, fma(moved, distance, target_gap))
        # These compile to one addition. Unless the mass seems to depend on the logits, Triton keeps
        # a second copy of it, spread over the threads in another way.
        mass = tl.where(rose, mass + q, fma(q, 1.0, mass))
    shrink = tl.where(rose, e, 1.0)
    if ENTROPY:
        own_gap = fma(own_gap, shrink, times(tl.where(rose, fma(rest, e, e), e), distance))
    return Softmax(tl.maximum(top, z), fma(rest, shrink, e), mass, target_gap, own_gap)


@triton.jit
def single(z: tensor, q: tensor | None) -> Softmax:
    """Of lanes that get one logit each."""
    zero = tl.zeros(z.shape, z.dtype)
    return Softmax(z, zero, zero if q is None else zero + q, zero, zero)


@triton.jit
def _add(a: tensor, b: tensor) -> tensor:
    return a + b


@triton.jit
def _greater(a: tensor, b: tensor) -> tensor:
    return tl.maximum(a, b)


@triton.jit
def _in_pairs(x: tensor, combine: constexpr) -> tensor:
    """Reduces each row. Splitting makes Triton give a whole row to one thread."""
    if x.shape[1] > 1:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        x = _in_pairs(combine(even, odd), combine)
    return x


@triton.jit
def greatest(x: tensor, TILE: constexpr) -> tensor:
    return _in_pairs(x, _greater) if TILE.packed else tl.max(x, 1, keep_dims=True)


@triton.jit
def total(x: tensor, TILE: constexpr) -> tensor:
    if TILE.packed:
        sums = _in_pairs(tl.where(tl.arange(0, x.shape[1])[None, :] < TILE.packed, x, 0), _add)
    else:
        sums = tl.sum(x, 1, keep_dims=True)
    return sums


@triton.jit
def join(lanes: Softmax, decay: tensor, TILE: constexpr) -> Softmax:
    """Of each whole row. A row of -inf, or one that holds +inf, gets a `rest` of NaN."""
    top, rest, mass, target_gap, own_gap = lanes
    if TILE.classes > 1:
        top = greatest(lanes.top, TILE)
        gap = top - lanes.top
        e = exp(gap * decay)
        term = fma(rest, e, e)
        ties = total((gap == 0).to(tl.int32), TILE) - 1
        rest = total(tl.where(gap == 0, rest, term), TILE) + ties
        target_gap = total(target_gap + times(mass, gap), TILE)
        own_gap = total(own_gap * e + times(term, gap), TILE)
        mass = total(mass, TILE)
    top = tl.where(rest < 0, -INF, top)
    return Softmax(top, tl.where(tl.abs(top) == INF, float("nan"), rest), mass, target_gap, own_gap)
