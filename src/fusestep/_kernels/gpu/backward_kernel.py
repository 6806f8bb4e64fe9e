"""Cross-entropy backward, with p recomputed from the saved numbers."""

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from .loss_rows import factor_or_one, floored, locate, read_labels, spread_target, transform
from .maths import divide, expm1, log1p, narrow, precise_exp, widen


@triton.jit(do_not_specialize=["middle", "rows", "ignore_index", "first_class", "total_classes"])
def backward_kernel(
    logits: tensor,
    logits_outer: tensor,
    logits_middle: tensor,
    logits_inner: tensor,
    logits_classes: tensor,
    target: tensor,
    target_outer: tensor,
    target_middle: tensor,
    target_inner: tensor,
    target_classes: tensor,
    out: tensor,
    out_outer: tensor,
    out_middle: tensor,
    out_inner: tensor,
    out_classes: tensor,
    class_weight: tensor | None,
    row_weight: tensor | None,
    saved: tensor | None,
    upstream: tensor,
    divisor: tensor | None,
    middle: tensor,
    inner: tensor,
    classes: tensor,
    rows: tensor,
    ignore_index: tensor | None,
    first_class: tensor,
    total_classes: tensor,
    target_scale: float64,
    target_shift: float64,
    logit_scale: float64,
    softcap: float64,
    z_loss: float64,
    DENSE: constexpr,
    SPREAD: constexpr,
    SOFTCAP: constexpr,
    Z_LOSS: constexpr,
    FLOOR: constexpr,
    UNIT_MASS: constexpr,
    INDEX: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
    TILES: constexpr,
    UPSTREAM_STEP: constexpr,
) -> None:
    """One read and one write. A program takes TILES tiles, so that few rows still fill the GPU."""
    REAL: constexpr = upstream.dtype.element_ty
    a, b = tl.full((), target_scale, REAL), tl.full((), target_shift, REAL)
    scale, cap = tl.full((), logit_scale / softcap, REAL), tl.full((), softcap, REAL)
    parts = tl.cdiv(classes, TILES * BLOCK)
    i, j, k, row, exists = locate(tl.program_id(0) // parts, middle, inner, ROWS)
    logits += i * logits_outer + j * logits_middle + k * logits_inner
    out += i * out_outer + j * out_middle + k * out_inner
    zero = tl.zeros((ROWS, 1), REAL)
    live, own, label = exists, zero, tl.full((ROWS, 1), -1, tl.int64)
    if DENSE:
        target += i * target_outer + j * target_middle + k * target_inner
    else:
        label, live, _ = read_labels(
            target, row, exists, ignore_index, first_class, classes, total_classes
        )
        own = a * factor_or_one(class_weight, first_class + label, label >= 0, REAL)

    top, rest, others = zero, zero, zero
    if saved is not None:
        saved += row
        top = tl.load(saved, mask=live, other=0.0)
        rest = tl.load(saved + rows, mask=live, other=0.0)
        others = tl.load(saved + rows + rows, mask=live, other=0.0)
    if UNIT_MASS:
        others = 1.0 - own  # m - own
    z_loss_slope = zero
    if Z_LOSS:
        z_loss_slope = tl.full((), 2 * z_loss, REAL) * (top + log1p(rest))
    per_exp = divide(others + own + z_loss_slope, 1.0 + rest)
    excess = divide(
        z_loss_slope - (others + own) * rest, 1.0 + rest
    )  # per_exp - m, without cancelling
    factor = tl.load(upstream + row * UPSTREAM_STEP, mask=live, other=0.0)
    factor *= factor_or_one(row_weight, row, live, REAL) * tl.full((), logit_scale, REAL)
    if divisor is not None:
        factor = divide(factor, zero + tl.load(divisor))

    wanted = live if ROWS == 1 else exists
    first = (tl.program_id(0) % parts).to(INDEX) * (TILES * BLOCK)
    for start in range(first, tl.minimum(first + TILES * BLOCK, classes), BLOCK):
        column = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)[None, :].to(INDEX)
        in_row = column < classes
        x = widen(tl.load(logits + column * logits_classes, mask=wanted & in_row, other=0.0), REAL)
        z, slope = transform(x, scale, cap, SOFTCAP)
        depth = floored(z - top, FLOOR)
        q = 0.0
        if SPREAD:
            dense = None
            if DENSE:
                dense = target + column * target_classes
            q = spread_target(
                dense, class_weight, first_class + column, in_row, wanted & in_row, a, b
            )
        own_here = tl.where(column == label.to(INDEX), own, 0.0)
        if logits.dtype.element_ty.primitive_bitwidth == 16:
            e = tl.exp(depth)
        else:
            e = precise_exp(depth)
        grad = per_exp * e - own_here - q
        # Where p is close to 1 that cancels, so there the gradient is built from p - 1.
        shortfall = (own - own_here) + (others - q)
        if saved is None:
            grad = tl.where(depth > -0.5, per_exp * expm1(depth) + shortfall, grad)
        else:
            grad = tl.where((depth == 0) & (rest < 0.5), excess + shortfall, grad)
        grad = tl.where(live, grad * slope * factor, 0.0)
        tl.store(out + column * out_classes, narrow(grad, out.dtype.element_ty), exists & in_row)
