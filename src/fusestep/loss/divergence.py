"""`divergence` and `linear_divergence`."""

from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from .._kernels.contract import DivergenceSpec
from .calls.arguments import (
    check_floating,
    checked_expectation,
    checked_share,
    checked_temperature,
    class_axis,
    computed,
)
from .calls.distillation import Distillation, Settings, check_pair, refuse_dtensors
from .head import Head, checked_head, checked_options
from .linear.operands import LinearTensors, blank_logits, constant, detached, listed
from .sharded.gathering import gathered_for
from .top_k import TopK


class Terms(NamedTuple):
    """The two terms of a divergence with a `target`, for logging.

    Each is detached, lacks its weight in `mix`, and is reduced as the loss is.
    """

    divergence: Tensor
    cross_entropy: Tensor


class _Options(TypedDict, total=False):
    """For type checkers: the keywords that both divergences take."""

    beta: float
    temperature: float
    mask: Tensor | None
    reduction: str
    normalizer: float | Tensor | None
    tail: bool
    target: Tensor | None
    mix: tuple[float, float]


class _LinearOptions(_Options, total=False):
    expect: str | None
    max_scratch_bytes: int | None
    gemm_dtype: torch.dtype | None


def _results(call: Distillation, outputs: list[Tensor]) -> Any:
    loss, entropy, *terms = outputs
    results: list[Any] = [loss, entropy] if call.settings.return_entropy else [loss]
    if call.settings.return_terms:
        results.append(Terms(*map(call.reduced, terms)))
    return tuple(results) if len(results) > 1 else loss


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
    return_entropy: bool = False,
    return_terms: bool = False,
    **options: Unpack[_Options],
) -> Any: ...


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
    target: Tensor | None = None,
    mix: tuple[float, float] = (1.0, 1.0),
    return_terms: bool = False,
) -> Any:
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
        mask: (...), true for the rows that count. The others are 0, whatever they hold. Nor does a
            row count in which a `TopK` lists no class.
        reduction: "mean", "sum" or "none". The mean is over the rows that count; 0 if none does.
        normalizer: Replaces the mean's divisor, as for a batch split into micro-batches.
        return_entropy: Also return each row's entropy of S, detached; 0 in masked rows.
        tail: For a `TopK`. If true, all other classes count as one more, on both sides. If false,
            both sides are renormalised over the K, so the teacher's may be logits.
        target: Hard labels, (...). A row is then mix[0] times its divergence, plus mix[1] times the
            cross-entropy of the student's logits without the `temperature`. That is 0 for a label
            of -100, whose row still counts.
        mix: Two numbers, at least 0.
        return_terms: With a `target`, also return the two `Terms`.

    Returns:
        The loss, in float32 (float64 for float64); or a tuple of that, and whichever of the
        entropy and the terms were asked for.

    Examples:
        >>> student, teacher = torch.tensor([[0.0, 0.0]]), torch.tensor([[0.0, -torch.inf]])
        >>> divergence(student, teacher), divergence(student, teacher, beta=0.5)
        (tensor(0.6931), tensor(0.2158))
    """
    input = computed(input, "fusestep.divergence")
    if not isinstance(teacher_input, TopK):
        teacher_input = computed(teacher_input, "fusestep.divergence")
    check_floating("input", input)
    refuse_dtensors(input, mask, normalizer, target)
    class_axis(-1, input.ndim)
    spec = DivergenceSpec(checked_share("beta", beta), checked_temperature(temperature))
    settings = Settings(spec, reduction, tail, mix, return_entropy, return_terms)
    teacher: Any = teacher_input
    if not isinstance(teacher, TopK):
        refuse_dtensors(teacher)
        check_pair(input, teacher)
        input = input.double() if teacher.dtype is torch.float64 else input
        teacher = constant(teacher)
    call = Distillation(input, teacher, settings, mask, normalizer, target, may_be_on_host=False)
    return _results(call, call.entry_points.on_logits(call.loss, call.tensors))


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
    return_entropy: bool = False,
    return_terms: bool = False,
    **options: Unpack[_LinearOptions],
) -> Any: ...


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
    target: Tensor | None = None,
    mix: tuple[float, float] = (1.0, 1.0),
    return_terms: bool = False,
    expect: str | None = None,
    max_scratch_bytes: int | None = None,
    gemm_dtype: torch.dtype | None = None,
) -> Any:
    """`divergence` of two heads' logits, which never exist whole. Masked rows cost nothing.

    A mean or a sum takes four GEMMs, all in forward, and "none" takes six. With a `TopK` they take
    three and four. With a frozen head, any takes three, or two with a `TopK`. A `target` adds none.
    Options not listed here are `divergence`'s.

    Args:
        input: The student's hidden states, (..., features).
        head: A `Head`, or a weight (classes, features).
        teacher_input: The teacher's, (..., its own features). Or a `TopK`, with no head.
        teacher_head: With as many classes as `head`.
        mask: With input on a GPU it may stay on the CPU; only then can rows be skipped there.
        expect: As in `linear_log_probs`, for "none". With "sum" it takes the GEMMs of a sum.
        max_scratch_bytes: As in `linear_cross_entropy`, for both heads together.
        gemm_dtype: As in `linear_cross_entropy`. None is the wider of the two heads' defaults.

    Examples:
        >>> hidden, weight = torch.ones(3, 4), torch.eye(2, 4)
        >>> linear_divergence(hidden, weight, torch.ones(3, 1), torch.tensor([[0.0], [2.0]]))
        tensor(0.3278)
    """
    if isinstance(teacher_input, TopK) != (teacher_head is None):
        raise TypeError(
            "expected the teacher as teacher_input and teacher_head, or as a TopK alone"
        )
    head, whole_teacher_head = gathered_for(input, head, teacher_head)
    student, transform = checked_head(head, input)
    spec = DivergenceSpec(checked_share("beta", beta), checked_temperature(temperature), transform)
    heads = [student]
    if not isinstance(teacher_input, TopK):
        operands, transform = checked_head(whole_teacher_head, teacher_input, "teacher_")
        heads.append(detached(operands))
        spec = spec._replace(teacher=transform)
    refuse_dtensors(
        *(tensor for each in heads for tensor in listed(each)), mask, normalizer, target
    )
    options = checked_options(heads, max_scratch_bytes, gemm_dtype)
    logits = blank_logits(student, options.dtype)
    teacher: Any = teacher_input
    if not isinstance(teacher, TopK):
        teacher = blank_logits(heads[1], options.dtype)
        check_pair(logits, teacher)
    settings = Settings(spec, reduction, tail, mix, return_entropy, return_terms)
    call = Distillation(logits, teacher, settings, mask, normalizer, target, may_be_on_host=True)
    tensors = LinearTensors(heads, call.tensors[len(heads) :])
    outputs = call.entry_points.on_heads(call.loss, tensors, options, checked_expectation(expect))
    return _results(call, outputs)
