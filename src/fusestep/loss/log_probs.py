"""`log_probs` and `linear_log_probs`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dtensor import any_dtensor, is_dtensor
from .._kernels.contract import LogitTransform, LossSpec
from .arguments import (
    LABEL_DTYPES,
    check_floating,
    check_tensor,
    checked_ignore_index,
    checked_temperature,
    class_axis,
    computed,
)
from .entry_points import SCORES
from .head import Head, blank_logits, check_gemm_options, checked_head
from .linear.driver import chunked
from .linear.gemms import default_gemm_dtype
from .rows.scores import TokenScores
from .sharded.dtensors import sharded, sharded_linear
from .sharded.gathering import gathered_for


class Scores(NamedTuple):
    """Of L = log_softmax(z), in float32 (float64 for float64). All are 0 in ignored rows.

    The first four are differentiable. All but `selected` have the target's shape.

    Attributes:
        log_prob: L at the target.
        entropy: -sum(exp(L) * L).
        logsumexp: Of z.
        selected: L at `ids`, and 0 at their padding. None without `ids`.
        argmax: The first of the most likely classes.
        mean_logit: The mean of z. None without `moments`, as is the next.
        log_sum_squares: log(sum(exp(L)^2)).
    """

    log_prob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    selected: Tensor | None
    argmax: Tensor
    mean_logit: Tensor | None = None
    log_sum_squares: Tensor | None = None


def _checked_classes(name: str, classes: Tensor, logits: Tensor, may_be_on_host: bool) -> Tensor:
    """`target` has the shape of the logits' rows, and `ids` one more axis."""
    on_host = may_be_on_host and isinstance(classes, Tensor) and classes.is_cpu
    check_tensor(name, classes, None if on_host else logits.device)
    if classes.dtype not in LABEL_DTYPES:
        raise TypeError(f"{name} has dtype {classes.dtype}: expected integer classes")
    rows, is_ids = list(logits.shape[:-1]), name == "ids"
    if list(classes.shape[:-1] if is_ids else classes.shape) != rows or (
        is_ids and not classes.ndim
    ):
        expected = f"{rows} and one more axis" if is_ids else rows
        raise ValueError(
            f"{name} has shape {list(classes.shape)}: expected {expected}, for logits "
            f"{list(logits.shape)} with the classes last"
        )
    return classes.long()


def _row_loss(
    logits: Tensor,
    transform: LogitTransform,
    ignore_index: int,
    temperature: float,
    selects: bool,
    moments: bool,
) -> TokenScores:
    # Dividing by the temperature is the same as dividing both the scale and the softcap.
    temperature, (scale, softcap) = checked_temperature(temperature), transform
    spec = LossSpec(
        class_axis(-1, logits.ndim),
        "none",
        checked_ignore_index(ignore_index),
        logit_scale=scale / temperature,
        softcap=None if softcap is None else softcap / temperature,
    )
    return TokenScores(spec, selects, bool(moments))


def _as_scores(outputs: Sequence[Tensor], loss: TokenScores) -> Scores:
    fields: Sequence[Any] = outputs if loss.selects else [*outputs[:3], None, *outputs[3:]]
    return Scores(*fields)


def log_probs(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    temperature: float = 1.0,
    ids: Tensor | None = None,
    moments: bool = False,
) -> Scores:
    """Each token's log-probability, entropy and more, from L = log_softmax(input / temperature).

    Forward reads the logits once. Backward reads them once more, whichever outputs were used.

    Args:
        input: Logits, (..., classes), with any strides: float32, float64, bfloat16 or float16.
        target: Integer labels, (...).
        ignore_index: Rows with this label score 0 and have gradient 0, whatever they hold.
        temperature: Above 0.
        ids: (..., K) more classes to score, padded with -1. A class may come twice.
        moments: Also give `mean_logit` and `log_sum_squares`, for one more read.

    Example:
        >>> logits = torch.tensor([[1.0, 2.0, 3.0], [1.0, 0.0, -1.0]])
        >>> scores = log_probs(logits, torch.tensor([2, -100]), ids=torch.tensor([[0, -1], [0, 1]]))
        >>> scores.log_prob, scores.entropy
        (tensor([-0.4076,  0.0000]), tensor([0.8324, 0.0000]))
        >>> scores.selected[0]
        tensor([-2.4076,  0.0000])
    """
    input = computed(input, "fusestep.log_probs")
    check_floating("input", input)
    loss = _row_loss(input, LogitTransform(), ignore_index, temperature, ids is not None, moments)
    target = _checked_classes("target", target, input, False)
    tensors = (input, target, None if ids is None else _checked_classes("ids", ids, input, False))
    run = sharded if any_dtensor(*tensors) else SCORES.on_logits
    return _as_scores(run(loss, tensors, False), loss)


def linear_log_probs(
    input: Tensor,
    head: Head | Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    temperature: float = 1.0,
    ids: Tensor | None = None,
    moments: bool = False,
    max_scratch_bytes: int | None = None,
    gemm_dtype: torch.dtype | None = None,
) -> Scores:
    """`log_probs` of a head's logits, which never exist whole. Ignored rows cost nothing.

    Forward takes one GEMM, and backward three. Options not listed here are `log_probs`'s.

    Args:
        input: (..., features).
        head: A `Head`, or a weight (classes, features).
        target: Integer labels, (...). With input on a GPU they may stay on the CPU; only then can
            ignored rows be skipped there.
        max_scratch_bytes: As in `linear_cross_entropy`.
        gemm_dtype: As in `linear_cross_entropy`.

    Example:
        >>> hidden, weight = torch.ones(2, 4), torch.zeros(10, 4)
        >>> linear_log_probs(hidden, weight, torch.tensor([3, -100])).log_prob
        tensor([-2.3026,  0.0000])
    """
    head, target, ids = gathered_for(input, head, target, ids)
    operands, transform = checked_head(head, input)
    check_gemm_options(max_scratch_bytes, gemm_dtype)
    dtype = gemm_dtype or default_gemm_dtype(input.dtype, operands[1].dtype, input.device)
    logits = blank_logits(input, operands[1], dtype)
    loss = _row_loss(logits, transform, ignore_index, temperature, ids is not None, moments)
    target = _checked_classes("target", target, logits, True)
    ids = None if ids is None else _checked_classes("ids", ids, logits, True)
    tensors = (*operands, target, ids)
    run = sharded_linear if is_dtensor(input) else SCORES.on_heads
    return _as_scores(run(chunked(loss, tensors, dtype, max_scratch_bytes), tensors), loss)
