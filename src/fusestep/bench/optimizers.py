"""The optimizer's cases."""

import importlib.util
import random
from typing import Any

import torch
from torch import Tensor

from .._kernels.products import multiply
from .._torch import copy_each
from ..loss.linear.gemms import default_gemm_dtype
from ..optim import AdamW, Muon
from ..optim.muon.newton_schulz import default_dtype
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


def _plain_muon(params: list[Any], lr: float) -> Contender:
    """The usual iteration in float32, with torch's defaults."""
    buffers = [torch.zeros_like(param) for param in params]

    def run() -> list[Tensor]:
        for param, buffer in zip(params, buffers, strict=True):
            rows, columns = param.shape
            x = param.grad.lerp(buffer.lerp_(param.grad, 0.05), 0.95)
            x = x.T if rows > columns else x
            x /= x.norm().clamp(min=1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            rate = lr * max(1, rows / columns) ** 0.5
            param.mul_(1 - 0.1 * lr).sub_(x.T if rows > columns else x, alpha=rate)
        return [params[0], params[-1]]

    return Contender(run)


def muon(setup: Setup, layers: int, width: int) -> Workload:
    """The matrices of GPT-2's layers. The floor is the two long GEMMs that each one must take."""
    width, lr = setup.scaled(width // 8) * 8, 1e-3
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * layers
    ours = [torch.randn(shape) * lr / width for shape in shapes]
    for param in ours:
        param.grad = torch.randn_like(param)
    contenders = {OURS: _stepping(Muon(ours, lr), ours), "float32": _plain_muon(_copies(ours), lr)}
    # Without bfloat16 hardware, one step of torch's would take minutes.
    if default_gemm_dtype(torch.bfloat16, torch.bfloat16, ours[0].device) is torch.bfloat16:
        theirs = _copies(ours)
        contenders["torch"] = _stepping(torch.optim.Muon(theirs, lr), theirs)
    dtype = default_dtype(torch.float32, ours[0].device)
    wide = [torch.ones(sorted(shape), dtype=dtype) / width for shape in shapes]

    def long_gemms() -> None:
        for x in wide:
            multiply(torch.empty_like(x), multiply(x.new_empty(width, width), x, x.T), x)

    tolerance = 5e-2 if "torch" in contenders or dtype.itemsize == 2 else 1e-3
    return Workload(contenders, long_gemms, tolerance=tolerance)
