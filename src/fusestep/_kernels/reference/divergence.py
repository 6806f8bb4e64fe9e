"""The divergence as `DivergenceSpec` states it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..contract import (
    DivergenceOutputs,
    DivergenceRow,
    DivergenceSpec,
    LossInputs,
    working_dtype,
)
from ..series import EXP_GAP, UNDERFLOW
from .cross_entropy import gradient_memory
from .slices import RowSlices
from .softmax import Softmax, gradient_only, softmax_of, transform_slope, transformed
from .sums import sum_last


class _Side(NamedTuple):
    y: Tensor
    top: Tensor
    softmax: Softmax

    @property
    def p(self) -> Tensor:
        return self.softmax.depth.exp() / (1 + self.softmax.sumexp_m1)


class _Classes(NamedTuple):
    term: Tensor  # of the divergence
    grad_term: Tensor
    difference: Tensor  # S - T


def _sides(inputs: LossInputs, spec: DivergenceSpec) -> tuple[_Side, _Side, Tensor]:
    """The student, the teacher, and which rows count."""
    real = working_dtype(inputs.logits.dtype)
    rows = (*inputs.logits.shape[:-1], 1)
    weight = inputs.row_weight
    live = (inputs.logits.new_ones(rows) if weight is None else weight.reshape(rows)) != 0
    sides = []
    for x, transform in ((inputs.logits, spec.student), (inputs.target, spec.teacher)):
        y = transformed(torch.where(live, x.to(real), 0), transform)
        top = y.detach().amax(-1, keepdim=True) if y.shape[-1] else y.new_zeros(rows)
        sides.append(_Side(y.detach(), top, softmax_of((y - top) / spec.temperature)))
    student, teacher = sides
    return student, teacher, live


def _exact_difference(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """a - b, and what its rounding lost (Knuth)."""
    rounded = a - b
    part = rounded - a
    return rounded, ((a - (rounded - part)) - (b + part)).nan_to_num(0.0)


def _shift(student: _Side, teacher: _Side) -> Tensor:
    return (student.softmax.sumexp_m1.log1p() - teacher.softmax.sumexp_m1.log1p()).detach()


def _log_ratio(student: _Side, teacher: _Side, spec: DivergenceSpec) -> Tensor:
    gap, lost = _exact_difference(student.y, teacher.y)
    top_gap, top_lost = _exact_difference(student.top, teacher.top)
    value = ((gap - top_gap) + (lost - top_lost)) / spec.temperature - _shift(student, teacher)
    return value + gradient_only(student.softmax.log_prob)


def _gap_below(u: Tensor) -> Tensor:
    """For u <= 0: u exp(u) - expm1(u), which is about u^2 / 2."""
    near = u.clamp(min=-1)
    far = u.clamp(min=UNDERFLOW)
    series = torch.zeros_like(u)
    for coefficient in reversed(EXP_GAP[8 * u.itemsize]):
        series = series * near + coefficient
    return torch.where(u > -0.5, near.square() * series, far * far.exp() - far.expm1())


def _gap_above(u: Tensor) -> Tensor:
    """For u <= 0: expm1(u) - u, which is about the same."""
    return u * u.expm1() - _gap_below(u)


def _classes(student: _Side, teacher: _Side, spec: DivergenceSpec) -> _Classes:
    ratio = _log_ratio(student, teacher, spec)
    leads = ratio > 0
    larger = torch.where(leads, student.p, teacher.p)
    unbounded = torch.where(larger == 0, 0, torch.where(leads, -ratio, ratio))
    u = unbounded.clamp(min=UNDERFLOW)  # the log of the smaller probability over the larger
    e = u.exp()
    less_one = u.expm1()
    difference = larger * torch.where(leads, -less_one, less_one)
    if spec.kind == "mixed":
        teacher_share = u.new_tensor(spec.beta)
        student_share = u.new_tensor(1 - spec.beta)
        major = torch.where(leads, student_share, teacher_share)  # the larger probability's share
        minor = torch.where(leads, teacher_share, student_share)
        mixture = major + minor * e
        log_mixture = _log_near_one(minor * less_one, mixture.log())
        log_smaller = _log_near_one(major * less_one / mixture, u - log_mixture)
        term = major * _gap_above(log_mixture) + minor * mixture * _gap_below(log_smaller)
        grad_term = larger * torch.where(leads, -log_mixture, e * log_smaller)
        return _Classes(larger * term, grad_term, difference)
    first_leads = leads if spec.kind == "reverse" else ~leads  # the first argument of KL
    term = torch.where(
        first_leads, _gap_above(torch.where(first_leads, unbounded, 0)), _gap_below(u)
    )
    grad_term = difference
    if spec.kind == "reverse":
        grad_term = larger * torch.where(leads, -unbounded, e * u)
    return _Classes(larger * term, grad_term, difference)


def _log_near_one(less_one: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(less_one > -0.5, less_one.clamp(min=-0.75).log1p(), otherwise)


def divergence_forward(inputs: LossInputs, spec: DivergenceSpec) -> DivergenceOutputs:
    slices = RowSlices(inputs, -1)
    parts = [differentiable_divergence(slices.inputs(index), spec) for index in slices]
    values, entropies, saved = zip(*parts, strict=True)
    return DivergenceOutputs(slices.joined(values), slices.joined(entropies), torch.cat(saved, 1))


def differentiable_divergence(inputs: LossInputs, spec: DivergenceSpec) -> DivergenceOutputs:
    """On all the rows at once. Autograd can differentiate it to any order."""
    student, teacher, live = _sides(inputs, spec)
    term, grad_term, difference = _classes(student, teacher, spec)
    value = sum_last(term) - spec.curvature / 2 * sum_last(difference).square()
    value = torch.where(value < 0, gradient_only(value), value)
    row = DivergenceRow(
        student.top,
        teacher.top,
        student.softmax.sumexp_m1,
        teacher.softmax.sumexp_m1,
        _shift(student, teacher),
        sum_last(grad_term),
        sum_last(torch.where(student.softmax.depth == 0, 0, grad_term)),
    )
    value, entropy = (
        torch.where(live, x, 0).squeeze(-1).contiguous()
        for x in (value, student.softmax.entropy.detach())
    )
    return DivergenceOutputs(value, entropy, torch.stack([x.reshape(-1) for x in row]).detach())


def divergence_backward(
    inputs: LossInputs,
    spec: DivergenceSpec,
    saved: Tensor,
    upstream: Tensor,
    *,
    inplace: bool = False,
    narrow: Tensor | None = None,
) -> Tensor:
    slices = RowSlices(inputs, -1)
    grad = gradient_memory(inputs, inplace)
    for index in slices:
        row = DivergenceRow(*(slices.of_rows(numbers, index) for numbers in saved))
        part = _backward_rows(slices.inputs(index), spec, row, slices.of_rows(upstream, index))
        grad[index] = part
    return grad


def _backward_rows(inputs: LossInputs, spec: DivergenceSpec, row: Any, upstream: Tensor) -> Tensor:
    student, teacher, live = _sides(inputs, spec)
    grad_term = _classes(student, teacher, spec).grad_term
    sumexp_m1 = row.student_sumexp_m1
    # At the top of a confident row, the plain form would cancel.
    at_top = (grad_term * sumexp_m1 - row.grad_term_below) / (1 + sumexp_m1)
    grad = torch.where(
        (student.softmax.depth == 0) & (sumexp_m1 < 0.5),
        at_top,
        grad_term - student.p * row.grad_term,
    )
    grad *= upstream * spec.gradient_scale
    grad *= transform_slope(inputs.logits.to(grad.dtype), spec.student)
    return torch.where(live, grad, 0)
