"""Launches the kernels that work on lists of tensors: the updates, and the sum of squares."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..contract import AdamSpec, DescentSpec, MomentumSpec, UpdateBatch
from ..tensors.lists import norm_table, piece_starts
from .build import kernel
from .jobs import PIECE, AdamJob, AdamVariant, DescentJob, MomentumJob, MuonVariant, Partition
from .threads import launch, pack

MOST_BLOCKS = 256


def _partition(table: np.ndarray, starts: np.ndarray) -> Partition:
    """It points into both arrays, so the caller must keep them alive."""
    pieces = int(starts[-1])
    wanted_blocks = min(MOST_BLOCKS, max(1, int(table[:, 0].sum()) // PIECE))
    per_block = max(1, -(-pieces // wanted_blocks))
    blocks = -(-pieces // per_block)
    addresses = table.ctypes.data, starts.ctypes.data
    return Partition(*addresses, len(table), pieces, per_block, blocks)


def adam(
    batch: UpdateBatch,
    spec: AdamSpec,
    grad_factor: Tensor | None,
    skip: Tensor | None,
) -> None:
    if skip is not None and skip.item():
        return
    starts = piece_starts(batch.table, PIECE)
    partition = _partition(batch.table, starts)
    factor = 1.0 if grad_factor is None else grad_factor.item()
    job = AdamJob(
        partition,
        lr=float(spec.lr),
        beta1=spec.beta1,
        beta2=spec.beta2,
        eps=spec.eps,
        weight_decay=spec.weight_decay,
        l2=spec.l2,
        grad_factor=-factor if spec.maximize else factor,
        step=spec.step or 0,
        bias_correction=spec.bias_correction,
        raw_eps=spec.raw_eps,
        decay_after=spec.decay_after,
        seed=spec.seed or 0,
    )
    variant = AdamVariant(
        batch.dtypes,
        stochastic=spec.seed is not None,
        follow_rounded=spec.follow_rounded and batch.dtypes.rounded is not None,
        write_weight=spec.write_weight,
        write_delta=spec.write_delta,
    )
    _run("adam", variant, job, counts_step=spec.step is None)


def momentum(
    batch: UpdateBatch, spec: MomentumSpec, grad_factor: Tensor | None, skip: Tensor | None
) -> None:
    if skip is not None and skip.item():
        return
    starts = piece_starts(batch.table, PIECE)
    partition = _partition(batch.table, starts)
    factor = 1.0 if grad_factor is None else grad_factor.item()
    job = MomentumJob(partition, spec.momentum, factor, spec.nesterov, spec.seed or 0)
    _run("momentum", MuonVariant(batch.dtypes, spec.seed is not None), job, counts_step=False)


def descend(batch: UpdateBatch, spec: DescentSpec, skip: Tensor | None) -> None:
    if skip is not None and skip.item():
        return
    starts, lr = piece_starts(batch.table, PIECE), float(spec.lr)
    partition = _partition(batch.table, starts)
    job = DescentJob(partition, lr, lr * spec.weight_decay, spec.cautious, spec.seed or 0)
    _run("descend", MuonVariant(batch.dtypes, spec.seed is not None), job, counts_step=True)


def _run(name: str, variant: Hashable, job: Any, counts_step: bool) -> None:
    # Both compile before either runs, so that an interrupt is unlikely to fall between them.
    update, count_steps = kernel(name, variant), kernel("count_steps")
    launch(update, pack(job), job.partition.blocks)
    if counts_step:
        launch(count_steps, pack(job.partition), 1)


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    table = norm_table(tensors)
    starts = piece_starts(table, PIECE)
    partition = _partition(table, starts)
    memory = launch(
        kernel("sum_of_squares", tensors[0].dtype),
        pack(partition),
        partition.blocks,
        partition.blocks,
    )
    sums = memory[len(memory) - partition.blocks :]
    return torch.scalar_tensor(sum(sums), dtype=torch.float64, device="cpu")
