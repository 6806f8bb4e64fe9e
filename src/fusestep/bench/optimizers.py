"""The optimizer's cases."""

import importlib.util
import random
from typing import Any

import torch
from torch import Tensor

from .._torch import copy_each
from ..optim import AdamW
from .timing import OURS, Contender, Workload
from .workloads import Setup, memory_bound


def _stepping(optimizer: torch.optim.Optimizer, params: list[Tensor]) -> Contender:
    def run() -> list[Tensor]:
        optimizer.step()
        return [params[0], params[-1]]

    return Contender(run)


def _copies(params: list[Any]) -> list[Tensor]:
    copies = [param.clone() for param in params]
    for copy, param in zip(copies, params, strict=True):
        copy.grad = param.grad.clone()
    return copies


def _with_new_gradients(contender: Contender, params: list[Any], absent_share: float) -> None:
    """As in training, where `zero_grad` frees them and backward makes others.

    With experts, a different share of the parameters gets none at each step.
    """
    values, draw = [param.grad for param in params], random.Random(0)

    def replace() -> None:
        for param, value in zip(params, values, strict=True):
            param.grad = value.clone()
        for param in draw.sample(params, int(absent_share * len(params))):
            param.grad = None

    contender.before = replace


def _masters_from_parts(params: list[Tensor], lr: float, max_grad_norm: float) -> Contender:
    masters = [p.float() for p in params]
    wide_grads = [torch.zeros_like(master) for master in masters]
    for master, grad in zip(masters, wide_grads, strict=True):
        master.grad = grad
    optimizer = torch.optim.AdamW(masters, lr, fused=True)

    def run() -> list[Tensor]:
        copy_each(wide_grads, [p.grad for p in params])
        torch.nn.utils.clip_grad_norm_(masters, max_grad_norm, foreach=True)
        optimizer.step()
        copy_each(params, masters)
        return [params[0], params[-1]]

    return Contender(run)


def adamw(
    setup: Setup,
    tensors: int,
    size: int,
    dtype: torch.dtype = torch.float32,
    new_grads: bool = False,
    absent_share: float = 0.0,
    **options: Any,
) -> Workload:
    """The weights start as small as a step, so that comparing them tests the step."""
    tensors, lr = setup.scaled(tensors), 1e-3
    ours = [torch.randn(size, dtype=dtype) * lr for _ in range(tensors)]
    for param in ours:
        param.grad = torch.randn_like(param)
    theirs = _copies(ours)
    contenders = {OURS: _stepping(AdamW(ours, lr, **options), ours)}
    moved, held = 7 * dtype.itemsize, 4 * dtype.itemsize
    if "max_grad_norm" in options:
        contenders["torch, from parts"] = _masters_from_parts(theirs, lr, options["max_grad_norm"])
        moved, held = 2 * (2 + 4 + 4 + 4) + 2 + 2, 16  # the norm reads the gradient as well
    elif options.get("weight_update") == "split":
        contenders["with whole masters"] = _stepping(AdamW(theirs, lr), theirs)
        moved, held = 2 * (2 + 2 + 4 + 4) + 2, 14
    else:
        contenders["torch fused"] = _stepping(torch.optim.AdamW(theirs, lr, fused=True), theirs)
    if options.get("state_dtype") == "8bit":
        moved, held = 2 * (2 + 1 + 1) + 2, 6
        if importlib.util.find_spec("bitsandbytes"):
            kind, others = importlib.import_module("bitsandbytes").optim.AdamW8bit, _copies(ours)
            contenders["bitsandbytes"] = _stepping(kind(others, lr), others)
    if new_grads:
        for contender, params in zip(contenders.values(), (ours, theirs), strict=True):
            _with_new_gradients(contender, params, absent_share)
    updated = round(tensors * (1 - absent_share)) * size
    workload = memory_bound(contenders, moved * updated, held * tensors * size)
    workload.tolerance = 1e-5 if dtype is torch.float32 else 1e-2
    return workload
