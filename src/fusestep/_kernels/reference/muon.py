"""Muon's two passes as `contract` states them."""

import torch
from torch import Tensor

from ..contract import DescentSpec, MomentumSpec, UpdateBatch
from .storage import stored_updates
from .sums import widest_dtype


def momentum(
    batch: UpdateBatch, spec: MomentumSpec, grad_factor: Tensor | None, skip: Tensor | None
) -> None:
    for update in stored_updates(batch, skip, spec.seed, counts_step=False):
        gain = (1 - spec.momentum) * update.gradient(grad_factor)
        before = update.moment("first_moment", linear=True)
        m = spec.momentum * before + gain
        update.store_moment("first_moment", m, linear_change=m - before)
        update.store(update.tensors.weight, spec.momentum * m + gain if spec.nesterov else m)


def descend(batch: UpdateBatch, spec: DescentSpec, skip: Tensor | None) -> None:
    lr = torch.as_tensor(spec.lr, dtype=widest_dtype(batch.device)).to(batch.device).reshape(())
    for update in stored_updates(batch, skip, spec.seed):
        w = update.weight()
        direction = update.tensors.grad
        decays = w.isfinite()
        if spec.cautious:
            decays &= w.sign() * direction >= 0
        decay = (lr * spec.weight_decay).to(update.dtype) * torch.where(decays, w, 0)
        update.store_weight(w - (lr.to(update.dtype) * direction + decay))
