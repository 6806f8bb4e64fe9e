"""Adam as `contract` states it, a slice of a tensor at a time."""

import math

import torch
from torch import Tensor

from ..contract import AdamSpec, UpdateBatch
from .storage import stored_updates
from .sums import widest_dtype


def _one_less_power(beta: float, t: Tensor) -> Tensor:
    """1 - beta^t, accurate in float32 too."""
    return -(t * (math.log(beta) if beta else -math.inf)).expm1()


def adam(
    batch: UpdateBatch, spec: AdamSpec, grad_factor: Tensor | None, skip: Tensor | None
) -> None:
    rates = torch.as_tensor(spec.lr, dtype=widest_dtype(batch.device)).to(batch.device).reshape(-1)
    for update in stored_updates(batch, skip, spec.seed, spec.step):
        lr = rates[update.entry.lr_index]
        first = _one_less_power(spec.beta1, update.step) if spec.bias_correction else 1.0
        second = _one_less_power(spec.beta2, update.step).sqrt() if spec.bias_correction else 1.0

        w = update.weight(spec.follow_rounded)
        g = update.gradient(grad_factor)
        g = -g if spec.maximize else g
        g = g + spec.l2 * w if spec.l2 else g
        m = spec.beta1 * update.moment("first_moment") + (1 - spec.beta1) * g
        v = spec.beta2 * update.moment("second_moment") + (1 - spec.beta2) * g * g
        update.store_moment("first_moment", m)
        update.store_moment("second_moment", v)
        if update.tensors.peak_moment is not None:
            v = torch.maximum(v, update.moment("peak_moment"))
            update.store_moment("peak_moment", v)

        eps = spec.eps * (1.0 if spec.raw_eps else second)
        decrement = (lr * second / first * m / (v.sqrt() + eps)).to(update.dtype)
        if spec.weight_decay:
            # An infinite weight does not decay: subtracting a share of it would give NaN.
            decaying = torch.where(w.isfinite(), w - decrement if spec.decay_after else w, 0)
            decrement = decrement + (lr * spec.weight_decay).to(update.dtype) * decaying
        if spec.write_weight:
            update.store_weight(w - decrement)
        if spec.write_delta:
            update.store(update.tensors.grad, -decrement)
