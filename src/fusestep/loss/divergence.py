"""`divergence` and `linear_divergence`."""

from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from .._dtensor import any_dtensor
from .._kernels.contract import DivergenceSpec
from .arguments import (
    check_floating,
    check_reduction,
    checked_mask,
    checked_normalizer,
    checked_share,
    checked_temperature,
    class_axis,
    computed,
    tempered,
)
from .entry_points import DIVERGENCE, TOP_K_DIVERGENCE
from .head import Head, blank_logits, check_gemm_options, checked_head
from .linear.driver import chunked
from .linear.gemms import default_gemm_dtype
from .rows.divergence import Divergence
from .rows.top_k import TopKDivergence
from .sharded.gathering import gathered_for
from .top_k import TopK, checked_top_k


class _Options(TypedDict, total=False):
    """For type checkers: the keywords that both divergences take."""

    beta: float
    temperature: float
    mask: Tensor | None
    reduction: str
    normalizer: float | Tensor | None
    tail: bool


class _LinearOptions(_Options, total=False):
    max_scratch_bytes: int | None
    gemm_dtype: torch.dtype | None


def _check_pair(logits: Tensor, teacher: Tensor) -> None:
    check_floating("teacher_input", teacher, logits.device)
    if teacher.ndim != logits.ndim or teacher.shape[:-1] != logits.shape[:-1]:
        raise ValueError(
            f"input has the rows {list(logits.shape[:-1])} and teacher_input "
            f"{list(teacher.shape[:-1])}: expected the same"
        )
    if teacher.shape[-1] != logits.shape[-1]:
        raise ValueError(
            f"the student has {logits.shape[-1]} classes and the teacher {teacher.shape[-1]}: "
            "expected one vocabulary. If the larger is only padded, slice the padding off"
        )


def _checked_reduction(reduction: str, normalizer: Any, logits: Tensor) -> Tensor | None:
    check_reduction(reduction)
    return None if normalizer is None else checked_normalizer(normalizer, reduction, logits)


def _constant(tensor: Any) -> Any:
    """Of the teacher's. Autograd cannot save one that was made in inference mode."""
    if tensor is None:
        return None
    unsavable = (
        torch.is_grad_enabled() and not torch.compiler.is_compiling() and tensor.is_inference()
    )
    return tensor.clone() if unsavable else tensor.detach()


def _refuse_dtensors(*tensors: Any) -> None:
    if any_dtensor(*tensors):
        raise NotImplementedError(
            "a divergence takes no DTensor but a head: take this rank's rows with .to_local(), "
            "or gather sharded classes with .full_tensor()"
        )


def _to_top_k(
    logits: Tensor, top_k: TopK, spec: DivergenceSpec, mask: Tensor | None, options: tuple[Any, ...]
) -> tuple[TopKDivergence, list[Tensor]]:
    """The row loss, with its `options`; and the teacher's tensors. `mask` has been checked."""
    _refuse_dtensors(*top_k)
    student_only = DivergenceSpec(spec.beta, student=tempered(spec.student, spec.temperature))
    teacher = checked_top_k(top_k, logits, mask)
    return TopKDivergence(student_only, *options), list(map(_constant, teacher))


def _require_tail(tail: bool) -> None:
    if not tail:
        raise ValueError("tail is False, but the teacher has every class: expected a TopK")


@overload
def divergence(
    input: Tensor,
    teacher_input: Tensor | TopK,
    *,
    return_entropy: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def divergence(
    input: Tensor,
    teacher_input: Tensor | TopK,
    *,
    return_entropy: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


@overload
def divergence(
    input: Tensor,
    teacher_input: Tensor | TopK,
    *,
    return_entropy: bool,
    **options: Unpack[_Options],
) -> Tensor | tuple[Tensor, Tensor]: ...


def divergence(
    input: Tensor,
    teacher_input: Tensor | TopK,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    return_entropy: bool = False,
    tail: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """How far a student's distribution S is from a teacher's T, each softmax(logits / temperature).

        beta = 0:   KL(T, S)                beta = 1:   KL(S, T)
        otherwise:  beta * KL(T, M) + (1 - beta) * KL(S, M),  where M = beta * T + (1 - beta) * S

    There is no factor of temperature squared. The result is never negative, and keeps its relative
    accuracy when the two nearly agree. The teacher gets no gradient.

    Args:
        input: The student's logits, (..., classes): float32, float64, bfloat16 or float16.
        teacher_input: The teacher's, of the same shape; its dtype may differ. Or a `TopK`, which
            is taken as given, so that `temperature` is the student's alone.
        beta: 0 to 1.
        temperature: Above 0.
        mask: (...), true for the rows that count. The others are 0, whatever they hold.
        reduction: "mean", "sum" or "none". The mean is over the rows that count; 0 if none does.
        normalizer: Replaces the mean's divisor, as for a batch split into micro-batches.
        return_entropy: Also return each row's entropy of S, detached; 0 in masked rows.
        tail: For a `TopK`. If true, all other classes count as one more, on both sides. If false,
            both sides are renormalised over the K.

    Returns:
        The loss, in float32 (float64 for float64); or `(loss, entropy)` with `return_entropy`.

    Examples:
        >>> student, teacher = torch.tensor([[0.0, 0.0]]), torch.tensor([[0.0, -torch.inf]])
        >>> divergence(student, teacher), divergence(student, teacher, beta=0.5)
        (tensor(0.6931), tensor(0.2158))
    """
    input = computed(input, "fusestep.divergence")
    if not isinstance(teacher_input, TopK):
        teacher_input = computed(teacher_input, "fusestep.divergence")
    check_floating("input", input)
    _refuse_dtensors(input, teacher_input, mask, normalizer)
    class_axis(-1, input.ndim)
    if not isinstance(teacher_input, TopK):
        _require_tail(tail)
        _check_pair(input, teacher_input)
        if teacher_input.dtype is torch.float64:
            input = input.double()
    spec = DivergenceSpec(checked_share("beta", beta), checked_temperature(temperature))
    others = checked_mask(mask, input, False), _checked_reduction(reduction, normalizer, input)
    if isinstance(teacher_input, TopK):
        options = reduction, bool(tail), bool(return_entropy)
        row_loss, teacher = _to_top_k(input, teacher_input, spec, others[0], options)
        loss, entropy = TOP_K_DIVERGENCE.on_logits(row_loss, (input, *teacher, *others))
    else:
        tensors = (input, _constant(teacher_input), *others)
        loss, entropy = DIVERGENCE.on_logits(Divergence(spec, reduction), tensors)
    return (loss, entropy) if return_entropy else loss


@overload
def linear_divergence(
    input: Tensor,
    head: Head | Tensor,
    teacher_input: Tensor | TopK,
    teacher_head: Head | Tensor | None = None,
    *,
    return_entropy: Literal[False] = False,
    **options: Unpack[_LinearOptions],
) -> Tensor: ...


@overload
def linear_divergence(
    input: Tensor,
    head: Head | Tensor,
    teacher_input: Tensor | TopK,
    teacher_head: Head | Tensor | None = None,
    *,
    return_entropy: Literal[True],
    **options: Unpack[_LinearOptions],
) -> tuple[Tensor, Tensor]: ...


@overload
def linear_divergence(
    input: Tensor,
    head: Head | Tensor,
    teacher_input: Tensor | TopK,
    teacher_head: Head | Tensor | None = None,
    *,
    return_entropy: bool,
    **options: Unpack[_LinearOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...


def linear_divergence(
    input: Tensor,
    head: Head | Tensor,
    teacher_input: Tensor | TopK,
    teacher_head: Head | Tensor | None = None,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    return_entropy: bool = False,
    tail: bool = True,
    max_scratch_bytes: int | None = None,
    gemm_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`divergence` of two heads' logits, which never exist whole. Masked rows cost nothing.

    A mean or a sum takes four GEMMs, all in forward; "none" takes six. With a `TopK`, they take
    three and four. Options not listed here are `divergence`'s.

    Args:
        input: The student's hidden states, (..., features).
        head: A `Head`, or a weight (classes, features).
        teacher_input: The teacher's, (..., its own features). Or a `TopK`, with no head.
        teacher_head: With as many classes as `head`.
        mask: With input on a GPU it may stay on the CPU; only then can rows be skipped there.
        max_scratch_bytes: As in `linear_cross_entropy`, for both heads together.
        gemm_dtype: As in `linear_cross_entropy`. None is the wider of the two heads' defaults.

    Examples:
        >>> hidden, weight = torch.ones(3, 4), torch.eye(2, 4)
        >>> linear_divergence(hidden, weight, torch.ones(3, 1), torch.tensor([[0.0], [2.0]]))
        tensor(0.3278)
    """
    head, whole_teacher_head = gathered_for(input, head, teacher_head)
    student, transform = checked_head(head, input)
    check_gemm_options(max_scratch_bytes, gemm_dtype)
    spec = DivergenceSpec(checked_share("beta", beta), checked_temperature(temperature), transform)
    dtype = default_gemm_dtype(input.dtype, student[1].dtype, input.device)
    teacher: Any = ()
    if isinstance(teacher_input, TopK) != (teacher_head is None):
        raise TypeError(
            "expected the teacher as teacher_input and teacher_head, or as a TopK alone"
        )
    if not isinstance(teacher_input, TopK):
        _require_tail(tail)
        teacher, teacher_transform = checked_head(whole_teacher_head, teacher_input, "teacher_")
        x, weight, _ = teacher
        dtype = torch.promote_types(dtype, default_gemm_dtype(x.dtype, weight.dtype, x.device))
    _refuse_dtensors(*student, *teacher, mask, normalizer)
    dtype = gemm_dtype or dtype
    logits = blank_logits(input, student[1], dtype)
    others = checked_mask(mask, logits, True), _checked_reduction(reduction, normalizer, logits)

    row_loss: Divergence
    if isinstance(teacher_input, TopK):
        options = reduction, bool(tail), bool(return_entropy)
        row_loss, teacher = _to_top_k(logits, teacher_input, spec, others[0], options)
        run = TOP_K_DIVERGENCE.on_heads
    else:
        _check_pair(logits, blank_logits(teacher_input, teacher[1], dtype))
        row_loss = Divergence(spec._replace(teacher=teacher_transform), reduction)
        run, teacher = DIVERGENCE.on_heads, map(_constant, teacher)
    tensors = (*student, *teacher, *others)
    loss, entropy = run(chunked(row_loss, tensors, dtype, max_scratch_bytes), tensors)
    return (loss, entropy) if return_entropy else loss
