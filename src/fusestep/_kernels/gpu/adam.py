"""Launches the kernels that work on lists of tensors: Adam, and the sum of squares."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv

from ..contract import AdamBatch, AdamSpec
from ..tensors.lists import norm_table, piece_starts
from .adam_kernels import adam_kernel, prepare_kernel, squares_kernel, total_kernel
from .launch import TRITON_DTYPES, launch, upload

ADAM_PIECE, ADAM_BLOCK = 1 << 13, 1 << 10
NORM_PIECE, NORM_BLOCK = 1 << 16, 1 << 11
PREPARE_BLOCK = 128


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


def adam(
    batch: AdamBatch,
    spec: AdamSpec,
    grad_factor: Tensor | None,
    skip: Tensor | None,
) -> None:
    entries, starts = batch.table, piece_starts(batch.table, ADAM_PIECE)
    table = upload(batch.device, entries, starts)
    shared = {
        "table": table,
        "tensors": len(entries),
        "constants": table.new_empty((len(entries), 4), dtype=torch.float64),
        "skip": None if skip is None else skip.view(torch.uint8),
    }
    # A rate on the device is read there, so that a captured step follows its schedule.
    lr = spec.lr
    lr_tensor = (
        lr.to(batch.device)
        if isinstance(lr, Tensor) and (not lr.is_cpu or batch.device.type == "cpu")
        else None
    )
    seed = spec.seed or 0
    launch(
        prepare_kernel,
        batch.device,
        cdiv(len(entries), PREPARE_BLOCK),
        **shared,
        lr_tensor=lr_tensor,
        lr=float(lr) if lr_tensor is None else 0.0,
        log_beta1=_log(spec.beta1),
        log_beta2=_log(spec.beta2),
        eps=spec.eps,
        weight_decay=spec.weight_decay,
        step=float(spec.step or 0),
        seed_low=seed & 0xFFFFFFFF,
        seed_high=(seed >> 32) & 0xFFFFFFFF,
        COUNTS_STEPS=spec.step is None,
        BIAS_CORRECTION=spec.bias_correction,
        RAW_EPS=spec.raw_eps,
        DECAY_AFTER=spec.decay_after,
        BLOCK=PREPARE_BLOCK,
    )
    launch(
        adam_kernel,
        batch.device,
        int(starts[-1]),
        **shared,
        grad_factor=grad_factor,
        sign=-1.0 if spec.maximize else 1.0,
        l2=spec.l2,
        beta1=spec.beta1,
        beta2=spec.beta2,
        **{
            f"{name.upper()}_DTYPE": TRITON_DTYPES[dtype]
            for name, dtype in batch.dtypes._asdict().items()
        },
        STOCHASTIC=spec.seed is not None,
        FOLLOW_ROUNDED=spec.follow_rounded,
        WRITE_WEIGHT=spec.write_weight,
        WRITE_DELTA=spec.write_delta,
        PIECE=ADAM_PIECE,
        BLOCK=ADAM_BLOCK // 2 if batch.dtypes.weight is torch.float64 else ADAM_BLOCK,
    )


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    device, entries = tensors[0].device, norm_table(tensors)
    starts = piece_starts(entries, NORM_PIECE)
    pieces = int(starts[-1])
    partials = torch.empty(max(pieces, 1), dtype=torch.float64, device=device)
    total = partials.new_empty(())
    launch(
        squares_kernel,
        device,
        pieces,
        table=upload(device, entries, starts),
        tensors=len(entries),
        partials=partials,
        DTYPE=TRITON_DTYPES[tensors[0].dtype],
        PIECE=NORM_PIECE,
        BLOCK=NORM_BLOCK // 2 if tensors[0].dtype is torch.float64 else NORM_BLOCK,
    )
    launch(total_kernel, device, 1, partials=partials, count=pieces, total=total, num_warps=8)
    return total
