"""An online softmax that each lane of a tile keeps for itself, so that the loop needs no barrier.

A lane's sums are relative to its base, which is one of its logits. A logit costs one exponential:
its own term; or, if it becomes the base, the factor by which the lane's sums shrink.

Only a logit that is well above the base replaces it. If every new maximum did, a rising row would
shrink the sums at each step, and the errors of those exponentials would add up. As it is, each
such error fades geometrically.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .maths import INF, divide, exp, fma, lowest

HEADROOM = constexpr(0.5)  # how far a logit may be above the base, once it is over the temperature


class Softmax(NamedTuple):
    """With gap = base - z. Functions take a `sharpness` of 1 / temperature."""

    base: tensor  # at most the headroom below max(z), and equal to it in a confident row
    sumexp_m1: tensor  # sum(exp(-sharpness * gap)) - 1, which keeps its relative accuracy near 0
    mass: tensor  # sum(q)
    target_gap: tensor  # sum(q * gap)
    own_gap: tensor  # sum(exp(-sharpness * gap) * gap)
    top: tensor  # max(z). It costs nothing unless it is used


@triton.jit
def empty(TILE: constexpr, REAL: constexpr) -> Softmax:
    """Its base is finite, so that a logit of -inf is at an infinite distance and not at NaN."""
    zero = tl.full((TILE.rows, TILE.classes), 0, REAL)
    return Softmax(zero + lowest(REAL), zero - 1, zero, zero, zero, zero + lowest(REAL))


@triton.jit
def times(weight: tensor, gap: tensor) -> tensor:
    """0 times infinity counts as 0."""
    return tl.where(weight == 0, 0.0, weight * gap)


@triton.jit
def absorb(
    lanes: Softmax, z: tensor, q: tensor | None, sharpness: tensor, ENTROPY: constexpr
) -> Softmax:
    base, sumexp_m1, mass, target_gap, own_gap, top = lanes
    gap = base - z
    rose = gap < -HEADROOM / sharpness
    distance = tl.where(rose, gap * -1.0, gap)  # from the new base, of what is not that
    e = exp(distance * (sharpness * -1.0))
    if q is not None:
        moved = tl.where(rose, mass, q)
        target_gap = tl.where(moved == 0, target_gap, fma(moved, distance, target_gap))
        # These compile to one addition. Unless the mass seems to depend on the logits, Triton keeps
        # a second copy of it, spread over the threads in another way.
        mass = tl.where(rose, mass + q, fma(q, 1.0, mass))
    shrink = tl.where(rose, e, 1.0)
    if ENTROPY:
        own_gap = fma(own_gap, shrink, times(tl.where(rose, fma(sumexp_m1, e, e), e), distance))
    sumexp_m1 = fma(sumexp_m1, shrink, e)
    return Softmax(
        tl.where(rose, z, base), sumexp_m1, mass, target_gap, own_gap, tl.maximum(top, z)
    )


@triton.jit
def based_on_top(lanes: Softmax, sharpness: tensor) -> Softmax:
    """The same sums, relative to each lane's maximum."""
    base, sumexp_m1, mass, target_gap, own_gap, top = lanes
    lift = top - base
    term = exp(lift * sharpness)  # the very one that the maximum added
    own_gap = divide(fma(sumexp_m1 + 1.0, lift, own_gap), term)
    sumexp_m1 = tl.where(lift == 0, sumexp_m1, divide((sumexp_m1 - term) + 1.0, term))
    return Softmax(top, sumexp_m1, mass, fma(mass, lift, target_gap), own_gap, top)


@triton.jit
def single(z: tensor, q: tensor | None) -> Softmax:
    """Of lanes that get one logit each."""
    zero = tl.zeros(z.shape, z.dtype)
    return Softmax(z, zero, zero if q is None else zero + q, zero, zero, z)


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
def join(lanes: Softmax, sharpness: tensor, TILE: constexpr) -> Softmax:
    """Of each whole row. A row of -inf, or one that holds +inf, gets a `sumexp_m1` of NaN."""
    base, sumexp_m1, mass, target_gap, own_gap, _ = lanes
    if TILE.classes > 1:
        base = greatest(lanes.base, TILE)
        gap = base - lanes.base
        e = exp(gap * (sharpness * -1.0))
        term = fma(sumexp_m1, e, e)
        ties = total((gap == 0).to(tl.int32), TILE) - 1
        sumexp_m1 = total(tl.where(gap == 0, sumexp_m1, term), TILE) + ties
        target_gap = total(target_gap + times(mass, gap), TILE)
        own_gap = total(own_gap * e + times(term, gap), TILE)
        mass = total(mass, TILE)
    base = tl.where(sumexp_m1 < 0, -INF, base)
    sumexp_m1 = tl.where(tl.abs(base) == INF, float("nan"), sumexp_m1)
    return Softmax(base, sumexp_m1, mass, target_gap, own_gap, base)
