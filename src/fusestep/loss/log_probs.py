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
from .arguments import (
    LABEL_DTYPES,
    check_floating,
    checked_ignore_index,
    checked_temperature,
    class_axis,
    computed,
    tempered,
)
from .base import Tensors
from .class_lists import checked_classes
from .entry_points import GATHERED, SCORES, TEMPERED_SCORES, EntryPoints
from .head import Head, blank_logits, check_gemm_options, checked_head
from .linear.driver import chunked
from .linear.gemms import default_gemm_dtype
from .rows.base import RowLoss
from .rows.gathered import Gathered
from .rows.scores import TokenScores
from .rows.tempered import TemperedScores
from .sharded.dtensors import sharded, sharded_linear
from .sharded.gathering import gathered_for
from .support import Support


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
        dim, is_number = class_axis(-1, logits.ndim), _is_number(temperature)
        target, self.ids, support = (
            None if value is None else checked_classes(name, value, logits, may_be_on_host)
            for name, value in classes.items()
        )
        self.has_target, ignore_index = target is not None, checked_ignore_index(ignore_index)
        scale, softcap = tempered(transform, temperature if is_number else 1)  # type: ignore[arg-type]
        spec = LossSpec(dim, "none", ignore_index, logit_scale=scale, softcap=softcap)
        self.support = None if support is None else Support(support, target, logits, spec)
        if target is None:  # the kernels want one, and any class will do
            like = logits if self.ids is None else self.ids
            target = like.new_zeros(logits.shape[:-1], dtype=torch.int64)
            spec = spec._replace(ignore_index=-100)
        live = target != spec.ignore_index if self.support is None else self.support.live
        self.temperature = None if is_number else _temperature_of_rows(temperature, logits, live)
        kind = TokenScores if is_number else TemperedScores
        self.loss, self.target = kind(spec, self.ids is not None, bool(moments)), target

    def scores(self, run: Callable[[EntryPoints, RowLoss, Tensors], list[Tensor]]) -> Scores:
        """`run` takes a row loss, and those of its tensors that follow the logits."""
        fields: list[Any]
        if self.support is not None:
            (few,) = run(GATHERED, Gathered(), (self.support.ids, self.support.live))
            fields = self.support.scores(few, self.loss, self.ids, self.temperature)
        elif self.temperature is not None:
            fields = run(TEMPERED_SCORES, self.loss, (self.target, self.ids, self.temperature))
        else:
            fields = run(SCORES, self.loss, (self.target, self.ids))
        if self.ids is None:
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
    """A tensor of one element is one, unless it learns, or the host would have to wait for it."""
    if not isinstance(temperature, Tensor):
        return True
    learns = temperature.requires_grad or unpack_dual(temperature).tangent is not None
    return temperature.numel() == 1 and temperature.is_cpu and not learns


def _temperature_of_rows(temperature: Any, logits: Tensor, live: Any) -> Tensor:
    """In the rows' shape, and 1 in those that are not live."""
    if temperature.dtype in LABEL_DTYPES:
        temperature = temperature.to(working_dtype(logits.dtype))
    check_floating("temperature", temperature, None if temperature.is_cpu else logits.device)
    rows, shape = logits.shape[:-1], temperature.shape
    if temperature.numel() == 1:
        temperature = temperature.reshape(())
    if temperature.ndim == logits.ndim and temperature.shape[-1] == 1:
        temperature = temperature.squeeze(-1)  # It has the shape that would divide the logits.
    sizes = zip(reversed(temperature.shape), reversed(rows), strict=False)
    if temperature.ndim > len(rows) or any(own not in (1, size) for own, size in sizes):
        raise ValueError(
            f"temperature has shape {list(shape)}: expected one that broadcasts to the rows, "
            f"{list(rows)}"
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
        temperature: Above 0. A tensor broadcasts over the rows.
        ids: (..., K) more classes to score, padded with -1. A class may come twice.
        support: (..., K) classes that a sampler kept, padded with -1, each once. Every score is
            then that of the softmax over those alone, which must include the target.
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

    def run(entry_points: EntryPoints, loss: Any, others: Tensors) -> list[Tensor]:
        return (sharded if is_sharded else entry_points.on_logits)(loss, (input, *others), False)

    classes = {"target": target, "ids": ids, "support": support}
    call = _Call(input, LogitTransform(), classes, ignore_index, temperature, moments, False)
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

    Examples:
        >>> hidden, weight = torch.ones(2, 4), torch.zeros(10, 4)
        >>> linear_log_probs(hidden, weight, torch.tensor([3, -100])).log_prob
        tensor([-2.3026,  0.0000])
    """
    head, target, ids, support, temperature = gathered_for(
        input, head, target, ids, support, temperature
    )
    operands, transform = checked_head(head, input)
    check_gemm_options(max_scratch_bytes, gemm_dtype)
    dtype = gemm_dtype or default_gemm_dtype(input.dtype, operands[1].dtype, input.device)
    if is_sharded := is_dtensor(input):
        temperature = _shardable_temperature(target, temperature, support)

    def run(entry_points: EntryPoints, row_loss: RowLoss, others: Tensors) -> list[Tensor]:
        tensors = (*operands, *others)
        loss = chunked(row_loss, tensors, dtype, max_scratch_bytes)
        return (sharded_linear if is_sharded else entry_points.on_heads)(loss, tensors)

    logits = blank_logits(input, operands[1], dtype)
    classes = {"target": target, "ids": ids, "support": support}
    return _Call(logits, transform, classes, ignore_index, temperature, moments, True).scores(run)
