"""Cross-entropy backward: one read and one write, with p recomputed from the saved numbers.

Where p is close to 1, p - q would cancel. There the gradient is built from 1 - p instead, which
the saved `sumexp_m1` gives to full precision.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ...series import UNDERFLOW
from ..jobs import LossJob, LossVariant
from ..simd.access import scatter, stack_buffer
from ..simd.binding import inlined
from ..simd.maths import exp, exp_factors, expm1, log1p
from ..simd.vector import F64, Operand, Vec, branch, fma, full, maximum, minimum, where
from .common import claim_block, job_reader, report_bad_label
from .rows import SOFT_MASS, SUMEXP_M1, TOP, Group, RowAccess

LARGEST_EXPONENT = {torch.float32: 88.5, torch.float64: 709.5}  # exp gives infinity there


class Row(NamedTuple):
    top: Vec
    factor: Vec  # what multiplies the whole row
    per_exp: Vec  # (m + 2 z_loss lse) p = per_exp * exp(z - top)
    at_label: Vec  # index target: the label's gradient
    confident: Vec  # dense target: whether one class has p > 2/3
    mass: Vec  # dense target: m
    excess: Vec  # dense target: per_exp - m
    per_depth: Vec  # what per_exp gains for each unit of z - top


def build(variant: LossVariant) -> Callable[[int], None]:
    rows = RowAccess(variant)
    step = rows.width
    read_job = job_reader(LossJob)
    locate = inlined(rows.locate)
    leave = inlined(rows.finish)

    def depth_and_slope(job: LossJob, group: Group, x: Vec, top: Vec) -> tuple[Vec, Operand]:
        if variant.log_prob:  # the caller's, so it may be positive
            return minimum(x, LARGEST_EXPONENT[rows.dtype]), 1.0
        return rows.below_top(job, group, x, top)

    def extra_factor(extra_intercept: Vec, per_depth: Vec, d: Vec) -> Vec:
        """Finite even at a depth of -inf, whose exp(d) is 0."""
        if not variant.extra_slope:
            return extra_intercept
        return fma(per_depth, maximum(d, UNDERFLOW), extra_intercept)

    @inlined
    def shared_factor(job: LossJob) -> Vec:
        one = full(1, F64)
        upstream = rows.scalar_or(where(job.settings.loss_per_row == 0, job.at.loss, 0), one)
        return upstream / rows.scalar_or(job.at.divisor, one) * job.settings.logit_scale

    @inlined
    def prepare(job: LossJob, group: Group, shared: Vec) -> Row:
        settings = job.settings
        zero = full(0, F64, rows.group_rows)
        top, sumexp_m1, soft_mass = (
            zero if variant.log_prob else rows.saved(job, group, which).load().to(F64)
            for which in (TOP, SUMEXP_M1, SOFT_MASS)
        )
        factor = shared * rows.per_row_factor(
            group, where(settings.loss_per_row == 0, 0, job.at.loss)
        )
        factor *= rows.per_row_factor(group, job.at.row_weight)
        factor = rows.over_temperature(group, factor)
        label_weight = zero if variant.dense else rows.label_weight(job, group)
        own = label_weight * settings.target_scale
        others = where(settings.unit_mass != 0, 1.0 - own, soft_mass)  # m - own
        z_loss_slope = branch(
            settings.z_loss == 0,
            lambda: zero,
            lambda: 2.0 * settings.z_loss * (top + log1p(sumexp_m1, rows.real)),
        )
        inverse = 1.0 / (1.0 + sumexp_m1)
        per_exp = (others + own + z_loss_slope) * inverse

        extra_share = rows.over_temperature(group, inverse * settings.logit_scale)
        extra_intercept, per_depth = (
            rows.per_row(group, base).load() * extra_share if present else zero
            for base, present in (
                (job.at.extra_intercept, variant.extra_intercept),
                (job.at.extra_slope, variant.extra_slope),
            )
        )
        at_label = zero
        if not variant.dense:
            d, slope = depth_and_slope(job, group, rows.label_logit(job, group), top.to(rows.real))
            p = exp(d) * inverse
            miss = -expm1(d) if variant.log_prob else where(d == 0, sumexp_m1 * inverse, 1.0 - p)
            shift = label_weight * settings.target_shift
            at_label = factor * slope * ((others + z_loss_slope) * p - own * miss - shift)
            if variant.extra_intercept:
                at_label += slope * exp(d) * extra_factor(extra_intercept, per_depth, d)
        if variant.extra_intercept:
            per_exp = fma(per_exp, factor, extra_intercept)
        elif not variant.soft_target:
            per_exp *= factor
        excess = (z_loss_slope - others * sumexp_m1) * inverse
        top, factor, per_exp, at_label, mass, excess = (
            x.to(rows.real) for x in (top, factor, per_exp, at_label, others, excess)
        )
        return Row(
            top, factor, per_exp, at_label, sumexp_m1 < 0.5, mass, excess, per_depth.to(rows.real)
        )

    @inlined
    def store_gradient(job: LossJob, group: Group, j: Vec, row: Row) -> None:
        x = rows.logits(job, group, j).load()
        row = Row(*map(rows.to_lanes, row))
        d, slope = depth_and_slope(job, group, x, row.top)
        if variant.soft_target:
            q = rows.soft_part(job, group, j)
            grad = fma(row.per_exp, exp(d), -q)
            if variant.dense and variant.log_prob:
                grad = where(d > -0.5, fma(row.mass, expm1(d), row.mass - q), grad)
            elif variant.dense:
                grad = where(row.confident & (d == 0), row.excess + (row.mass - q), grad)
            grad *= row.factor
        else:
            power, fraction = exp_factors(d, rough=variant.logits.itemsize == 2)
            grad = extra_factor(row.per_exp, row.per_depth, d) * power * fraction
        grad *= slope
        rows.prefetch(job, group, j, backward=True)
        if rows.across and not variant.dense:
            grad = where(group.label == j, row.at_label, grad)
        if not (rows.along or variant.dense):
            grad = rows.live_only(group, grad)
        rows.store(job, group, j, grad, x)

    @inlined
    def store_label_gradient(job: LossJob, group: Group, row: Row) -> None:
        """Where a vector holds several classes, one late store is cheaper than a test in each."""
        if not (variant.dense or rows.across):
            offsets = rows.label_offsets(group, job.settings.out)
            size = variant.logits.itemsize
            nowhere = stack_buffer(size)
            addresses = where(group.label >= 0, group.out + offsets * size, nowhere)
            scatter(variant.logits, addresses, row.at_label)

    @inlined
    def store_zero(job: LossJob, group: Group, j: Vec) -> None:
        rows.out(job, group, j).store(full(0, rows.real))

    def kernel(memory: int) -> None:
        job, results = read_job(memory)
        settings = job.settings
        shared = shared_factor(job)
        while True:
            block = claim_block(memory)
            if block >= settings.blocks:
                return leave()
            first = block * settings.groups_per_block
            for number in range(first, min(first + settings.groups_per_block, settings.groups)):
                group = locate(job, number)
                if group.any_bad_label:
                    report_bad_label(results)
                if group.any_live:
                    row = prepare(job, group, shared)
                    for j in range(0, settings.classes, step):
                        store_gradient(job, group, j, row)
                    store_label_gradient(job, group, row)
                else:
                    for j in range(0, settings.classes, step):
                        store_zero(job, group, j)

    return kernel
