"""Launches the kernels that work on lists of tensors: the updates, and the sum of squares."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..contract import COLUMN, AdamSpec, DescentSpec, MomentumSpec, Sums, UpdateBatch
from ..tensors.lists import norm_table, piece_starts
from .build import kernel
from .jobs import (
    PIECE,
    SUM_LANES,
    AdamJob,
    DescentJob,
    HoldJob,
    MomentumJob,
    Partition,
    TrackingJob,
    UpdateVariant,
)
from .threads import launch, pack

MOST_BLOCKS = 256


@contextmanager
def _partitioned(table: np.ndarray) -> Iterator[Partition]:
    """A partition holds the addresses of arrays, so the block keeps those alive."""
    starts = piece_starts(table, PIECE)
    pieces = int(starts[-1])
    wanted_blocks = min(MOST_BLOCKS, max(1, int(table[:, 0].sum()) // PIECE))
    per_block = max(1, -(-pieces // wanted_blocks))
    blocks = -(-pieces // per_block)
    yield Partition(table.ctypes.data, starts.ctypes.data, len(table), pieces, per_block, blocks)


def adam(
    batch: UpdateBatch,
    spec: AdamSpec,
    grad_factor: Tensor | None,
    skip: Tensor | None,
) -> None:
    if skip is not None and skip.item():
        return
    factor = 1.0 if grad_factor is None else grad_factor.item()
    given = spec.lr.tolist() if isinstance(spec.lr, Tensor) else spec.lr
    rates = np.array(given, np.float64)
    job = partial(
        AdamJob,
        rates=rates.ctypes.data,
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
    variant = _variant(batch, spec.seed)._replace(
        follow_rounded=spec.follow_rounded and batch.dtypes.rounded is not None,
        write_weight=spec.write_weight,
        write_delta=spec.write_delta,
    )
    _run("adam", variant, job, batch, counts_step=spec.step is None)


def momentum(
    batch: UpdateBatch, spec: MomentumSpec, grad_factor: Tensor | None, skip: Tensor | None
) -> None:
    if skip is not None and skip.item():
        return
    factor = 1.0 if grad_factor is None else grad_factor.item()
    job = partial(
        MomentumJob,
        momentum=spec.momentum,
        grad_factor=factor,
        nesterov=spec.nesterov,
        seed=spec.seed or 0,
    )
    variant = _variant(batch, spec.seed)
    _run("momentum", variant, job, batch, counts_step=False)


def descend(batch: UpdateBatch, spec: DescentSpec, skip: Tensor | None) -> None:
    if skip is not None and skip.item():
        return
    lr = float(spec.lr)
    job = partial(
        DescentJob, lr=lr, decay=lr * spec.weight_decay, cautious=spec.cautious, seed=spec.seed or 0
    )
    _run("descend", _variant(batch, spec.seed), job, batch, counts_step=True)


def hold(batch: UpdateBatch, skip: Tensor | None) -> None:
    if skip is None or not skip.item():
        _run("hold", _variant(batch, None), HoldJob, batch, counts_step=False)


def _variant(batch: UpdateBatch, seed: int | None) -> UpdateVariant:
    measures = batch.tracking.sums is not None
    return UpdateVariant(batch.dtypes, stochastic=seed is not None, measures=measures)


def _run(
    name: str,
    variant: UpdateVariant,
    job: Callable[[Partition, TrackingJob], Any],
    batch: UpdateBatch,
    counts_step: bool,
) -> None:
    # Both compile before either runs, so that an interrupt is unlikely to fall between them.
    update = kernel(name, variant)
    count_steps = kernel("count_steps")
    with _partitioned(batch.table) as partition, _tracked(batch, partition.pieces) as tracking:
        launch(update, pack(job(partition, tracking)), partition.blocks)
        if counts_step:
            launch(count_steps, pack(partition), 1)


@contextmanager
def _tracked(batch: UpdateBatch, pieces: int) -> Iterator[TrackingJob]:
    """Each piece has sums of its own, which are added in order, whichever threads took them."""
    ema_decay, sums = batch.tracking
    if sums is None:
        yield TrackingJob(ema_decay, 0)
        return
    partials = sums.new_empty(pieces, len(Sums._fields), SUM_LANES).zero_()
    yield TrackingJob(ema_decay, partials.data_ptr())
    counts = np.diff(piece_starts(batch.table, PIECE))
    rows = batch.table[:, COLUMN["sums_row"]].repeat(counts)
    with np.errstate(all="ignore"):  # an overflow is for the report to show
        np.add.at(sums.numpy(), rows, partials.numpy().sum(-1))


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    add_squares = kernel("sum_of_squares", tensors[0].dtype)
    with _partitioned(norm_table(tensors)) as partition:
        memory = launch(add_squares, pack(partition), partition.blocks, partition.blocks)
    sums = memory[len(memory) - partition.blocks :]
    return torch.scalar_tensor(sum(sums), dtype=torch.float64, device="cpu")
