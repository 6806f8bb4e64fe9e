"""Launches the kernels that work on lists of tensors: the updates, and the sum of squares."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..contract import AdamSpec, DescentSpec, MomentumSpec, UpdateBatch, UpdateDtypes
from ..tensors.lists import norm_table, piece_starts
from .adam_kernels import Batch, Rule, adam_kernel, prepare_kernel
from .launch import TRITON_DTYPES, launch, upload
from .muon_kernels import MuonRule, count_kernel, descend_kernel, momentum_kernel
from .norm_kernels import squares_kernel, total_kernel
from .tensor_lists import Blocks
from .tiles import VECTOR_BYTES, WARP, Tuning, current_tuning

PREPARE_BLOCK = 128


def _blocks(itemsize: int, tuning: Tuning, operands: int) -> Blocks:
    """`itemsize` is the widest operand's. Threads would have to trade longer vectors of it."""
    vector = VECTOR_BYTES // itemsize
    block = WARP * tuning.warps * vector * max(1, tuning.vectors // operands)
    return Blocks(vector, block, block * tuning.steps * operands * 2)


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


def _planned(batch: UpdateBatch) -> tuple[Tensor, int, dict[str, Any]]:
    """The table on the device, the number of programs, and what any update's kernel is told."""
    tuning = current_tuning()
    blocks = _blocks(max(dtype.itemsize for dtype in batch.dtypes if dtype), tuning, operands=4)
    starts = piece_starts(batch.table, blocks.piece)
    options = {
        "DTYPES": UpdateDtypes._make(map(TRITON_DTYPES.get, batch.dtypes)),
        "BLOCKS": blocks,
        "num_warps": tuning.warps,
        "enable_fp_fusion": False,
    }
    return upload(batch.device, batch.table, starts), int(starts[-1]), options


def _byte(skip: Tensor | None) -> Tensor | None:
    return None if skip is None else skip.view(torch.uint8)


def _seed(seed: int | None) -> dict[str, int]:
    return {"seed_low": (seed or 0) & 0xFFFFFFFF, "seed_high": ((seed or 0) >> 32) & 0xFFFFFFFF}


def _rate(lr: float | Tensor, device: torch.device) -> dict[str, Any]:
    """A rate on the device is read there, so that a captured step follows its schedule."""
    if isinstance(lr, Tensor) and (not lr.is_cpu or device.type == "cpu"):
        return {"lr_tensor": lr.to(device), "lr": 0.0}
    return {"lr_tensor": None, "lr": float(lr)}


def adam(
    batch: UpdateBatch, spec: AdamSpec, grad_factor: Tensor | None, skip: Tensor | None
) -> None:
    device, count, (table, programs, options) = batch.device, len(batch.table), _planned(batch)
    constants = table.new_empty((count, 4), dtype=torch.float64)
    shared = Batch(table, constants, _byte(skip)), count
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
        **_rate(spec.lr, device),
        log_beta1=_log(spec.beta1),
        log_beta2=_log(spec.beta2),
        eps=spec.eps,
        weight_decay=spec.weight_decay,
        step=float(spec.step or 0),
        **_seed(spec.seed),
        RULE=rule,
        BLOCK=PREPARE_BLOCK,
    )
    launch(
        adam_kernel,
        device,
        programs,
        *shared,
        grad_factor=grad_factor,
        sign=-1.0 if spec.maximize else 1.0,
        l2=spec.l2,
        beta1=spec.beta1,
        beta2=spec.beta2,
        RULE=rule,
        **options,
    )


def momentum(
    batch: UpdateBatch, spec: MomentumSpec, grad_factor: Tensor | None, skip: Tensor | None
) -> None:
    table, programs, options = _planned(batch)
    options |= _seed(spec.seed) | {"grad_factor": grad_factor, "momentum": spec.momentum}
    rule = MuonRule(spec.seed is not None, nesterov=spec.nesterov)
    shared = table, len(batch.table), _byte(skip)
    launch(momentum_kernel, batch.device, programs, *shared, RULE=rule, **options)


def descend(batch: UpdateBatch, spec: DescentSpec, skip: Tensor | None) -> None:
    device, count, (table, programs, options) = batch.device, len(batch.table), _planned(batch)
    options |= _seed(spec.seed) | _rate(spec.lr, device) | {"weight_decay": spec.weight_decay}
    rule = MuonRule(spec.seed is not None, cautious=spec.cautious)
    shared = table, count, _byte(skip)
    launch(descend_kernel, device, programs, *shared, RULE=rule, **options)
    launch(count_kernel, device, -(-count // PREPARE_BLOCK), *shared, BLOCK=PREPARE_BLOCK)


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    device, entries, tuning = tensors[0].device, norm_table(tensors), current_tuning()
    blocks = _blocks(tensors[0].itemsize, tuning, operands=1)
    starts = piece_starts(entries, blocks.piece)
    pieces, table = int(starts[-1]), upload(device, entries, starts)
    partials = torch.empty(max(pieces, 1), dtype=torch.float64, device=device)
    total, dtype = partials.new_empty(()), TRITON_DTYPES[tensors[0].dtype]
    arguments = (table, len(entries), partials, dtype, blocks)
    launch(squares_kernel, device, pieces, *arguments, num_warps=tuning.warps)
    launch(total_kernel, device, 1, partials, pieces, total, num_warps=16)
    return total
