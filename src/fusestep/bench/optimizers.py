"""The optimizer's cases."""

import importlib.util
import random
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._kernels.products import multiply
from .._torch import copy_each, lerp_each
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


def _parameters(
    tensors: int, size: int, lr: float, dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    """The weights start as small as a step, so that comparing them tests the step."""
    params = [torch.randn(size, dtype=dtype) * lr for _ in range(tensors)]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def _copies(params: list[Any]) -> list[Tensor]:
    copies = [param.clone() for param in params]
    for copy, param in zip(copies, params, strict=True):
        copy.grad = param.grad.clone()
    return copies


def _with_new_gradients(contender: Contender, params: list[Any], absent_share: float) -> None:
    """As in training, where `zero_grad` frees them and backward makes others.

    With experts, a different share of the parameters gets none at each step.
    """
    values = [param.grad for param in params]
    draw = random.Random(0)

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
    tensors = setup.scaled(tensors)
    lr = 1e-3
    ours = _parameters(tensors, size, lr, dtype)
    theirs = _copies(ours)
    contenders = {OURS: _stepping(AdamW(ours, lr, **options), ours)}
    # Bytes for each element: those that a step reads and writes, and those that stay in memory.
    moved = 7 * dtype.itemsize
    held = 4 * dtype.itemsize
    if "max_grad_norm" in options:
        contenders["torch, from parts"] = _masters_from_parts(theirs, lr, options["max_grad_norm"])
        moved = 2 * (2 + 4 + 4 + 4) + 2 + 2  # the norm reads the gradient as well
        held = 16
    elif options.get("weight_update") == "split":
        contenders["with whole masters"] = _stepping(AdamW(theirs, lr), theirs)
        moved = 2 * (2 + 2 + 4 + 4) + 2
        held = 14
    else:
        contenders["torch fused"] = _stepping(torch.optim.AdamW(theirs, lr, fused=True), theirs)
    if options.get("state_dtype") == "8bit":
        moved = 2 * (2 + 1 + 1) + 2
        held = 6
        if importlib.util.find_spec("bitsandbytes"):
            kind = importlib.import_module("bitsandbytes").optim.AdamW8bit
            others = _copies(ours)
            contenders["bitsandbytes"] = _stepping(kind(others, lr), others)
    if new_grads:
        for contender, params in zip(contenders.values(), (ours, theirs), strict=True):
            _with_new_gradients(contender, params, absent_share)
    updated = round(tensors * (1 - absent_share)) * size
    workload = memory_bound(contenders, moved * updated, held * tensors * size)
    workload.tolerance = 1e-5 if dtype is torch.float32 else 1e-2
    return workload


def _float32_step(contenders: dict[str, Contender], elements: int, more: int = 0) -> Workload:
    """`more` counts the tensors beside Adam's four that are read and written."""
    workload = memory_bound(contenders, (28 + 8 * more) * elements, (16 + 4 * more) * elements)
    workload.tolerance = 1e-5
    return workload


def adamw_averaged(setup: Setup, tensors: int, size: int) -> Workload:
    lr = 1e-3
    decay = 0.99
    ours = _parameters(setup.scaled(tensors), size, lr)
    theirs = _copies(ours)
    averages = [param.clone() for param in theirs]
    optimizer = AdamW(ours, lr, ema_decay=decay)
    fused = torch.optim.AdamW(theirs, lr, fused=True)

    def run_ours() -> list[Tensor]:
        optimizer.step()
        return [ours[0], optimizer.state[ours[-1]]["ema"]]

    def run_theirs() -> list[Tensor]:
        fused.step()
        lerp_each(averages, theirs, 1 - decay)
        return [theirs[0], averages[-1]]

    contenders = {OURS: Contender(run_ours), "torch fused, and lerp": Contender(run_theirs)}
    return _float32_step(contenders, len(ours) * size, more=1)


def adamw_reported(setup: Setup, tensors: int, size: int) -> Workload:
    lr = 1e-3
    ours = _parameters(setup.scaled(tensors), size, lr)
    plain = _copies(ours)
    optimizer = AdamW(ours, lr)

    def run() -> list[Tensor]:
        with optimizer.reporting():
            optimizer.step()
        return [ours[0], ours[-1]]

    contenders = {OURS: Contender(run), "without a report": _stepping(AdamW(plain, lr), plain)}
    return _float32_step(contenders, len(ours) * size)


def adamw_groups(setup: Setup, tensors: int, size: int) -> Workload:
    """Each tensor has a group and a rate of its own, as with a rate that decays by layer."""
    lr = 1e-3
    ours = _parameters(setup.scaled(tensors), size, lr)
    theirs = _copies(ours)

    def groups(params: list[Tensor]) -> list[dict[str, Any]]:
        return [{"params": [param], "lr": lr * 0.999**i} for i, param in enumerate(params)]

    contenders = {
        OURS: _stepping(AdamW(groups(ours)), ours),
        "torch fused": _stepping(torch.optim.AdamW(groups(theirs), fused=True), theirs),
    }
    return _float32_step(contenders, len(ours) * size)


def adamw_sharded(setup: Setup, tensors: int, size: int) -> Workload:
    """DTensors on a mesh of this process alone, which cost the host what any others do."""
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    lr = 1e-3
    ours = _parameters(setup.scaled(tensors), size, lr)
    backend = dist.get_default_backend_for_device(setup.device)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh(setup.device, (1,))

    def stepping(kind: Any, shards: list[Any], **options: Any) -> Contender:
        params = [DTensor.from_local(shard, mesh, [Shard(0)]) for shard in shards]
        for param, shard in zip(params, shards, strict=True):
            param.grad = DTensor.from_local(shard.grad, mesh, [Shard(0)])
        return _stepping(kind(params, lr, **options), shards)

    theirs = stepping(torch.optim.AdamW, _copies(ours), fused=True)
    workload = _float32_step({OURS: stepping(AdamW, ours), "torch fused": theirs}, len(ours) * size)
    workload.cleanups.append(dist.destroy_process_group)
    return workload


def adamw_in_backward(setup: Setup, tensors: int, size: int) -> Workload:
    """Backward is one product for each tensor, so that the optimizer's time shows."""
    lr = 1e-3
    start = _parameters(setup.scaled(tensors), size, lr)
    grads: list[Any] = [param.grad for param in start]

    def training(in_backward: bool) -> Contender:
        params = [param.clone().requires_grad_() for param in start]
        optimizer = AdamW(params, lr)
        losses: list[Tensor] = []

        def forward() -> None:
            losses[:] = [torch.stack(list(map(torch.dot, params, grads))).sum()]

        def run() -> list[Tensor]:
            if in_backward:
                with optimizer.step_in_backward():
                    losses[0].backward()
            else:
                losses[0].backward()
                optimizer.step()
                optimizer.zero_grad()
            return [params[0], params[-1]]

        return Contender(run, before=forward)

    contenders = {
        OURS: training(in_backward=True),
        "backward, then step": training(in_backward=False),
    }
    return _float32_step(contenders, len(start) * size)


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
    width = setup.scaled(width // 8) * 8
    lr = 1e-3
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
