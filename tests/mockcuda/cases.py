"""The calls that are counted, at the sizes of real models. They need a dry card."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import fusestep

from .card import Operand
from .costs import ideal_seconds

BF16 = torch.bfloat16


class Call(NamedTuple):
    run: Callable
    # The best that torch.compile could do, by formula: its GEMMs, and passes over whole logits.
    ideal: float | None = None
    is_peer: bool = False


def _peer(run):
    return Call(run, is_peer=True)


def _new(*shape, dtype=BF16, learns=True):
    learns = learns and dtype.is_floating_point
    return torch.empty(shape, dtype=dtype, device="cuda", requires_grad=learns)


def _training(loss, *leaves):
    """Only these `leaves` lose their gradients, so any other's accumulates."""

    def call():
        loss().sum().backward()
        for leaf in leaves:
            leaf.grad = None

    return call


def _installed(module, name):
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        return None
    return getattr(importlib.import_module(module), name)


def _top_32(rows):
    log_probs = _new(rows, 32, dtype=torch.float32, learns=False)
    return fusestep.TopK(_new(rows, 32, dtype=torch.int64), log_probs)


def logits(rows, classes):
    x = _new(rows, classes)
    y = _new(rows, dtype=torch.int64)
    heat = _new(rows, dtype=torch.float32, learns=False)
    teacher = _new(rows, classes, learns=False)
    top_k = _top_32(rows)

    def ours(loss):
        return Call(_training(loss, x), ideal_seconds(0, 3 * x.nbytes))

    return {
        "cross_entropy": ours(lambda: fusestep.cross_entropy(x, y)),
        "torch eager": _peer(_training(lambda: F.cross_entropy(x, y), x)),
        "log_probs": ours(lambda: fusestep.log_probs(x, y).log_prob),
        "tensor temperature": ours(lambda: fusestep.log_probs(x, y, temperature=heat).log_prob),
        "torch eager, the same": _peer(_training(lambda: F.cross_entropy(x / heat[:, None], y), x)),
        "divergence": Call(_training(lambda: fusestep.divergence(x, teacher), x)),
        "top-k teacher": ours(lambda: fusestep.divergence(x, top_k)),
    }


def linear(rows, width, classes):
    x = _new(rows, width)
    head = _new(classes, width)
    master = _new(classes, width, dtype=torch.float32)
    wider = _new(rows, width + 16)
    lora = _new(classes, 16, dtype=torch.float32)
    accumulating = _new(classes, width)
    y = _new(rows, dtype=torch.int64)
    half_ignored = torch.arange(rows).remainder(2).mul(-100)
    gemm = 2 * rows * width * classes
    passes = 3 * 2 * rows * classes
    loss = fusestep.linear_cross_entropy
    under_autocast = torch.autocast("cuda", BF16)(lambda: loss(x, master, y))
    calls = {
        "mean": Call(_training(lambda: loss(x, head, y), x, head), ideal_seconds(3 * gemm, passes)),
        "half ignored, on the host": Call(_training(lambda: loss(x, head, half_ignored), x, head)),
        "accumulating": Call(
            _training(lambda: loss(x, accumulating, y), x),
            ideal_seconds(3 * gemm, passes + 3 * head.nbytes),
        ),
        "float32 head": Call(
            _training(under_autocast, x, master), ideal_seconds(3 * gemm, passes + 6 * head.nbytes)
        ),
        "frozen head": Call(
            _training(lambda: loss(x, head.detach(), y), x), ideal_seconds(2 * gemm, passes)
        ),
        "LoRA of rank 16": Call(
            _training(lambda: loss(wider, fusestep.Head((head.detach(), lora)), y), wider, lora),
            ideal_seconds(2 * gemm, passes),
        ),
        "one chunk": Call(_training(lambda: loss(x[:1024], head, y[:1024]), x, head)),
        "torch eager": _peer(_training(lambda: F.cross_entropy((x @ head.T).float(), y), x, head)),
    }
    if liger := _installed("liger_kernel.transformers", "LigerFusedLinearCrossEntropyLoss"):
        theirs = liger(accum_dtype=torch.float32)
        calls["Liger-Kernel"] = _peer(_training(lambda: theirs(head, x, y), x, head))
    return calls


def scores(rows, width, classes):
    x = _new(rows, width)
    head = _new(classes, width)
    y = _new(rows, dtype=torch.int64)
    heat = _new(rows, dtype=torch.float32, learns=False)
    ids = _top_32(rows).ids
    gemm = 2 * rows * width * classes
    passes = 3 * 2 * rows * classes

    def ours(weight=head, gemms=3, **options):
        def loss():
            return fusestep.linear_log_probs(x, weight, y, **options).log_prob

        return Call(_training(loss, x, head), ideal_seconds(gemms * gemm, passes))

    calls = {
        "trained head": ours(),
        "room for the logits": ours(max_scratch_bytes=4 << 30),
        "frozen head": ours(head.detach(), gemms=2),
        "expected to be summed": ours(expect="sum"),
        "32 ids": ours(ids=ids),
        "support of 32": ours(support=ids),
        "tensor temperature": ours(temperature=heat),
    }
    if trl := _installed("trl.kernels.chunked_logprob", "ChunkedLogProbFunction"):
        options = (1.0, 32768, None, 1.0, ("entropy",))
        calls["TRL"] = _peer(_training(lambda: trl.apply(x, head, None, y, *options)[0], x, head))
    return calls


def distillation(rows, width, classes):
    x = _new(rows, width)
    head = _new(classes, width)
    teacher = x.detach(), head.detach()
    top_k = _top_32(rows)
    y = _new(rows, dtype=torch.int64)
    gemm = 2 * rows * width * classes
    size = 2 * rows * classes

    def ours(ideal, *teacher, **options):
        loss = functools.partial(fusestep.linear_divergence, x, head, *teacher, **options)
        return Call(_training(loss, x, head), ideal)

    calls = {
        "whole teacher": ours(ideal_seconds(4 * gemm, 7 * size), *teacher),
        "with hard labels": ours(ideal_seconds(4 * gemm, 7 * size), *teacher, target=y),
        "unreduced": ours(ideal_seconds(4 * gemm, 7 * size), *teacher, reduction="none"),
        "top-k teacher": ours(ideal_seconds(3 * gemm, 3 * size), top_k),
        "top k, with hard labels": ours(ideal_seconds(3 * gemm, 3 * size), top_k, target=y),
        "linear_top_k, 32": Call(
            lambda: fusestep.linear_top_k(*teacher, 32), ideal_seconds(gemm, 5 * size)
        ),
        "linear_top_k, 256": Call(
            lambda: fusestep.linear_top_k(*teacher, 256), ideal_seconds(gemm, 5 * size)
        ),
    }
    if trl := _installed("trl.kernels.chunked_divergence", "ChunkedDivergenceFunction"):
        arguments = (x, head, None, *teacher, None, 0.0)
        calls["TRL"] = _peer(_training(lambda: trl.apply(*arguments)[0], x, head))
    return calls


def _parameters(shapes):
    params = [_new(*shape, dtype=torch.float32) for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    return params


@functools.cache
def count_foreach_as_one_launch(card):
    """A CPU build would take these a tensor at a time, which is unfair to torch's optimizers."""

    def logged(op, tensors, *args, **kwargs):
        with card.own_work():
            operands = [Operand.of(tensor, op._opname.endswith("_")) for tensor in tensors]
            card.note("torch", op._opname, operands)
            if op._opname == "_foreach_norm":
                return list(tensors[0].new_empty(len(tensors)).unbind())

    aten = torch.ops.aten
    library = torch.library.Library("aten", "IMPL")
    for op in (aten._foreach_add_.Scalar, aten._foreach_norm.Scalar, aten._foreach_mul_.Tensor):
        library.impl(op, functools.partial(logged, op), "CUDA")
    return library


def adamw(shapes):
    params = _parameters(shapes)
    grads = [param.grad for param in params]
    ours = fusestep.AdamW(params)
    theirs = torch.optim.AdamW(params, fused=True)

    def own_groups():
        return [{"params": [param], "lr": 1 / (2 + i)} for i, param in enumerate(params)]

    def clipped_by_torch():
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        theirs.step()

    def in_backward():
        ours.zero_grad()
        with ours.step_in_backward(gradients_are_final=True):
            torch.autograd.backward(params, [grad.detach() for grad in grads])
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad

    return {
        "step": Call(ours.step),
        "torch fused": _peer(theirs.step),
        "max_grad_norm": Call(fusestep.AdamW(params, max_grad_norm=1.0).step),
        "torch fused, clipped": _peer(clipped_by_torch),
        "a group a tensor": Call(fusestep.AdamW(own_groups()).step),
        "torch fused, the same": _peer(torch.optim.AdamW(own_groups(), fused=True).step),
        "step_in_backward": Call(in_backward),
    }


def muon(layers, width):
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    params = _parameters(shapes * layers)
    return {"step": Call(fusestep.Muon(params).step), "torch": _peer(torch.optim.Muon(params).step)}


def _llama_layers(layers, width, keys, mlp):
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    return [*attention, (mlp, width), (mlp, width), (width, mlp)] * layers


_LLAMA_1B = [(128256, 2048), *_llama_layers(16, 2048, 512, 8192), *[(2048,)] * 33]
_LORA_8B = [
    shape
    for outputs, inputs in _llama_layers(32, 4096, 1024, 14336)
    for shape in ((16, inputs), (outputs, 16))
]
CASES = {
    "logits 8192x128256": lambda: logits(8192, 128256),
    "linear 8192x2048x128256": lambda: linear(8192, 2048, 128256),
    "linear 16384x4096x128256": lambda: linear(16384, 4096, 128256),
    "linear 16384x768x50257": lambda: linear(16384, 768, 50257),
    "scores 8192x2048x128256": lambda: scores(8192, 2048, 128256),
    "distillation 8192x2048x128256": lambda: distillation(8192, 2048, 128256),
    "adamw Llama 1B": lambda: adamw(_LLAMA_1B),
    "adamw LoRA, 448 tensors": lambda: adamw(_LORA_8B),
    "muon 12x768": lambda: muon(12, 768),
    "muon 4x4096": lambda: muon(4, 4096),
}
