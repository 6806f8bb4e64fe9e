"""Launches the kernels that work on lists of tensors: Adam, and the sum of squares."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..contract import AdamSpec
from ..tensor_list import AdamBatch, Located, Table, norm_table
from .build import kernel
from .jobs import PIECE, AdamJob, AdamVariant, ListPlan
from .threads import launch, pack

MOST_BLOCKS = 256


def _list_plan(table: Table) -> ListPlan:
    """The plan points into the table, so the caller must keep that alive."""
    entries, starts = table.entries, table.piece_starts(PIECE)
    pieces = int(starts[-1])
    wanted_blocks = min(MOST_BLOCKS, max(1, table.elements // PIECE))
    per_block = max(1, -(-pieces // wanted_blocks))
    blocks = -(-pieces // per_block)
    addresses = entries.ctypes.data, starts.ctypes.data
    return ListPlan(*addresses, len(entries), pieces, per_block, blocks)


def adam(
    batch: AdamBatch,
    grads: Located,
    spec: AdamSpec,
    grad_factor: Tensor | None,
    skip: Tensor | None,
) -> None:
    if skip is not None and skip.item():
        return
    plan = _list_plan(batch.table(grads))
    factor = 1.0 if grad_factor is None else grad_factor.item()
    job = AdamJob(
        plan,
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
        mirror_wins=spec.mirror_wins and batch.dtypes.mirror is not None,
        write_weight=spec.write_weight,
        write_delta=spec.write_delta,
    )
    # Both are compiled before either runs, so that an interrupt cannot fall between them for long.
    update, count_steps = kernel("adam", variant), kernel("count_steps")
    launch(update, pack(job), plan.blocks)
    if spec.step is None:
        launch(count_steps, pack(plan), 1)


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    table = norm_table(tensors)
    plan = _list_plan(table)
    memory = launch(
        kernel("sum_of_squares", tensors[0].dtype), pack(plan), plan.blocks, plan.blocks
    )
    sums = memory[len(memory) - plan.blocks :]
    return torch.scalar_tensor(sum(sums), dtype=torch.float64, device="cpu")
