"""TRL's losses on ours, with its arguments and its results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...loss import Head, divergence, linear_divergence, linear_log_probs
from ...loss.linear.gemms import default_gemm_dtype

OPTIONAL_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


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
        gemm_dtype=_gemm_dtype(hidden),
    )
    log_prob, scored = scores.log_prob, scores.selected
    if support_ids is not None and scored is not None:
        support, scored = scored.tensor_split([support_ids.shape[-1]], -1)
        members = _first_occurrences(support_ids) & (support_ids >= 0)
        # TRL takes the target as a member, whether it is listed or not.
        own, own_id = log_prob.unsqueeze(-1), targets.unsqueeze(-1)
        others = support.where(members & (support_ids != own_id), -torch.inf)
        with_own = torch.cat([own, others], -1), torch.cat([own_id, support_ids], -1)
        log_prob = _normalized(own, own_id, *with_own).squeeze(-1)
        if score_ids is not None:
            scored = _normalized(scored, score_ids, support.where(members, -torch.inf), support_ids)
    optional = (scores.entropy, scores.log_sum_squares, scores.mean_logit, scores.argmax == targets)
    asked = (
        x if name in outputs else None for name, x in zip(OPTIONAL_OUTPUTS, optional, strict=True)
    )
    return log_prob, *asked, None if score_ids is None else scored


def _first_occurrences(ids: Tensor) -> Tensor:
    ordered, places = ids.sort()
    is_first = ordered.diff(prepend=ordered[..., :1] - 1) != 0
    return torch.empty_like(is_first).scatter_(-1, places, is_first)


def _normalized(values: Tensor, ids: Tensor, members: Tensor, member_ids: Tensor) -> Tensor:
    """values - logsumexp(members), or 0 at padding, with a confident row's relative accuracy."""
    top, peak = members.max(-1, keepdim=True)
    top = top.nan_to_num(neginf=0.0)  # for a row with no members
    rest = (members - top).exp().scatter(-1, peak, 0).sum(-1, keepdim=True)
    # The top's own depth is the constant 0. Autograd would add and remove a 1 in its gradient.
    depth = (values - top).where(ids != member_ids.gather(-1, peak), 0)
    return (depth - rest.log1p()).where(ids >= 0, 0)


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
    normalizer, mask = num_items_in_batch, None if labels is None else labels != -100
    if normalizer is None and reduction not in ("batchmean", "sum"):
        return NotImplemented
    if normalizer is None and (reduction == "sum" or mask is None):
        normalizer = 1 if reduction == "sum" else len(student_logits)
    options: Any = {"beta": beta, "temperature": temperature, "normalizer": normalizer}
    return divergence(student_logits, teacher_logits, mask=mask, **options)


def _gemm_dtype(hidden: Tensor) -> torch.dtype:
    """TRL casts the head to the hidden state's dtype: FSDP2 may hand it a float32 master."""
    return default_gemm_dtype(hidden.dtype, hidden.dtype, hidden.device)
