"""`TopK` and `linear_top_k`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._dtensor import any_dtensor
from .._kernels.labels import require
from .._kernels.transfers import to_device
from .arguments import check_floating, checked_mask, tempered
from .class_lists import checked_classes, sorted_set
from .entry_points import TOP_K
from .head import Head, blank_logits, check_gemm_options, checked_head
from .linear.driver import chunked
from .linear.gemms import default_gemm_dtype
from .rows.top_k import TopClasses
from .sharded.gathering import gathered_for

# Log-probabilities that were worked out in bfloat16 can sum to a few per cent over 1.
MOST_MASS = 1.05


class TopK(NamedTuple):
    """Some of a teacher's classes in each row, as a server returns them or a file holds them.

    Attributes:
        ids: (..., K) integers, each at most once in a row, and padded with -1.
        log_probs: (..., K), normalised over the teacher's whole vocabulary. Those at padding are
            not used.

    Examples:
        >>> import fusestep
        >>> teacher = TopK(torch.tensor([[2, -1]]), torch.tensor([[0.25, 0.0]]).log())
        >>> fusestep.divergence(torch.zeros(1, 4), teacher) < 1e-12
        tensor(True)
    """

    ids: Tensor
    log_probs: Tensor


def checked_top_k(top_k: TopK, logits: Tensor, mask: Tensor | None) -> TopK:
    """Rows outside the mask may hold anything."""
    ids, log_probs = checked_classes("the TopK's ids", top_k.ids, logits, False), top_k.log_probs
    check_floating("the TopK's log_probs", log_probs, logits.device)
    if log_probs.shape != ids.shape:
        raise ValueError(
            f"the TopK's log_probs have shape {list(log_probs.shape)}: expected that of its ids, "
            f"{list(ids.shape)}"
        )
    live = None if mask is None else to_device(mask, ids.device)
    sorted_set("the TopK's ids", ids, live, logits.shape[-1])
    listed = ids >= 0 if live is None else (ids >= 0) & live.unsqueeze(-1)
    mass = log_probs.detach().float().where(listed, -math.inf).exp().sum(-1)
    problem = "is not 1 or less: expected log-probabilities, and not logits or probabilities"
    require(mass <= MOST_MASS, ValueError, "the sum of exp(log_probs)", mass, problem)
    return TopK(ids, log_probs)


def linear_top_k(
    input: Tensor,
    head: Head | Tensor,
    k: int,
    *,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    max_scratch_bytes: int | None = None,
    gemm_dtype: torch.dtype | None = None,
) -> TopK:
    """The `k` likeliest classes of a head's logits, which never exist whole. It takes one GEMM.

    They come likeliest first, with their log-probabilities over the whole vocabulary, in float32
    (float64 for float64). There is no gradient: `linear_log_probs` has one, at any `ids`.

    Args:
        input: (..., features).
        head: A `Head`, or a weight (classes, features).
        k: From 1 to the number of classes.
        temperature: Above 0.
        mask: (...), true for the rows that count. The others get ids of -1, and -inf.
        max_scratch_bytes: As in `linear_cross_entropy`.
        gemm_dtype: As in `linear_cross_entropy`.

    Examples:
        >>> linear_top_k(torch.ones(1, 1), torch.tensor([[1.0], [3.0], [2.0]]), 2)
        TopK(ids=tensor([[1, 2]]), log_probs=tensor([[-0.4076, -1.4076]]))
    """
    (head,) = gathered_for(input, head)
    (input, weight, bias), transform = checked_head(head, input)
    if any_dtensor(input, mask):
        raise NotImplementedError("linear_top_k takes no DTensor but a head: use .to_local()")
    if isinstance(k, bool) or not hasattr(k, "__index__") or not 1 <= k <= weight.shape[0]:
        raise ValueError(
            f"k is {k!r}: expected a whole number from 1 to {weight.shape[0]}, the classes"
        )
    check_gemm_options(max_scratch_bytes, gemm_dtype)
    dtype = gemm_dtype or default_gemm_dtype(input.dtype, weight.dtype, input.device)
    mask = checked_mask(mask, blank_logits(input, weight, dtype), True)
    tensors = (input.detach(), weight.detach(), None if bias is None else bias.detach(), mask)
    row_loss = TopClasses(tempered(transform, temperature), int(k))
    with torch.no_grad():
        log_probs, ids = TOP_K.on_heads(
            chunked(row_loss, tensors, dtype, max_scratch_bytes), tensors
        )
    if mask is None:
        return TopK(ids, log_probs)
    live = to_device(mask, ids.device).unsqueeze(-1)
    return TopK(ids.where(live, -1), log_probs.where(live, -math.inf))
