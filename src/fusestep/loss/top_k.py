"""`TopK` and `linear_top_k`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dtensor import any_dtensor
from .._kernels.transfers import to_device
from .calls.arguments import checked_mask, tempered
from .calls.entry_points import TOP_K
from .calls.server_rows import stacked_rows
from .calls.stored_teacher import from_numpy
from .head import Head, checked_head, checked_options
from .linear.operands import LinearTensors, blank_logits, detached
from .rows.top_k import TopClasses
from .sharded.gathering import gathered_for


class TopK(NamedTuple):
    """Some of a teacher's classes in each row, as a server returns them or a file holds them.

    Attributes:
        ids: (..., K) integers, with -1 as padding anywhere. A repeated class counts once.
        log_probs: (..., K), normalised over the teacher's whole vocabulary. Those at padding are
            not used. Either may be a NumPy array.

    Examples:
        >>> import fusestep
        >>> teacher = TopK(torch.tensor([[2, -1]]), torch.tensor([[0.25, 0.0]]).log())
        >>> fusestep.divergence(torch.zeros(1, 4), teacher) < 1e-12
        tensor(True)
    """

    ids: Tensor
    log_probs: Tensor

    @staticmethod
    def from_rows(rows: Sequence[Any]) -> "TopK":
        """From what a server returns. It shifts nothing, and gives float32 on the CPU.

        Args:
            rows: Nested in lists of even lengths. Each maps an id to a log-probability, or to
                something with a `logprob`. None is a row of padding.

        Examples:
            >>> TopK.from_rows([None, {7: -0.5, 2: -1.0}, {4: 0.0}]).ids.tolist()
            [[-1, -1], [7, 2], [4, -1]]
        """
        return TopK(*stacked_rows(rows))

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "TopK":
        """The same on that device, in the same dtypes."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"device is {device}: expected a device, since the ids stay integers")
        moved = (from_numpy(field).to(device, non_blocking=non_blocking) for field in self)
        return TopK(*moved)

    def __reduce__(self) -> tuple[Any, ...]:
        """`torch.load` takes no NumPy array by default."""
        return TopK, tuple(map(from_numpy, self))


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
    operands, transform = checked_head(head, input)
    if any_dtensor(input, mask):
        raise NotImplementedError("linear_top_k takes no DTensor but a head: use .to_local()")
    classes = operands.parts[0].shape[0]
    if isinstance(k, bool) or not hasattr(k, "__index__") or not 1 <= k <= classes:
        raise ValueError(f"k is {k!r}: expected a whole number from 1 to {classes}, the classes")
    options = checked_options([operands], max_scratch_bytes, gemm_dtype)
    mask = checked_mask(mask, blank_logits(operands, options.dtype), may_be_on_host=True)
    row_loss = TopClasses(tempered(transform, temperature), int(k))
    with torch.no_grad():
        tensors = LinearTensors([detached(operands)], [mask])
        log_probs, ids = TOP_K.on_heads(row_loss, tensors, options)
    if mask is None:
        return TopK(ids, log_probs)
    live = to_device(mask, ids.device).unsqueeze(-1)
    return TopK(ids.where(live, -1), log_probs.where(live, -math.inf))
