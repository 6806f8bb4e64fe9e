"""Row weights and reductions in plain torch, for the losses that reduce outside the kernels."""

import torch
from torch import Tensor

from ..._kernels.contract import LossInputs, LossSpec, row_shape
from ..._kernels.reference.sums import sum_all
from ..._kernels.transfers import to_device


def live_rows(labels: Tensor, spec: LossSpec) -> Tensor:
    if spec.ignore_index is None:
        return torch.ones_like(labels, dtype=torch.bool)
    return labels != spec.ignore_index


def label_weights(labels: Tensor, class_weight: Tensor | None, spec: LossSpec) -> Tensor:
    """c[label], or 0 for an ignored row. A label out of range is left for the kernels to report."""
    live = live_rows(labels, spec)
    if class_weight is None or len(class_weight) == 0:
        return live
    return torch.where(live, class_weight[labels.clamp(0, len(class_weight) - 1)], 0)


def mean_divisor(inputs: LossInputs, spec: LossSpec) -> Tensor:
    """The logits' values are not read."""
    like, target, class_weight, row_weight, _ = inputs
    rows = row_shape(like.shape, spec.dim)
    shares = like.new_ones(rows, dtype=torch.float32) if row_weight is None else row_weight
    if not target.is_floating_point():
        labels = to_device(target, like.device).reshape(rows)
        weights = label_weights(labels, class_weight, spec)
        shares = torch.where(live_rows(labels, spec), shares * weights, 0)
    return sum_all(shares)


def reduced(losses: Tensor, reduction: str, divisor: Tensor | None) -> Tensor:
    if reduction == "none":
        return losses
    total = sum_all(losses)
    return (total if divisor is None else total / divisor).to(losses.dtype)
