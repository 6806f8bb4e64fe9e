"""Cross-entropy kernels.

A program works on tiles of ROWS rows by BLOCK classes: one wide row, or many narrow ones. Triton
specialises on strides of 1, so the same code runs along whichever axis is contiguous. Numbers that
belong to a row have shape (ROWS, 1).

Integer arguments are annotated `tensor`: `int` would pin them to 32 bits, unspecialised.
"""

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from .maths import divide, expm1, log1p, narrow, precise_exp, tanh_and_slope, widen

INF = constexpr(float("inf"))


@triton.jit
def _locate(group: tensor, middle: tensor, inner: tensor, ROWS: constexpr) -> tuple[tensor, ...]:
    """The group's place on the three row axes, its rows' numbers, and which of them exist."""
    groups_per_line = tl.cdiv(inner, ROWS)
    line = (group // groups_per_line).to(tl.int64)
    position = (group % groups_per_line).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return line // middle, line % middle, position, line * inner + position, position < inner


@triton.jit
def _labels(
    target: tensor,
    row: tensor,
    exists: tensor,
    ignore_index: tensor | None,
    first_class: tensor,
    classes: tensor,
    total_classes: tensor,
) -> tuple[tensor, tensor, tensor]:
    """Each row's label among these classes (or -1), whether it is live, and whether it is bad."""
    given = tl.load(target + row, mask=exists, other=0)
    live = exists
    if ignore_index is not None:
        live = live & (given != ignore_index)
    in_range = (given >= 0) & (given < total_classes)
    local = given - first_class
    label = tl.where(live & in_range & (local >= 0) & (local < classes), local, -1)
    return label, live & in_range, live & ~in_range


@triton.jit
def _factor(pointer: tensor | None, index: tensor, mask: tensor, REAL: constexpr) -> tensor:
    """pointer[index], or 1 if there is no such tensor; 0 outside the mask."""
    if pointer is None:
        value = mask.to(REAL)
    else:
        value = tl.load(pointer + index, mask=mask, other=0.0)
    return value


@triton.jit
def _transform(x: tensor, scale: tensor, cap: tensor, SOFTCAP: constexpr) -> tuple[tensor, tensor]:
    """z and the softcap's slope. `scale` is logit_scale / softcap."""
    z = x * scale
    slope = 1.0
    if SOFTCAP:
        z, slope = tanh_and_slope(z)
        z *= cap
    return z, slope


@triton.jit
def _floored(depth: tensor, FLOOR: constexpr) -> tensor:
    if FLOOR is not None:
        depth = tl.where(depth < FLOOR, FLOOR, depth)
    return depth


@triton.jit
def _spread_target(
    dense: tensor | None,
    class_weight: tensor | None,
    index: tensor,
    in_row: tensor,
    mask: tensor,
    scale: tensor,
    shift: tensor,
) -> tensor:
    """q, but for an index target's own term."""
    q = shift
    if dense is not None:
        q += scale * widen(tl.load(dense, mask=mask, other=0.0), shift.dtype)
    return q * _factor(class_weight, index, in_row, shift.dtype)


@triton.jit
def _row_sum(x: tensor) -> tensor:
    return tl.sum(x, 1, keep_dims=True).to(float64)


@triton.jit(do_not_specialize=["middle", "rows", "ignore_index", "first_class", "total_classes"])
def forward_kernel(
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
    out: tensor | None,
    out_outer: tensor,
    out_middle: tensor,
    out_inner: tensor,
    out_classes: tensor,
    class_weight: tensor | None,
    row_weight: tensor | None,
    saved: tensor,
    losses: tensor | None,
    entropy: tensor | None,
    argmax: tensor | None,
    partials: tensor,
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
) -> None:
    """An online softmax: one read, with the sums rescaled whenever the running maximum rises."""
    REAL: constexpr = saved.dtype.element_ty
    a, b = tl.full((), target_scale, REAL), tl.full((), target_shift, REAL)
    scale, cap = tl.full((), logit_scale / softcap, REAL), tl.full((), softcap, REAL)
    program = tl.program_id(0)
    i, j, k, row, exists = _locate(program, middle, inner, ROWS)
    logits += i * logits_outer + j * logits_middle + k * logits_inner
    live, bad = exists, exists & False
    if DENSE:
        target += i * target_outer + j * target_middle + k * target_inner
    else:
        label, live, bad = _labels(
            target, row, exists, ignore_index, first_class, classes, total_classes
        )
    wanted = exists  # a mask that differs between a tile's rows would break up its vector loads
    if ROWS == 1 and entropy is None and out is None:
        wanted = live
    lane = tl.arange(0, BLOCK)[None, :].to(INDEX)
    stop = classes
    if ROWS == 1:
        stop = tl.where(tl.max(wanted.to(tl.int32)) > 0, classes, 0)

    top = tl.full((ROWS, 1), -INF, REAL)
    rest = tl.zeros((ROWS, 1), float64)
    if FLOOR is not None:  # it is measured from the final maximum, so that takes a pass of its own
        for start in range(0, stop, BLOCK):
            column = start + lane
            mask = wanted & (column < classes)
            x = widen(tl.load(logits + column * logits_classes, mask=mask, other=0.0), REAL)
            z, _ = _transform(x, scale, cap, SOFTCAP)
            top = tl.maximum(top, tl.max(tl.where(mask, z, -INF), 1, keep_dims=True))
    met_top = exists & False  # whether `rest` has left out its 1 yet
    spread, spread_depth, mean_depth = rest, rest, rest
    peak, peak_index = tl.full((ROWS, 1), -INF, REAL), tl.zeros((ROWS, 1), tl.int64)

    fetched = tl.load(logits + lane * logits_classes, mask=wanted & (lane < classes), other=0.0)
    for start in range(0, stop, BLOCK):
        column = start + lane
        in_row = column < classes
        x = widen(fetched, REAL)
        # The next tile is on its way while this one is reduced.
        ahead = column + BLOCK
        fetched = tl.load(
            logits + ahead * logits_classes, mask=wanted & (ahead < classes), other=0.0
        )
        z, _ = _transform(x, scale, cap, SOFTCAP)
        z = tl.where(in_row, z, -INF)

        new_top = tl.maximum(top, tl.max(z, 1, keep_dims=True))
        rose = new_top > top
        drop = tl.where(top == -INF, 0.0, top - new_top)
        shrink = precise_exp(drop).to(float64)
        top = new_top
        # While a row has shown only -inf, measure from 0: -inf - -inf would poison the sums.
        depth = z - tl.where(top == -INF, 0.0, top)
        if FLOOR is not None:
            depth = tl.where(in_row, _floored(depth, FLOOR), -INF)
        e = tl.exp(depth)
        ties = tl.sum((depth == 0).to(tl.int32), 1, keep_dims=True)
        first_tie = (ties > 0) & (rose | ~met_top)
        old_one = met_top.to(float64)
        if entropy is not None:
            mean_depth = (mean_depth + drop * (rest + old_one)) * shrink
            mean_depth += _row_sum(e * tl.where(e == 0, 0.0, depth))
            best, best_lane = tl.max(
                tl.where(in_row, x * scale, -INF), 1, return_indices=True, keep_dims=True
            )
            peak_index = tl.where(best > peak, best_lane.to(tl.int64) + start, peak_index)
            peak = tl.where(best > peak, best, peak)
        rest = (rest + tl.where(rose, old_one, 0.0)) * shrink
        rest += _row_sum(tl.where(depth == 0, 0.0, e)) + (ties - first_tie.to(tl.int32))
        met_top |= first_tie
        if SPREAD:
            dense = None
            if DENSE:
                dense = target + column * target_classes
            q = _spread_target(
                dense, class_weight, first_class + column, in_row, wanted & in_row, a, b
            )
            spread_depth += tl.where(spread == 0, 0.0, spread * drop)
            spread_depth += _row_sum(q * tl.where(q == 0, 0.0, depth))  # 0 * -inf counts as 0
            spread += _row_sum(q)

    rest = tl.where(met_top, rest, float("nan"))  # a row of -inf has no softmax
    log_sum = log1p(rest.to(REAL))
    loss = spread * log_sum - spread_depth
    weight = _factor(row_weight, row, exists, REAL)
    share = weight
    if not DENSE:
        label_weight = _factor(class_weight, first_class + label, label >= 0, REAL)
        x_label = tl.load(logits + label * logits_classes, mask=label >= 0, other=0.0)
        z_label, _ = _transform(widen(x_label, REAL), scale, cap, SOFTCAP)
        own = label_weight.to(float64) * target_scale
        loss += tl.where(
            own == 0, 0.0, own * (log_sum - _floored(z_label.to(float64) - top, FLOOR))
        )
        share = weight.to(float64) * label_weight
    if Z_LOSS:
        logsumexp = top.to(float64) + log_sum
        loss += z_loss * logsumexp * logsumexp
    loss = tl.where(live, weight * loss, 0.0)

    saved += row
    tl.store(saved, tl.where(wanted, top, 0.0), mask=exists)
    tl.store(saved + rows, tl.where(wanted, rest, 0.0).to(REAL), mask=exists)
    tl.store(saved + rows + rows, tl.where(wanted, spread, 0.0).to(REAL), mask=exists)
    if losses is not None:
        tl.store(losses + row, loss.to(REAL), mask=exists)
    if entropy is not None:
        tl.store(entropy + row, (log_sum - mean_depth / (1.0 + rest)).to(REAL), mask=exists)
        tl.store(argmax + row, peak_index, mask=exists)
    partials += 3 * program.to(tl.int64)
    tl.store(partials, tl.sum(loss))
    tl.store(partials + 1, tl.sum(tl.where(live, share, 0.0).to(float64)))
    tl.store(partials + 2, tl.sum(bad.to(float64)))

    if out is not None:
        out += i * out_outer + j * out_middle + k * out_inner
        for start in range(0, classes, BLOCK):
            column = start + lane
            mask = exists & (column < classes)
            x = widen(tl.load(logits + column * logits_classes, mask=mask, other=0.0), REAL)
            z, _ = _transform(x, scale, cap, SOFTCAP)
            log_prob = narrow(_floored(z - top, FLOOR) - log_sum, out.dtype.element_ty)
            tl.store(out + column * out_classes, log_prob, mask=mask)


@triton.jit
def column_sum(partials: tensor, count: tensor, WIDTH: constexpr, COLUMN: constexpr) -> tensor:
    """In a fixed order."""
    BLOCK: constexpr = 2048
    sums = tl.zeros((BLOCK,), float64)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK).to(tl.int64)
        sums += tl.load(partials + index * WIDTH + COLUMN, mask=index < count, other=0.0)
    return tl.sum(sums)


@triton.jit(do_not_specialize=["programs"])
def reduce_kernel(
    partials: tensor,
    programs: tensor,
    normalizer: tensor | None,
    loss: tensor | None,
    divisor: tensor | None,
    labels_are_good: tensor,
) -> None:
    tl.store(labels_are_good, (column_sum(partials, programs, 3, 2) == 0).to(tl.int32))
    if loss is not None:
        total = column_sum(partials, programs, 3, 0)
        if divisor is not None:
            if normalizer is None:
                count = column_sum(partials, programs, 3, 1)
            else:
                count = tl.load(normalizer).to(float64)
            tl.store(divisor, count.to(divisor.dtype.element_ty))
            total /= count
        tl.store(loss, total.to(loss.dtype.element_ty))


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
    i, j, k, row, exists = _locate(tl.program_id(0) // parts, middle, inner, ROWS)
    logits += i * logits_outer + j * logits_middle + k * logits_inner
    out += i * out_outer + j * out_middle + k * out_inner
    zero = tl.zeros((ROWS, 1), REAL)
    live, own, label = exists, zero, tl.full((ROWS, 1), -1, tl.int64)
    if DENSE:
        target += i * target_outer + j * target_middle + k * target_inner
    else:
        label, live, _ = _labels(
            target, row, exists, ignore_index, first_class, classes, total_classes
        )
        own = a * _factor(class_weight, first_class + label, label >= 0, REAL)

    top, rest, others = zero, zero, zero
    if saved is not None:
        saved += row
        top = tl.load(saved, mask=live, other=0.0)
        rest = tl.load(saved + rows, mask=live, other=0.0)
        others = tl.load(saved + rows + rows, mask=live, other=0.0)
    if UNIT_MASS:
        others = 1.0 - own  # m - own
    pull = zero
    if Z_LOSS:
        pull = tl.full((), 2 * z_loss, REAL) * (top + log1p(rest))
    per_exp = divide(others + own + pull, 1.0 + rest)
    excess = divide(pull - (others + own) * rest, 1.0 + rest)  # per_exp - m, without cancelling
    factor = tl.load(upstream + row * UPSTREAM_STEP, mask=live, other=0.0)
    factor *= _factor(row_weight, row, live, REAL) * tl.full((), logit_scale, REAL)
    if divisor is not None:
        factor = divide(factor, zero + tl.load(divisor))

    wanted = live if ROWS == 1 else exists
    first = (tl.program_id(0) % parts).to(INDEX) * (TILES * BLOCK)
    for start in range(first, tl.minimum(first + TILES * BLOCK, classes), BLOCK):
        column = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)[None, :].to(INDEX)
        in_row = column < classes
        x = widen(tl.load(logits + column * logits_classes, mask=wanted & in_row, other=0.0), REAL)
        z, slope = _transform(x, scale, cap, SOFTCAP)
        depth = _floored(z - top, FLOOR)
        q = 0.0
        if SPREAD:
            dense = None
            if DENSE:
                dense = target + column * target_classes
            q = _spread_target(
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
