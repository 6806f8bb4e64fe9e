"""Cross-entropy as `contract` states it. Inside this module the classes are on the last axis."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import in_torch_func
from ..contract import ExtraGradient, LossInputs, LossOutputs, LossSpec, working_dtype
from ..labels import assert_on_device, bad_labels, can_be_read, label_error
from ..tensors.memory import may_overlap
from .slices import RowSlices
from .softmax import (
    Softmax,
    depth_below,
    over_temperature,
    softmax_of,
    times,
    transform_slope,
    transformed,
)
from .sums import sum_all, sum_last


class _Target(NamedTuple):
    soft_part: Tensor  # q without `own`
    own: Tensor  # an index target's own term of q
    live: Tensor
    weight: Tensor  # r
    share: Tensor  # of the mean's divisor


def _widened(inputs: LossInputs) -> Tensor:
    return inputs.logits.to(working_dtype(inputs.logits.dtype))


def _classes_last(inputs: LossInputs, spec: LossSpec) -> LossInputs:
    return RowSlices(inputs, spec.dim).inputs(())


def check_labels(inputs: LossInputs, spec: LossSpec) -> None:
    if inputs.target.is_floating_point():
        return
    labels = inputs.target.reshape(inputs.logits.movedim(spec.dim, -1).shape[:-1])
    classes = spec.total_classes or inputs.logits.shape[spec.dim]
    if in_torch_func():
        # vmap allows no branch on a value, but indexing checks its bounds.
        index = labels if spec.ignore_index is None else labels * (labels != spec.ignore_index)
        torch.zeros(1, device=labels.device).expand(classes).gather(0, index.reshape(-1))
    elif not can_be_read(labels):
        assert_on_device(~bad_labels(labels, classes, spec.ignore_index).any())
    elif error := label_error(labels, classes, spec.ignore_index):
        raise error


def live_rows_of(inputs: LossInputs, spec: LossSpec, z: Tensor) -> Tensor:
    rows = (*z.shape[:-1], 1)
    if inputs.target.is_floating_point() or spec.ignore_index is None:
        return torch.ones(rows, dtype=torch.bool, device=z.device)
    return inputs.target.reshape(rows) != spec.ignore_index


def _target(inputs: LossInputs, spec: LossSpec, z: Tensor) -> _Target:
    rows = (*z.shape[:-1], 1)
    classes = z.shape[-1]
    ones = torch.ones(rows, dtype=z.dtype, device=z.device)
    weight = ones if inputs.row_weight is None else inputs.row_weight.reshape(rows)
    live = live_rows_of(inputs, spec, z)
    c: Tensor | float = 1.0
    if inputs.class_weight is not None:
        c = inputs.class_weight[spec.first_class : spec.first_class + classes]
    if inputs.target.is_floating_point():
        t = inputs.target.to(z.dtype)
        q = c * (spec.target_scale * t + spec.target_shift(classes))
        return _Target(q, torch.zeros_like(z), live, weight, weight)

    labels = inputs.target.reshape(rows)
    is_label = torch.arange(classes, device=z.device) + spec.first_class == labels
    one_hot = c * (is_label & live).to(z.dtype)
    soft_part = (c * spec.target_shift(classes) * ones).expand(z.shape)
    share = torch.where(live, weight * sum_last(one_hot), 0)
    return _Target(soft_part, spec.target_scale * one_hot, live, weight, share)


def _row_losses(softmax: Softmax, target: _Target, spec: LossSpec) -> Tensor:
    q = target.soft_part + target.own
    losses = -sum_last(times(q, softmax.log_prob))
    if spec.z_loss:
        losses = losses + spec.z_loss * softmax.logsumexp.square()
    if spec.unit_mass:  # adds 0, and makes autograd agree with m = 1
        losses = losses + (1 - sum_last(q)) * (softmax.logsumexp - softmax.logsumexp.detach())
    losses = torch.where(target.live, target.weight, 0) * torch.where(target.live, losses, 0)
    return losses.squeeze(-1)


def _reduce(
    losses: Tensor, shares: Tensor, spec: LossSpec, normalizer: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if spec.reduction == "none":
        return losses.clone(memory_format=torch.contiguous_format), None
    if spec.reduction == "sum":
        return sum_all(losses).to(losses.dtype), None
    divisor = sum_all(shares) if normalizer is None else normalizer.clone()
    return (sum_all(losses) / divisor).to(losses.dtype), divisor.to(losses.dtype)


def differentiable_loss(inputs: LossInputs, spec: LossSpec, normalizer: Tensor | None) -> Tensor:
    """The loss alone, for autograd to differentiate to any order, in any of its inputs."""
    softmax = differentiable_softmax(inputs, spec)
    target = _target(_classes_last(inputs, spec), spec, softmax.depth)
    return _reduce(_row_losses(softmax, target, spec), target.share, spec, normalizer)[0]


def differentiable_softmax(inputs: LossInputs, spec: LossSpec) -> Softmax:
    """With the classes last. Ignored rows are taken as zeros."""
    check_labels(inputs, spec)
    rows = _classes_last(inputs, spec)
    x = _widened(rows)
    # Cleared before any arithmetic, or an ignored row's NaN would come back as 0 * NaN.
    cleared = torch.where(live_rows_of(inputs, spec, x), x, 0)
    return softmax_of(over_temperature(transformed(cleared, spec), rows.temperature), spec.floor)


def loss_forward(
    inputs: LossInputs,
    spec: LossSpec,
    normalizer: Tensor | None = None,
    *,
    stats: bool = False,
    log_prob: bool = False,
) -> LossOutputs:
    check_labels(inputs, spec)
    slices = RowSlices(inputs, spec.dim)
    results = []
    log_probs = torch.empty_like(inputs.logits) if log_prob else None
    for index in slices:
        out = None if log_probs is None else slices.of_logits(log_probs, index)
        results.append(_forward_rows(slices.inputs(index), spec, stats, out))
    losses, shares, top, sumexp_m1, soft_mass, *found_stats = map(
        slices.joined, zip(*results, strict=True)
    )
    loss, divisor = _reduce(losses, shares, spec, normalizer)
    saved = torch.stack([x.reshape(-1) for x in (top, sumexp_m1, soft_mass)])
    entropy, argmax = found_stats if stats else (None, None)
    return LossOutputs(loss, saved, divisor, entropy, argmax, log_probs)


def _forward_rows(
    inputs: LossInputs, spec: LossSpec, stats: bool, log_probs: Tensor | None
) -> list[Tensor]:
    z = over_temperature(transformed(_widened(inputs), spec), inputs.temperature)
    softmax = softmax_of(z, spec.floor)
    target = _target(inputs, spec, z)
    if log_probs is not None:
        log_probs.copy_(softmax.log_prob)
    results = [_row_losses(softmax, target, spec), target.share]
    results += softmax.top, softmax.sumexp_m1, sum_last(target.soft_part)
    if stats:
        # A softcap keeps the order, but would round distinct logits to a tie.
        uncapped = transformed(_widened(inputs), spec._replace(softcap=None))
        argmax = uncapped.argmax(-1) if z.shape[-1] else torch.zeros_like(softmax.top).long()
        results += softmax.entropy, argmax
    return results


def loss_backward(
    inputs: LossInputs,
    spec: LossSpec,
    saved: Tensor | None,
    upstream: Tensor,
    divisor: Tensor | None,
    *,
    inplace: bool = False,
    narrow: Tensor | None = None,
    extra: ExtraGradient | None = None,
) -> Tensor:
    slices = RowSlices(inputs, spec.dim)
    grad = gradient_memory(inputs, inplace)
    if saved is None:  # the logits are log-probabilities, and no forward has seen these labels
        check_labels(inputs, spec)
        saved = upstream.new_zeros((3, math.prod(slices.shape)))
    if upstream.numel() == 1:
        upstream = upstream.view(()).expand(slices.shape)
    for index in slices:
        per_row = (upstream, *saved, *(extra or (None, None)))
        numbers = [None if x is None else slices.of_rows(x, index) for x in per_row]
        part = _backward_rows(slices.inputs(index), spec, divisor, numbers)
        slices.of_logits(grad, index).copy_(part)
    return grad


def _backward_rows(
    inputs: LossInputs, spec: LossSpec, divisor: Tensor | None, numbers: list[Any]
) -> Tensor:
    upstream, top, sumexp_m1, soft_mass, extra_intercept, extra_slope = numbers
    z = over_temperature(transformed(_widened(inputs), spec), inputs.temperature)
    target = _target(inputs, spec, z)
    softmax = Softmax(top, sumexp_m1, depth_below(z, top, spec.floor))
    own = sum_last(target.own)
    others = 1 - own if spec.unit_mass else soft_mass  # m - own
    z_loss_slope = 2 * spec.z_loss * softmax.logsumexp if spec.z_loss else 0.0

    p = softmax.depth.exp() / (1 + sumexp_m1)
    plain = (others + own + z_loss_slope) * p - target.own - target.soft_part
    # The same in terms of p - 1, which does not cancel where p is close to 1.
    confident = (others + own + z_loss_slope) * softmax.log_prob.expm1()
    confident += (own - target.own) + (others - target.soft_part) + z_loss_slope
    grad = torch.where(p > 0.5, confident, plain)

    factor = target.weight * upstream
    grad *= factor if divisor is None else factor / divisor
    if extra_intercept is not None:
        grad += p * extra_intercept
    if extra_slope is not None:
        grad += times(p, softmax.depth) * extra_slope
    grad *= transform_slope(_widened(inputs), spec)
    return torch.where(target.live, over_temperature(grad, inputs.temperature), 0)


def gradient_memory(inputs: LossInputs, inplace: bool) -> Tensor:
    reuse = inplace and not may_overlap(inputs.logits)
    return inputs.logits if reuse else torch.empty_like(inputs.logits)
