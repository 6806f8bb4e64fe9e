"""TRL's losses on ours, with its arguments and its results."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ...loss import Head, divergence, linear_divergence, linear_log_probs, log_probs
from ...loss.linear.gemms import default_gemm_dtype

OPTIONAL_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
# What the trainer that is computing its loss does with the scores, as an `expect`.
expected_use: ContextVar[str | None] = ContextVar("expected_use", default=None)


def chunked_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,  # it only bounds TRL's scratch memory, and ours has its own bound
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: Sequence[str] = OPTIONAL_OUTPUTS,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    ids = [part for part in (support_ids, score_ids) if part is not None]
    scores = linear_log_probs(
        hidden,
        Head(weight, bias, logit_scale, final_logit_softcapping),
        targets,
        temperature=temperature,
        ids=torch.cat(ids, -1) if ids else None,
        moments="log_sum_sq_probs" in outputs or "mean_logits" in outputs,
        expect=None if ids or torch.compiler.is_compiling() else expected_use.get(),
        gemm_dtype=_gemm_dtype(hidden),
    )
    log_prob = scores.log_prob
    scored = scores.selected
    if support_ids is not None and scored is not None:
        # TRL's other scores are over every class, so the support's are taken from these few.
        kept, scored = scored.tensor_split([support_ids.shape[-1]], -1)
        places = _places_of_members(support_ids)
        log_prob = _of_the_sample(log_prob, targets, kept, support_ids, places)
        if score_ids is not None:
            scored = _of_others(scored, score_ids, kept, support_ids, places)
    optional = (scores.entropy, scores.log_sum_squares, scores.mean_logit, scores.argmax == targets)
    asked = (
        x if name in outputs else None for name, x in zip(OPTIONAL_OUTPUTS, optional, strict=True)
    )
    return log_prob, *asked, None if score_ids is None else scored


def _places_of_members(ids: Tensor) -> Tensor:
    """A `support` for a row that has a column for each id. TRL's may repeat a class."""
    ordered, places = ids.sort()
    is_first = ordered.diff(prepend=ordered[..., :1] - 1) != 0
    return torch.empty_like(places).scatter_(
        -1, places, places.where(is_first & (ordered >= 0), -1)
    )


def _of_the_sample(
    own: Tensor, targets: Tensor, kept: Tensor, ids: Tensor, places: Tensor
) -> Tensor:
    """TRL takes the target as a member, whether it is listed or not."""
    last = torch.full_like(targets, ids.shape[-1])
    support = torch.cat([places.where(ids != targets.unsqueeze(-1), -1), last.unsqueeze(-1)], -1)
    return log_probs(torch.cat([kept, own.unsqueeze(-1)], -1), last, support=support).log_prob


def _of_others(
    scored: Tensor, score_ids: Tensor, kept: Tensor, ids: Tensor, places: Tensor
) -> Tensor:
    """TRL gives a class outside the support a finite score too."""
    members, order = ids.where(places >= 0, -1).sort()
    found = torch.searchsorted(members, score_ids.to(members).contiguous()).clamp(
        max=ids.shape[-1] - 1
    )
    inside = (members.gather(-1, found) == score_ids) & (score_ids >= 0)
    within = log_probs(kept, ids=order.gather(-1, found).where(inside, -1), support=places)
    outside = (scored - within.logsumexp.unsqueeze(-1)).where(score_ids >= 0, 0)
    return torch.where(inside, within.selected, outside)  # type: ignore[arg-type]


def chunked_divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float = 1.0,
    student_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_final_logit_softcapping: float | None = None,
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(_gemm_dtype(student_hidden), _gemm_dtype(teacher_hidden))
    if student_hidden.is_cpu:  # TRL's logits are float32, which only a wide GEMM gives there
        dtype = torch.promote_types(dtype, torch.float32)
    return linear_divergence(
        student_hidden,
        Head(student_weight, student_bias, student_logit_scale, student_final_logit_softcapping),
        teacher_hidden,
        Head(teacher_weight, teacher_bias, teacher_logit_scale, teacher_final_logit_softcapping),
        beta=beta,
        temperature=temperature,
        reduction="none",
        return_entropy=True,
        # Elsewhere TRL masks the rows afterwards, so their gradients differ.
        expect="sum" if student_hidden.device.type in ("cpu", "cuda") else None,
        gemm_dtype=dtype,
    )


def generalized_jsd(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: str = "batchmean",
    num_items_in_batch: Tensor | int | None = None,
) -> Any:
    """NotImplemented for a reduction over single classes, which the trainer never asks for."""
    normalizer = num_items_in_batch
    mask = None if labels is None else labels != -100
    if normalizer is None and reduction not in ("batchmean", "sum"):
        return NotImplemented
    if normalizer is None and (reduction == "sum" or mask is None):
        normalizer = 1 if reduction == "sum" else len(student_logits)
    options: Any = {"beta": beta, "temperature": temperature, "normalizer": normalizer}
    return divergence(student_logits, teacher_logits, mask=mask, **options)


def _gemm_dtype(hidden: Tensor) -> torch.dtype:
    """TRL casts the head to the hidden state's dtype: FSDP2 may hand it a float32 master."""
    return default_gemm_dtype(hidden.dtype, hidden.dtype, hidden.device)
