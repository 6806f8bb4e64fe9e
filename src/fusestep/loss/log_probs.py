"""`log_probs` and `linear_log_probs`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._dtensor import any_dtensor, is_dtensor
from .._kernels.contract import LogitTransform, LossSpec, working_dtype
from .._kernels.labels import require
from .._kernels.transfers import taken_from_caller, to_device
from .autograd.base import Tensors
from .calls.arguments import (
    LABEL_DTYPES,
    broadcasts_to_rows,
    check_floating,
    checked_expectation,
    checked_ignore_index,
    checked_temperature,
    class_axis,
    computed,
    tempered,
)
from .calls.class_lists import checked_classes
from .calls.entry_points import SCORES, SUPPORTED_SCORES, EntryPoints
from .calls.support import Support
from .head import Head, checked_head, checked_options
from .linear.operands import LinearTensors, blank_logits
from .rows.base import RowLoss
from .rows.scores import ScoreTensors, TokenScores
from .rows.supported import Supported
from .sharded.dtensors import sharded, sharded_linear
from .sharded.gathering import gathered_for


class Scores(NamedTuple):
    """The scores of each row, from its logits z after the temperature, and L = log_softmax(z).

    They are float32 (float64 for float64), and 0 in ignored rows. The first four are
    differentiable. All but `selected` have the target's shape.

    Attributes:
        log_prob: L at the target. None without one.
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


class _Call:
    """The checked arguments of either function. `logits` need have no values."""

    def __init__(
        self,
        logits: Tensor,
        transform: LogitTransform,
        classes: dict[str, Any],
        ignore_index: int,
        temperature: float | Tensor,
        moments: bool,
        may_be_on_host: bool,
    ) -> None:
        dim = class_axis(-1, logits.ndim)
        target, ids, support = (
            None if value is None else checked_classes(name, value, logits, may_be_on_host)
            for name, value in classes.items()
        )
        ignore_index = checked_ignore_index(ignore_index)
        self.has_target = target is not None
        is_number = _is_number(temperature)
        scale, softcap = tempered(transform, temperature if is_number else 1)  # type: ignore[arg-type]
        ignored = ignore_index if self.has_target else -100
        spec = LossSpec(dim, "none", ignored, logit_scale=scale, softcap=softcap)
        self.support = None if support is None else Support(support, target, logits, spec)
        if target is None:  # the kernels want one, and any class will do
            like = logits if ids is None else ids
            target = like.new_zeros(logits.shape[:-1], dtype=torch.int64)
        temperatures = None
        if not is_number:
            live = target != ignored if self.support is None else self.support.live
            temperatures = _temperature_of_rows(temperature, logits, live)
        self.loss = TokenScores(spec, ids is not None, bool(moments))
        self.tensors = ScoreTensors(logits, target, ids, temperatures)

    def scores(self, run: Callable[[EntryPoints, RowLoss, Tensors], list[Tensor]]) -> Scores:
        """`run` takes a row loss and its tensors."""
        fields: list[Any]
        if self.support is None:
            fields = run(SCORES, self.loss, self.tensors)
        else:
            outputs = run(
                SUPPORTED_SCORES, Supported(self.loss), self.support.tensors(self.tensors)
            )
            fields = self.support.scores(self.loss, self.tensors, outputs)
        if not self.loss.selects:
            fields = [*fields[:3], None, *fields[3:]]
        return Scores(*fields if self.has_target else [None, *fields[1:]])


def _shardable_temperature(target: Any, temperature: Any, support: Any) -> float:
    """Raise unless the call can take a DTensor."""
    is_single = not isinstance(temperature, Tensor) or temperature.numel() == 1
    if target is None or support is not None or not is_single:
        raise NotImplementedError(
            "with a DTensor input, scores need a target, a number for temperature, and no support: "
            "take this rank's rows with .to_local()"
        )
    return checked_temperature(temperature)


def _is_number(temperature: Any) -> bool:
    """A tensor of one element is one, unless it learns, or the host cannot read it at once."""
    if not isinstance(temperature, Tensor):
        return True
    if torch.compiler.is_compiling():
        return False
    learns = temperature.requires_grad or unpack_dual(temperature).tangent is not None
    return temperature.numel() == 1 and temperature.is_cpu and not learns


def _temperature_of_rows(temperature: Any, logits: Tensor, live: Any) -> Tensor:
    """In the rows' shape, and 1 in those that are not live."""
    if temperature.dtype in LABEL_DTYPES:
        temperature = temperature.to(working_dtype(logits.dtype))
    check_floating("temperature", temperature, None if temperature.is_cpu else logits.device)
    rows = logits.shape[:-1]
    shape = temperature.shape
    if temperature.numel() == 1:
        temperature = temperature.reshape(())
    if temperature.ndim == logits.ndim and temperature.shape[-1] == 1:
        temperature = temperature.squeeze(-1)  # It has the shape that would divide the logits.
    if not broadcasts_to_rows(temperature.shape, rows):
        raise ValueError(
            f"temperature has shape {list(shape)}: expected one that broadcasts to the rows, "
            f"{list(rows)}, with an axis for each of theirs. One for each sequence is (batch, 1)"
        )
    temperature = taken_from_caller("temperature", temperature, logits.device)
    temperature = to_device(temperature.to(working_dtype(logits.dtype)), logits.device)
    temperature = temperature.where(to_device(live, logits.device), 1)
    good = (temperature > 0) & (temperature < math.inf)
    require(good, ValueError, "temperature", temperature, "is not a finite number above 0")
    return temperature


def log_probs(
    input: Tensor,
    target: Tensor | None = None,
    *,
    ignore_index: int = -100,
    temperature: float | Tensor = 1.0,
    ids: Tensor | None = None,
    support: Tensor | None = None,
    moments: bool = False,
) -> Scores:
    """Each token's log-probability, entropy and more, from L = log_softmax(input / temperature).

    Forward reads the logits once. Backward reads them once more, whichever outputs were used.

    Args:
        input: Logits, (..., classes), with any strides: float32, float64, bfloat16 or float16.
        target: Integer labels, (...). Without them, every row counts.
        ignore_index: Rows with this label score 0 and have gradient 0, whatever they hold.
        temperature: Above 0. A tensor has the rows' axes, any of which may have size 1.
        ids: (..., K) more classes to score, padded with -1. A class may come twice.
        support: (..., K) classes that a sampler kept, padded with -1. Every score is then that of
            the softmax over those alone, which must include the target. A repeated class counts
            once. A token whose support is all padding is scored over every class.
        moments: Also give `mean_logit` and `log_sum_squares`, for one more read.

    Examples:
        >>> logits = torch.tensor([[1.0, 2.0, 3.0], [1.0, 0.0, -1.0]])
        >>> scores = log_probs(logits, torch.tensor([2, -100]), ids=torch.tensor([[0, -1], [0, 1]]))
        >>> scores.log_prob, scores.entropy
        (tensor([-0.4076,  0.0000]), tensor([0.8324, 0.0000]))
        >>> scores.selected[0]
        tensor([-2.4076,  0.0000])
    """
    input = computed(input, "fusestep.log_probs")
    check_floating("input", input)
    if is_sharded := any_dtensor(input, target, ids, support, temperature):
        temperature = _shardable_temperature(target, temperature, support)

    def run(entry_points: EntryPoints, loss: Any, tensors: Tensors) -> list[Tensor]:
        return (sharded if is_sharded else entry_points.on_logits)(loss, tensors)

    classes = {"target": target, "ids": ids, "support": support}
    call = _Call(
        input, LogitTransform(), classes, ignore_index, temperature, moments, may_be_on_host=False
    )
    return call.scores(run)


def linear_log_probs(
    input: Tensor,
    head: Head | Tensor,
    target: Tensor | None = None,
    *,
    ignore_index: int = -100,
    temperature: float | Tensor = 1.0,
    ids: Tensor | None = None,
    support: Tensor | None = None,
    moments: bool = False,
    expect: str | None = None,
    max_scratch_bytes: int | None = None,
    gemm_dtype: torch.dtype | None = None,
) -> Scores:
    """`log_probs` of a head's logits, which never exist whole. Ignored rows cost nothing.

    With backward it takes four GEMMs; three if `max_scratch_bytes` holds the logits; and two if the
    head is frozen. Options not listed here are `log_probs`'s.

    Args:
        input: (..., features).
        head: A `Head`, or a weight (classes, features).
        target: Integer labels, (...). With input on a GPU they may stay on the CPU; only then can
            ignored rows be skipped there.
        expect: The gradient that forward prepares for. It changes only the speed. "rows" is any
            gradient of `log_prob`; "sum" is that of its sum or mean, which saves a trained head a
            GEMM; "any" is for other scores too. None is "rows"; or "any", without a `target`, or
            with `ids` or a `support`.
        max_scratch_bytes: As in `linear_cross_entropy`.
        gemm_dtype: As in `linear_cross_entropy`.

    Examples:
        >>> hidden, weight = torch.ones(2, 4), torch.zeros(10, 4)
        >>> linear_log_probs(hidden, weight, torch.tensor([3, -100])).log_prob
        tensor([-2.3026,  0.0000])
    """
    head, target, ids, support, temperature = gathered_for(
        input, head, target, ids, support, temperature
    )
    operands, transform = checked_head(head, input)
    options = checked_options([operands], max_scratch_bytes, gemm_dtype)
    is_plain = target is not None and ids is None and support is None
    expected = checked_expectation(expect, "rows" if is_plain else "any")
    if support is not None:  # Its scores are worked out afterwards, from the first output.
        expected = "any"
    if is_sharded := is_dtensor(input):
        temperature = _shardable_temperature(target, temperature, support)

    def run(entry_points: EntryPoints, loss: Any, tensors: Tensors) -> list[Tensor]:
        on_heads = sharded_linear if is_sharded else entry_points.on_heads
        return on_heads(loss, LinearTensors([operands], tensors[1:]), options, expected)

    logits = blank_logits(operands, options.dtype)
    classes = {"target": target, "ids": ids, "support": support}
    call = _Call(
        logits, transform, classes, ignore_index, temperature, moments, may_be_on_host=True
    )
    return call.scores(run)
