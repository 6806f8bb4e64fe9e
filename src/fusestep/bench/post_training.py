"""The cases of post-training: token scores with an entropy bonus, and distillation at beta 0.5."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..loss import (
    Scores,
    TopK,
    divergence,
    linear_divergence,
    linear_log_probs,
    linear_top_k,
    log_probs,
)
from .timing import OURS, Contender, Workload
from .workloads import (
    COMPILED,
    EAGER,
    Setup,
    differentiated,
    gemm_bound,
    hidden_and_head,
    memory_bound,
    torch_peers,
)

BONUS = 0.01
BETA = 0.5


def _objective(scores: Scores | tuple[Tensor, Tensor]) -> Tensor:
    return -(scores[0] + BONUS * scores[1]).mean()


def _stock_scores(logits: Tensor, labels: Tensor) -> Tensor:
    log_prob = logits.log_softmax(-1, torch.float32)
    entropy = -(log_prob.exp() * log_prob).sum(-1)
    return _objective((log_prob.gather(1, labels[:, None])[:, 0], entropy))


def _stock_divergence(logits: Tensor, teacher: Tensor) -> Tensor:
    s = logits.log_softmax(-1, torch.float32)
    t = teacher.log_softmax(-1, torch.float32)
    mixture = (BETA * t.exp() + (1 - BETA) * s.exp()).log()  # `logaddexp` compiles badly
    return (BETA * t.exp() * (t - mixture) + (1 - BETA) * s.exp() * (s - mixture)).sum(-1).mean()


def _trl_function(module: str, name: str) -> Any:
    """None without TRL. It is imported as it runs, so that a failure loses only that peer."""
    if importlib.util.find_spec("trl") is None:
        return None
    return lambda *args: getattr(importlib.import_module(f"trl.kernels.{module}"), name).apply(
        *args
    )


def _on_logits(
    setup: Setup,
    ours: Callable[..., Tensor],
    stock: Callable[..., Tensor],
    x: Tensor,
    other: Tensor,
) -> Workload:
    contenders = {OURS: differentiated(ours, [x], other), **torch_peers(setup, stock, [x], other)}
    workload = memory_bound(
        contenders, 3 * x.nbytes + 2 * other.nbytes, 2 * x.nbytes + other.nbytes
    )
    workload.tolerance = 1e-4 if x.dtype is torch.float32 else 1e-2
    return workload


def scores(setup: Setup, rows: int, classes: int, dtype: torch.dtype = torch.float32) -> Workload:
    x = torch.randn(setup.scaled(rows), classes, dtype=dtype).mul_(3).requires_grad_()
    labels = torch.randint(classes, x.shape[:1])
    return _on_logits(setup, lambda x, y: _objective(log_probs(x, y)), _stock_scores, x, labels)


def distillation(
    setup: Setup, rows: int, classes: int, dtype: torch.dtype = torch.float32
) -> Workload:
    x = torch.randn(setup.scaled(rows), classes, dtype=dtype).mul_(3)
    teacher = torch.randn_like(x).add_(x)
    return _on_logits(
        setup, partial(divergence, beta=BETA), _stock_divergence, x.requires_grad_(), teacher
    )


def _on_heads(
    setup: Setup, functions: dict[str, Any], leaves: list[Tensor], *others: Tensor
) -> Workload:
    """The floor is four GEMMs: two for logits, and two for the gradients."""
    contenders: dict[str, Contender] = torch_peers(setup, functions.pop("stock"), leaves, *others)
    named = {name: differentiated(f, leaves, *others) for name, f in functions.items()}
    return gemm_bound(named | contenders, leaves[0], leaves[1], projections=2)


def linear_scores(
    setup: Setup, rows: int, width: int, classes: int, dtype: torch.dtype = torch.float32
) -> Workload:
    leaves = hidden_and_head(setup.scaled(rows), width, classes, dtype)
    functions = {
        OURS: lambda x, head, y: _objective(linear_log_probs(x, head, y, expect="any")),
        "stock": lambda x, head, y: _stock_scores(F.linear(x, head), y),
    }
    if trl := _trl_function("chunked_logprob", "ChunkedLogProbFunction"):
        options = (1.0, 32768, None, 1.0, ("entropy",))  # as its GRPO trainer passes them
        functions["TRL"] = lambda x, head, y: _objective(trl(x, head, None, y, *options))
    return _on_heads(setup, functions, leaves, torch.randint(classes, leaves[0].shape[:1]))


def frozen_scores(
    setup: Setup, rows: int, width: int, classes: int, dtype: torch.dtype = torch.float32
) -> Workload:
    """A policy's loss under LoRA: each token has its own advantage, and the head does not learn."""
    x, head = hidden_and_head(setup.scaled(rows), width, classes, dtype)
    others = (head.detach(), torch.randint(classes, x.shape[:1]), torch.rand(len(x)))

    def ours(x: Tensor, head: Tensor, y: Tensor, advantages: Tensor) -> Tensor:
        return -(linear_log_probs(x, head, y).log_prob * advantages).mean()

    def stock(x: Tensor, head: Tensor, y: Tensor, advantages: Tensor) -> Tensor:
        return (F.cross_entropy(F.linear(x, head).float(), y, reduction="none") * advantages).mean()

    contenders = {OURS: differentiated(ours, [x], *others)}
    return gemm_bound(contenders | torch_peers(setup, stock, [x], *others), x, head, gradients=1)


def labelled_distillation(
    setup: Setup, rows: int, width: int, classes: int, dtype: torch.dtype = torch.float32
) -> Workload:
    """The usual recipe: the forward divergence at a temperature, plus the labels' cross-entropy."""
    leaves = hidden_and_head(setup.scaled(rows), width, classes, dtype)
    teacher = [t.detach() + torch.randn_like(t) * t.std().item() / 3 for t in leaves]
    temperature = 2.0
    mix = (0.5 * temperature**2, 0.5)

    def ours(x: Tensor, w: Tensor, y: Tensor, v: Tensor, labels: Tensor) -> Tensor:
        return linear_divergence(x, w, y, v, temperature=temperature, target=labels, mix=mix)

    def stock(x: Tensor, w: Tensor, y: Tensor, v: Tensor, labels: Tensor) -> Tensor:
        logits = F.linear(x, w).float()
        s, t = ((z / temperature).log_softmax(-1) for z in (logits, F.linear(y, v).float()))
        soft = F.kl_div(s, t, reduction="batchmean", log_target=True)
        return mix[0] * soft + mix[1] * F.cross_entropy(logits, labels)

    labels = torch.randint(classes, leaves[0].shape[:1])
    return _on_heads(setup, {OURS: ours, "stock": stock}, leaves, *teacher, labels)


def linear_distillation(
    setup: Setup, rows: int, width: int, classes: int, dtype: torch.dtype = torch.float32
) -> Workload:
    leaves = hidden_and_head(setup.scaled(rows), width, classes, dtype)
    teacher = [t.detach() + torch.randn_like(t) * t.std().item() / 3 for t in leaves]
    functions = {
        OURS: lambda x, w, y, v: linear_divergence(x, w, y, v, beta=BETA),
        "stock": lambda x, w, y, v: _stock_divergence(F.linear(x, w), F.linear(y, v)),
    }
    if trl := _trl_function("chunked_divergence", "ChunkedDivergenceFunction"):
        functions["TRL"] = lambda x, w, y, v: trl(x, w, None, y, v, None, BETA)[0].mean()
    return _on_heads(setup, functions, leaves, *teacher)


def _stock_top_k(x: Tensor, head: Tensor, k: int) -> list[Tensor]:
    logits = F.linear(x, head)
    return [logits.topk(k).values - logits.float().logsumexp(-1, keepdim=True)]


def top_k(
    setup: Setup, rows: int, width: int, classes: int, k: int, dtype: torch.dtype = torch.float32
) -> Workload:
    x, head = (leaf.detach() for leaf in hidden_and_head(setup.scaled(rows), width, classes, dtype))
    contenders = {
        OURS: Contender(lambda: [linear_top_k(x, head, k).log_probs]),
        EAGER: Contender(partial(_stock_top_k, x, head, k)),
    }
    if setup.compile:
        contenders[COMPILED] = Contender(partial(torch.compile(_stock_top_k), x, head, k))
    return gemm_bound(contenders, x, head, gradients=0)


def _stock_top_k_divergence(x: Tensor, head: Tensor, ids: Tensor, teacher: Tensor) -> Tensor:
    """Its tail is one minus a sum, which is quicker than ours, and less accurate."""
    logits = F.linear(x, head).float()
    student = logits.gather(1, ids) - logits.logsumexp(1, keepdim=True)
    s, t = (
        torch.cat([p, (-p.logsumexp(1, keepdim=True).expm1()).log()], 1) for p in (student, teacher)
    )
    return (t.exp() * (t - s)).sum(1).mean()


def top_k_distillation(
    setup: Setup, rows: int, width: int, classes: int, k: int, dtype: torch.dtype = torch.float32
) -> Workload:
    leaves = hidden_and_head(setup.scaled(rows), width, classes, dtype)
    x, head = (t.detach() + torch.randn_like(t) * t.std().item() / 3 for t in leaves)
    teacher = linear_top_k(x, head, k, temperature=0.5)
    ours = differentiated(lambda x, w, *few: linear_divergence(x, w, TopK(*few)), leaves, *teacher)
    peers = torch_peers(setup, _stock_top_k_divergence, leaves, *teacher)
    return gemm_bound({OURS: ours, **peers}, leaves[0], leaves[1])
