"""Cross-entropy as `contract` states it. Inside this module the classes are on the last axis."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import in_torch_func
from ..contract import ExtraGradient, LossInputs, LossOutputs, LossSpec, working_dtype
from ..labels import assert_on_device, bad_labels, can_be_read, label_error
from ..tensors.memory import may_overlap
from .softmax import Softmax, depth_below, softmax_of, times, transform_slope, transformed
from .sums import sum_all, sum_last


class _Target(NamedTuple):
    spread: Tensor  # q, but for
    own: Tensor  # an index target's own term
    live: Tensor
    weight: Tensor  # r
    share: Tensor  # of the mean's divisor


def _classes_last(inputs: LossInputs, spec: LossSpec) -> Tensor:
    return inputs.logits.movedim(spec.dim, -1).to(working_dtype(inputs.logits.dtype))


def _transform(inputs: LossInputs, spec: LossSpec) -> Tensor:
    return transformed(_classes_last(inputs, spec), spec)


def check_labels(labels: Tensor, live: Tensor, classes: int, spec: LossSpec) -> None:
    if in_torch_func():
        # vmap allows no branch on a value, but indexing checks its bounds.
        index = torch.where(live, labels, 0).reshape(-1)
        torch.zeros(1, device=labels.device).expand(classes).gather(0, index)
    elif not can_be_read(labels):
        assert_on_device(~bad_labels(labels, classes, spec.ignore_index).any())
    elif error := label_error(labels.squeeze(-1), classes, spec.ignore_index):
        raise error


def live_rows_of(inputs: LossInputs, spec: LossSpec, z: Tensor) -> Tensor:
    rows = (*z.shape[:-1], 1)
    if inputs.target.is_floating_point() or spec.ignore_index is None:
        return torch.ones(rows, dtype=torch.bool, device=z.device)
    return inputs.target.reshape(rows) != spec.ignore_index


def _target(inputs: LossInputs, spec: LossSpec, z: Tensor) -> _Target:
    rows, classes = (*z.shape[:-1], 1), z.shape[-1]
    ones = torch.ones(rows, dtype=z.dtype, device=z.device)
    weight = ones if inputs.row_weight is None else inputs.row_weight.reshape(rows)
    live = live_rows_of(inputs, spec, z)
    c: Tensor | float = 1.0
    if inputs.class_weight is not None:
        c = inputs.class_weight[spec.first_class : spec.first_class + classes]
    if inputs.target.is_floating_point():
        t = inputs.target.movedim(spec.dim, -1).to(z.dtype)
        q = c * (spec.target_scale * t + spec.target_shift(classes))
        return _Target(q, torch.zeros_like(z), live, weight, weight)

    labels = inputs.target.reshape(rows)
    check_labels(labels, live, spec.total_classes or classes, spec)
    is_label = torch.arange(classes, device=z.device) + spec.first_class == labels
    one_hot = c * (is_label & live).to(z.dtype)
    spread = (c * spec.target_shift(classes) * ones).expand(z.shape)
    share = torch.where(live, weight * sum_last(one_hot), 0)
    return _Target(spread, spec.target_scale * one_hot, live, weight, share)


def _reduce(
    softmax: Softmax, target: _Target, spec: LossSpec, normalizer: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    q = target.spread + target.own
    losses = -sum_last(times(q, softmax.log_prob))
    if spec.z_loss:
        losses = losses + spec.z_loss * softmax.logsumexp.square()
    if spec.unit_mass:  # adds 0, and makes autograd agree with m = 1
        losses = losses + (1 - sum_last(q)) * (softmax.logsumexp - softmax.logsumexp.detach())
    losses = torch.where(target.live, target.weight, 0) * torch.where(target.live, losses, 0)
    if spec.reduction == "none":
        return losses.squeeze(-1).clone(memory_format=torch.contiguous_format), None
    if spec.reduction == "sum":
        return sum_all(losses).to(losses.dtype), None
    divisor = sum_all(target.share) if normalizer is None else normalizer.clone()
    return (sum_all(losses) / divisor).to(losses.dtype), divisor.to(losses.dtype)


def differentiable_loss(inputs: LossInputs, spec: LossSpec, normalizer: Tensor | None) -> Tensor:
    """The loss alone, for autograd to differentiate to any order, in any of its inputs."""
    softmax = differentiable_softmax(inputs, spec)
    return _reduce(softmax, _target(inputs, spec, softmax.depth), spec, normalizer)[0]


def differentiable_softmax(inputs: LossInputs, spec: LossSpec) -> Softmax:
    """With the classes last. Ignored rows are taken as zeros."""
    x = _classes_last(inputs, spec)
    # Cleared before any arithmetic, or an ignored row's NaN would come back as 0 * NaN.
    cleared = torch.where(live_rows_of(inputs, spec, x), x, 0)
    return softmax_of(transformed(cleared, spec), spec.floor)


def loss_forward(
    inputs: LossInputs,
    spec: LossSpec,
    normalizer: Tensor | None = None,
    *,
    stats: bool = False,
    log_prob: bool = False,
) -> LossOutputs:
    z = _transform(inputs, spec)
    softmax, target = softmax_of(z, spec.floor), _target(inputs, spec, z)
    loss, divisor = _reduce(softmax, target, spec, normalizer)
    saved = torch.stack(
        [x.reshape(-1) for x in (*(softmax.top, softmax.rest), sum_last(target.spread))]
    )
    outputs = LossOutputs(loss, saved, divisor)
    if stats:
        entropy = softmax.entropy.squeeze(-1)
        # A softcap keeps the order, but would round distinct logits to a tie.
        uncapped = _transform(inputs, spec._replace(softcap=None))
        argmax = uncapped.argmax(-1) if z.shape[-1] else torch.zeros_like(entropy).long()
        outputs = outputs._replace(entropy=entropy.contiguous(), argmax=argmax.contiguous())
    if log_prob:
        result = torch.empty_like(inputs.logits).copy_(softmax.log_prob.movedim(-1, spec.dim))
        outputs = outputs._replace(log_prob=result)
    return outputs


def loss_backward(
    inputs: LossInputs,
    spec: LossSpec,
    saved: Tensor | None,
    upstream: Tensor,
    divisor: Tensor | None,
    *,
    inplace: bool = False,
    extra: ExtraGradient | None = None,
) -> Tensor:
    z = _transform(inputs, spec)
    target = _target(inputs, spec, z)
    rows = target.live.shape
    if saved is None:
        top = rest = spread = torch.zeros_like(target.weight)
    else:
        top, rest, spread = (row.view(rows) for row in saved)
    softmax = Softmax(top, rest, depth_below(z, top, spec.floor))
    own = sum_last(target.own)
    others = 1 - own if spec.unit_mass else spread  # m - own
    z_loss_slope = 2 * spec.z_loss * softmax.logsumexp if spec.z_loss else 0.0

    p = softmax.depth.exp() / (1 + rest)
    plain = (others + own + z_loss_slope) * p - target.own - target.spread
    # The same in terms of p - 1, which does not cancel where p is close to 1.
    confident = (others + own + z_loss_slope) * softmax.log_prob.expm1()
    confident += (own - target.own) + (others - target.spread) + z_loss_slope
    grad = torch.where(p > 0.5, confident, plain)

    factor = target.weight * (upstream.view(()) if upstream.numel() == 1 else upstream.view(rows))
    grad *= factor if divisor is None else factor / divisor
    if extra is not None:
        grad += p * extra.level.view(rows)
        if extra.tilt is not None:
            grad += times(p, softmax.depth) * extra.tilt.view(rows)
    grad *= transform_slope(_classes_last(inputs, spec), spec)
    return stored_gradient(torch.where(target.live, grad, 0).movedim(-1, spec.dim), inputs, inplace)


def stored_gradient(grad: Tensor, inputs: LossInputs, inplace: bool) -> Tensor:
    reuse = inplace and not may_overlap(inputs.logits)
    return (inputs.logits if reuse else torch.empty_like(inputs.logits)).copy_(grad)
