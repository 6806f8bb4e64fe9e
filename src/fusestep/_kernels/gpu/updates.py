"""Launches the kernels that work on lists of tensors: the updates, and the sum of squares."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..contract import AdamSpec, DescentSpec, MomentumSpec, Sums, UpdateBatch, UpdateDtypes
from ..tensors.lists import norm_table, piece_starts
from .adam_kernels import Batch, Rule, adam_kernel, prepare_kernel
from .hold_kernel import hold_kernel
from .launch import TRITON_DTYPES, launch, upload
from .muon_kernels import MuonRule, count_kernel, descend_kernel, momentum_kernel
from .norm_kernels import squares_kernel, total_kernel
from .tensor_lists import Blocks
from .tiles import VECTOR_BYTES, WARP, Tuning, current_tuning
from .tracking import sums_kernel

PREPARE_BLOCK = 128
SUMS_BLOCK = 256


def _blocks(itemsize: int, tuning: Tuning, operands: int) -> Blocks:
    """`itemsize` is the widest operand's. Threads would have to trade longer vectors of it."""
    vector = VECTOR_BYTES // itemsize
    block = WARP * tuning.warps * vector * max(1, tuning.vectors // operands)
    return Blocks(vector, block, block * tuning.steps * operands * 2)


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


class _Plan(NamedTuple):
    """For any update's kernel."""

    batch: UpdateBatch
    table: Tensor  # on the device
    programs: int
    blocks: Blocks

    def run(self, kernel: Any, *arguments: Any, **options: Any) -> None:
        device = self.batch.device
        ema_decay, sums = self.batch.tracking
        partials = None if sums is None else sums.new_empty(self.programs, len(Sums._fields))
        launch(
            kernel,
            device,
            self.programs,
            *arguments,
            **options,
            ema_decay=ema_decay,
            partials=partials,
            DTYPES=UpdateDtypes._make(map(TRITON_DTYPES.get, self.batch.dtypes)),
            BLOCKS=self.blocks,
            num_warps=current_tuning().warps,
            enable_fp_fusion=False,
        )
        if sums is not None and self.programs:
            count = len(self.batch.table)
            launch(sums_kernel, device, count, self.table, count, partials, sums, SUMS_BLOCK)


def _planned(batch: UpdateBatch, *after_pieces: np.ndarray) -> _Plan:
    widest = max(dtype.itemsize for dtype in batch.dtypes if dtype)
    blocks = _blocks(widest, current_tuning(), operands=4)
    starts = piece_starts(batch.table, blocks.piece)
    table = upload(batch.device, batch.table, starts, *after_pieces)
    return _Plan(batch, table, int(starts[-1]), blocks)


def _byte(skip: Tensor | None) -> Tensor | None:
    return None if skip is None else skip.view(torch.uint8)


def _seed(seed: int | None) -> dict[str, int]:
    return {"seed_low": (seed or 0) & 0xFFFFFFFF, "seed_high": ((seed or 0) >> 32) & 0xFFFFFFFF}


def _lr_tensor(lr: float | list[float] | Tensor, device: torch.device) -> Tensor | None:
    """A rate on the device is read there, so that a captured step follows its schedule."""
    if isinstance(lr, Tensor) and (not lr.is_cpu or device.type == "cpu"):
        return lr.to(device)
    return None


def adam(
    batch: UpdateBatch, spec: AdamSpec, grad_factor: Tensor | None, skip: Tensor | None
) -> None:
    device = batch.device
    count = len(batch.table)
    lr_tensor = _lr_tensor(spec.lr, device)
    host_rates: Any = [] if lr_tensor is not None else spec.lr
    if isinstance(host_rates, Tensor):
        host_rates = host_rates.tolist()
    plan = _planned(batch, np.array(host_rates, np.float64).view(np.int64))
    constants = plan.table.new_empty((count, 4), dtype=torch.float64)
    shared = Batch(plan.table, constants, _byte(skip)), count
    rule = Rule(
        counts_steps=spec.step is None,
        bias_correction=spec.bias_correction,
        raw_eps=spec.raw_eps,
        decay_after=spec.decay_after,
        stochastic=spec.seed is not None,
        follow_rounded=spec.follow_rounded,
        write_weight=spec.write_weight,
        write_delta=spec.write_delta,
    )
    launch(
        prepare_kernel,
        device,
        -(-count // PREPARE_BLOCK),
        *shared,
        lr_tensor=lr_tensor,
        log_beta1=_log(spec.beta1),
        log_beta2=_log(spec.beta2),
        eps=spec.eps,
        weight_decay=spec.weight_decay,
        step=float(spec.step or 0),
        **_seed(spec.seed),
        RULE=rule,
        BLOCK=PREPARE_BLOCK,
    )
    plan.run(
        adam_kernel,
        *shared,
        grad_factor=grad_factor,
        sign=-1.0 if spec.maximize else 1.0,
        l2=spec.l2,
        beta1=spec.beta1,
        beta2=spec.beta2,
        RULE=rule,
    )


def momentum(
    batch: UpdateBatch, spec: MomentumSpec, grad_factor: Tensor | None, skip: Tensor | None
) -> None:
    plan = _planned(batch)
    plan.run(
        momentum_kernel,
        plan.table,
        len(batch.table),
        _byte(skip),
        **_seed(spec.seed),
        grad_factor=grad_factor,
        momentum=spec.momentum,
        RULE=MuonRule(spec.seed is not None, nesterov=spec.nesterov),
    )


def descend(batch: UpdateBatch, spec: DescentSpec, skip: Tensor | None) -> None:
    device = batch.device
    count = len(batch.table)
    plan = _planned(batch)
    lr_tensor = _lr_tensor(spec.lr, device)
    shared = plan.table, count, _byte(skip)
    plan.run(
        descend_kernel,
        *shared,
        **_seed(spec.seed),
        lr_tensor=lr_tensor,
        lr=float(spec.lr) if lr_tensor is None else 0.0,
        weight_decay=spec.weight_decay,
        RULE=MuonRule(spec.seed is not None, cautious=spec.cautious),
    )
    launch(count_kernel, device, -(-count // PREPARE_BLOCK), *shared, BLOCK=PREPARE_BLOCK)


def hold(batch: UpdateBatch, skip: Tensor | None) -> None:
    plan = _planned(batch)
    plan.run(hold_kernel, plan.table, len(batch.table), _byte(skip))


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    device = tensors[0].device
    entries = norm_table(tensors)
    tuning = current_tuning()
    blocks = _blocks(tensors[0].itemsize, tuning, operands=1)
    starts = piece_starts(entries, blocks.piece)
    pieces = int(starts[-1])
    table = upload(device, entries, starts)
    partials = torch.empty(max(pieces, 1), dtype=torch.float64, device=device)
    total = partials.new_empty(())
    dtype = TRITON_DTYPES[tensors[0].dtype]
    arguments = (table, len(entries), partials, dtype, blocks)
    launch(squares_kernel, device, pieces, *arguments, num_warps=tuning.warps)
    launch(total_kernel, device, 1, partials, pieces, total, num_warps=16)
    return total
