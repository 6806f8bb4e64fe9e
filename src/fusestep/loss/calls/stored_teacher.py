"""Checks a teacher's top k, and lays it out for its row loss, once for all the chunks."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._kernels.contract import working_dtype
from ..._kernels.labels import require
from ..._kernels.reference.sums import widest_dtype
from ..._kernels.transfers import taken_from_caller, to_device
from ..rows.top_k_divergence import TopKTensors
from .arguments import check_floating
from .class_lists import checked_classes, checked_list, first_places

# Log-probabilities that were worked out in bfloat16 can sum to a few per cent over 1.
MOST_MASS = 1.05
# A softmax that subtracts a logsumexp of about 100 leaves its sum this many ULP from 1.
_SOFTMAX_ULPS = 64
_IDS = "the TopK's ids"
_LOG_PROBS = "the TopK's log_probs"


def from_numpy(value: Any) -> Any:
    """A copy, if it is an array: that of a file may be read-only."""
    return torch.from_numpy(np.array(value)) if isinstance(value, np.ndarray) else value


def _as_tensor(name: str, value: Any, device: torch.device) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return to_device(taken_from_caller(name, from_numpy(value), device), device)


def top_k_tensors(
    logits: Tensor, ids: Any, log_probs: Any, mask: Tensor | None, tail: bool
) -> TopKTensors:
    """Rows outside the mask may hold anything. A repeated id becomes padding."""
    device = logits.device
    classes = logits.shape[-1]
    ids = checked_classes(_IDS, _as_tensor(_IDS, ids, device), logits, may_be_on_host=False)
    log_probs = _as_tensor(_LOG_PROBS, log_probs, device)
    check_floating(_LOG_PROBS, log_probs, device)
    if log_probs.shape != ids.shape:
        raise ValueError(
            f"{_LOG_PROBS} have shape {list(log_probs.shape)}: expected that of its ids, "
            f"{list(ids.shape)}"
        )
    ids = checked_list(_IDS, ids, None if mask is None else to_device(mask, device), classes)
    values = log_probs.detach().to(widest_dtype(device)).masked_fill(ids < 0, -math.inf)
    require(values < math.inf, ValueError, _LOG_PROBS, values, "is not a log-probability")
    first, is_first = first_places(ids)
    problem = "differs from an earlier value for the same id: expected one value for a class"
    require(_agree(values, values.gather(-1, first)), ValueError, _LOG_PROBS, values, problem)

    padding = (ids < 0) | ~is_first
    teacher = values.masked_fill(padding, -math.inf)
    sources = first.where(ids >= 0, first.gather(-1, ids.argmax(-1, keepdim=True)))
    columns = ids.gather(-1, sources).clamp(min=0)
    live = (~padding if tail else teacher > -math.inf).any(-1)
    tail_is_noise = None
    if tail:
        log_tail, tail_is_noise = _tail(teacher, log_probs.dtype)
        lists_all = (~padding).sum(-1) == classes
        teacher = torch.cat([teacher, log_tail.masked_fill(lists_all, -math.inf).unsqueeze(-1)], -1)
    on_host = mask if mask is not None and mask.device != device else None
    return TopKTensors(logits, columns, sources, padding, teacher, tail_is_noise, live, on_host)


def _agree(a: Tensor, b: Tensor) -> Tensor:
    """To a few ULP of float32, since a server may work out the sampled token's value apart."""
    return (a == b) | ((a - b).abs() <= 1e-6 * (1 + torch.minimum(a.abs(), b.abs())))


def _tail(log_probs: Tensor, stored: torch.dtype) -> tuple[Tensor, Tensor]:
    """The log-probability of all the other classes, and whether it is only what rounding may hide.

    The teacher's softmax rounded their sum, and each was then stored to within half a ULP.
    """
    log_mass = log_probs.logsumexp(-1)
    mass = log_mass.exp()
    problem = (
        "is not 1 or less: expected log-probabilities, and not logits or probabilities. "
        "Logits will do with tail=False"
    )
    require(mass <= MOST_MASS, ValueError, "the sum of exp(log_probs)", mass, problem)
    entropy = torch.special.entr(log_probs.exp()).abs().sum(-1)
    ulp = torch.finfo(working_dtype(stored)).eps
    hidden = ulp + _stored_precision(log_probs, stored) / 2 * entropy
    tail = -log_mass.expm1()
    return torch.maximum(tail, hidden).log(), tail <= hidden + _SOFTMAX_ULPS * ulp


def _stored_precision(log_probs: Tensor, stored: torch.dtype) -> Tensor | float:
    """Of each row. Values that came through text, or were widened, still show their 16 bits."""
    precision: Any = torch.finfo(stored).eps
    if stored.itemsize == 2:
        return precision
    for dtype in (torch.float16, torch.bfloat16):
        fits = _has_the_digits_of(log_probs, dtype).all(-1)
        precision = torch.where(fits, log_probs.new_full((), torch.finfo(dtype).eps), precision)
    return precision


def _has_the_digits_of(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Not by a cast and back, which a compiler may drop."""
    digits = torch.frexp(values).mantissa * (2 / torch.finfo(dtype).eps)
    return digits == digits.round()
