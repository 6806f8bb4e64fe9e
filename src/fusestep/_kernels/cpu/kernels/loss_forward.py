"""Cross-entropy forward: a pass for each row's largest logit, then one for its sums.

The second pass finds the row in cache, and fetches the next row while it computes.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..jobs import BLOCK_TOTALS, BLOCKS_DONE, LossJob, LossVariant
from ..simd.access import Span, element, fetch_and_increment
from ..simd.binding import inlined
from ..simd.maths import exp_factors, log1p
from ..simd.vector import (
    F32,
    F64,
    I32,
    I64,
    Vec,
    branch,
    fma,
    fold,
    full,
    halves,
    maximum,
    minimum,
    where,
)
from .common import claim_block, job_reader, report_bad_label
from .rows import RUN, SOFT_MASS, SUMEXP_M1, TOP, Group, RowAccess

NOT_FOUND = 2**31 - 1


class Sums(NamedTuple):
    """Over the classes, with d = z - top. LLVM drops those that a variant does not use."""

    below: Vec  # exp(d) where d != 0
    ties: Vec  # 1 where d == 0
    soft_mass: Vec  # q
    soft_depth: Vec  # q * d
    mean_depth: Vec  # exp(d) * d


class Totals(NamedTuple):
    """The sums over the rows of one block."""

    loss: Vec
    divisor: Vec


def build(variant: LossVariant) -> Callable[[int], None]:
    rows = RowAccess(variant)
    step = rows.width
    stats = variant.stats
    log_prob = variant.log_prob
    read_job = job_reader(LossJob)
    locate = inlined(rows.locate)
    lowest = inlined(rows.lowest)
    leave = inlined(rows.finish)

    def scaled_logits(job: LossJob, group: Group, j: Vec) -> Vec:
        scaled = rows.scale(job, rows.logits(job, group, j).load())
        # A class that a bundle sees twice cannot change the peak.
        return scaled if rows.bundled else rows.pad(job, group, j, scaled, -math.inf)

    @inlined
    def raise_peak(job: LossJob, group: Group, j: Vec, peak: Vec) -> Vec:
        return maximum(peak, scaled_logits(job, group, j))

    @inlined
    def row_peak(job: LossJob, group: Group, peak: Vec) -> tuple[Vec, Vec]:
        peak = rows.over_classes(peak, maximum)
        return peak, rows.over_temperature(group, rows.cap(job, peak)[0])

    @inlined
    def no_sums() -> Sums:
        zeros = Sums(*[full(0, rows.real, rows.lanes)] * len(Sums._fields))
        return zeros._replace(ties=full(0, I32 if rows.real == F32 else I64, rows.lanes))

    @inlined
    def no_row_sums() -> Sums:
        return Sums(*[full(0, F64, rows.group_rows)] * len(Sums._fields))

    @inlined
    def accumulate(job: LossJob, group: Group, j: Vec, top: Vec, sums: Sums) -> Sums:
        rows.prefetch(job, group, j)
        d = rows.below_top(job, group, rows.logits(job, group, j).load(), rows.to_lanes(top))[0]
        d = rows.pad(job, group, j, d, -math.inf)
        power, fraction = exp_factors(d)
        sums = sums._replace(
            below=fma(where(d == 0, 0.0, power), fraction, sums.below),
            ties=sums.ties - (d == 0).to(sums.ties.element),  # true is -1
            mean_depth=fma(power * fraction, where(power == 0, 0.0, d), sums.mean_depth),
        )
        if not variant.soft_target:
            return sums
        q = rows.pad(job, group, j, rows.soft_part(job, group, j), 0.0)
        depth = fma(q, where(q == 0, 0.0, d), sums.soft_depth)  # 0 * -inf counts as 0
        return sums._replace(soft_mass=sums.soft_mass + q, soft_depth=depth)

    @inlined
    def add_run(row_sums: Sums, run: Sums) -> Sums:
        folded = (rows.over_classes(lanes, operator.add) for lanes in run)
        return Sums(*map(operator.add, row_sums, folded))

    def sumexp_m1_of(sums: Sums) -> Vec:
        return sums.below + (sums.ties - 1.0)

    @inlined
    def log_sum_of(sums: Sums) -> Vec:
        return log1p(sumexp_m1_of(sums), rows.real)

    @inlined
    def no_totals() -> Totals:
        return Totals(*[full(0, F64, rows.group_rows)] * 2)

    def store_loss(job: LossJob, group: Group, loss: Vec) -> None:
        losses = rows.per_row(group, job.at.loss)
        branch(job.settings.loss_per_row == 0, lambda: None, lambda: losses.store(loss))

    @inlined
    def skip(job: LossJob, group: Group) -> None:
        store_loss(job, group, full(0, F64))
        for which in (TOP, SUMEXP_M1, SOFT_MASS):
            rows.saved(job, group, which).store(full(0, F64))

    @inlined
    def finish(
        job: LossJob, group: Group, top: Vec, sums: Sums, log_sum: Vec, totals: Totals
    ) -> Totals:
        settings = job.settings
        loss = fma(sums.soft_mass, log_sum, -sums.soft_depth)
        share = weight = rows.per_row_factor(group, job.at.row_weight)
        if not variant.dense:
            label_weight = rows.label_weight(job, group)
            depth = rows.below_top(job, group, rows.label_logit(job, group), top.to(F64))[0]
            own = label_weight * settings.target_scale
            loss += where(own == 0, 0.0, own * (log_sum - depth))
            share = weight * label_weight
        plain = loss
        logsumexp = top + log_sum
        loss = weight * branch(
            settings.z_loss == 0,
            lambda: plain,
            lambda: plain + settings.z_loss * logsumexp * logsumexp,
        )
        loss, share = (rows.live_only(group, x) for x in (loss, share))

        store_loss(job, group, loss)
        rows.saved(job, group, TOP).store(top)
        rows.saved(job, group, SUMEXP_M1).store(sumexp_m1_of(sums))
        rows.saved(job, group, SOFT_MASS).store(sums.soft_mass)
        if stats:
            entropy = log_sum - sums.mean_depth / (sums.below + sums.ties)
            rows.per_row(group, job.at.entropy).store(entropy)
        return Totals(totals.loss + loss, totals.divisor + share)

    @inlined
    def nowhere() -> Vec:
        return full(NOT_FOUND, I32, rows.lanes)

    @inlined
    def find_peak(job: LossJob, group: Group, j: Vec, peak: Vec, found: Vec) -> Vec:
        """For each lane, the first step at which it held the peak."""
        lower = scaled_logits(job, group, j) < rows.to_lanes(peak)
        return where(lower, found, minimum(found, j // step))

    @inlined
    def store_argmax(job: LossJob, group: Group, found: Vec) -> None:
        classes = rows.first_class(job, found.to(I64) * step) + rows.lane_classes(I64)
        index = rows.over_classes(classes, minimum)
        rows.per_row(group, job.at.argmax, torch.int64).store(index)

    @inlined
    def store_log_prob(job: LossJob, group: Group, j: Vec, top: Vec, log_sum: Vec) -> None:
        x = rows.logits(job, group, j).load()
        d = rows.below_top(job, group, x, rows.to_lanes(top))[0]
        rows.store(job, group, j, d - rows.to_lanes(log_sum.to(rows.real)), x)

    def block_totals(results: Vec, block: Vec) -> Span:
        return element(torch.float64, results, BLOCK_TOTALS + 2 * block)._replace(lanes=2)

    @inlined
    def report(results: Vec, block: Vec, totals: Totals) -> Vec:
        """Gives the number of blocks that were done before this one."""
        loss, divisor = (fold(total, operator.add) for total in totals)
        block_totals(results, block).store(loss.shuffle([0, 1], divisor))
        return fetch_and_increment(results + 8 * BLOCKS_DONE)

    @inlined
    def no_blocks() -> Vec:
        return full(0, F64, 2)

    @inlined
    def add_block(results: Vec, block: Vec, both: Vec) -> Vec:
        return both + block_totals(results, block).load()

    @inlined
    def store_reduced(job: LossJob, both: Vec) -> None:
        total, counted = halves(both)
        divisor = rows.scalar_or(job.at.normalizer, counted)
        is_sum = job.at.divisor == 0
        element(rows.dtype, job.at.loss).store(where(is_sum, total, total / divisor))
        branch(is_sum, lambda: None, lambda: element(rows.dtype, job.at.divisor).store(divisor))

    def kernel(memory: int) -> None:
        job, results = read_job(memory)
        settings = job.settings
        classes = settings.classes
        while True:
            block = claim_block(memory)
            if block >= settings.blocks:
                return leave()
            totals = no_totals()
            first = block * settings.groups_per_block
            for number in range(first, min(first + settings.groups_per_block, settings.groups)):
                group = locate(job, number)
                if group.any_bad_label:
                    report_bad_label(results)
                if not (group.any_live or stats or log_prob):
                    skip(job, group)
                    continue

                peaks = lowest()
                for j in range(0, classes, step):
                    peaks = raise_peak(job, group, j, peaks)
                peak, top = row_peak(job, group, peaks)

                sums = no_row_sums()
                for start in range(0, classes, RUN * step):
                    run = no_sums()
                    for j in range(start, min(start + RUN * step, classes), step):
                        run = accumulate(job, group, j, top, run)
                    sums = add_run(sums, run)
                log_sum = log_sum_of(sums)
                totals = finish(job, group, top, sums, log_sum, totals)

                if stats:
                    found = nowhere()
                    for j in range(0, classes, step):
                        found = find_peak(job, group, j, peak, found)
                    store_argmax(job, group, found)
                if log_prob:
                    for j in range(0, classes, step):
                        store_log_prob(job, group, j, top, log_sum)

            # Whichever thread ends last adds up the blocks, always in the same order.
            if report(results, block, totals) == settings.blocks - 1 and not settings.loss_per_row:
                both = no_blocks()
                for done in range(settings.blocks):
                    both = add_block(results, done, both)
                store_reduced(job, both)

    return kernel
