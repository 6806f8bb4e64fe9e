"""Cross-entropy forward: each program sums its own rows, and a second kernel adds them up."""

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from .loss_rows import factor_or_one, floored, locate, read_labels, spread_target, transform
from .maths import column_sum, log1p, narrow, precise_exp, widen

INF = constexpr(float("inf"))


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
    i, j, k, row, exists = locate(program, middle, inner, ROWS)
    logits += i * logits_outer + j * logits_middle + k * logits_inner
    live, bad = exists, exists & False
    if DENSE:
        target += i * target_outer + j * target_middle + k * target_inner
    else:
        label, live, bad = read_labels(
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
            z, _ = transform(x, scale, cap, SOFTCAP)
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
        z, _ = transform(x, scale, cap, SOFTCAP)
        z = tl.where(in_row, z, -INF)

        new_top = tl.maximum(top, tl.max(z, 1, keep_dims=True))
        rose = new_top > top
        drop = tl.where(top == -INF, 0.0, top - new_top)
        shrink = precise_exp(drop).to(float64)
        top = new_top
        # While a row has shown only -inf, measure from 0: -inf - -inf would poison the sums.
        depth = z - tl.where(top == -INF, 0.0, top)
        if FLOOR is not None:
            depth = tl.where(in_row, floored(depth, FLOOR), -INF)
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
            q = spread_target(
                dense, class_weight, first_class + column, in_row, wanted & in_row, a, b
            )
            spread_depth += tl.where(spread == 0, 0.0, spread * drop)
            spread_depth += _row_sum(q * tl.where(q == 0, 0.0, depth))  # 0 * -inf counts as 0
            spread += _row_sum(q)

    rest = tl.where(met_top, rest, float("nan"))  # a row of -inf has no softmax
    log_sum = log1p(rest.to(REAL))
    loss = spread * log_sum - spread_depth
    weight = factor_or_one(row_weight, row, exists, REAL)
    share = weight
    if not DENSE:
        label_weight = factor_or_one(class_weight, first_class + label, label >= 0, REAL)
        x_label = tl.load(logits + label * logits_classes, mask=label >= 0, other=0.0)
        z_label, _ = transform(widen(x_label, REAL), scale, cap, SOFTCAP)
        own = label_weight.to(float64) * target_scale
        loss += tl.where(own == 0, 0.0, own * (log_sum - floored(z_label.to(float64) - top, FLOOR)))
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
            z, _ = transform(x, scale, cap, SOFTCAP)
            log_prob = narrow(floored(z - top, FLOOR) - log_sum, out.dtype.element_ty)
            tl.store(out + column * out_classes, log_prob, mask=mask)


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
