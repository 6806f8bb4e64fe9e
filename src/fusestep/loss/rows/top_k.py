"""Finding a head's top k classes, as a row loss."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels.contract import LogitTransform, working_dtype
from ..._kernels.reference.slices import row_boxes
from ..._kernels.reference.softmax import softmax_of, transformed
from ..._kernels.reference.sums import widest_dtype
from .base import RowLoss
from .unlabelled import softmax_by_kernel

GROUP = 32  # classes that compete as one, in the first round of the search for the top k


class MaskedLogits(NamedTuple):
    logits: Tensor
    live: Tensor | None


@dataclass
class TopClasses(RowLoss):
    """Gives the log-probabilities and ids of the `k` likeliest classes. It has no gradient."""

    transform: LogitTransform
    k: int

    record = MaskedLogits
    wide_logits = True
    temporaries = 4

    @property
    def outputs(self) -> tuple[bool, ...]:
        return False, False

    def forward(self, tensors: MaskedLogits) -> list[Tensor]:
        logits = tensors.logits
        wide = widest_dtype(logits.device)
        ids = _top_ids(logits, self.k, self.transform.logit_scale >= 0)
        saved = softmax_by_kernel(logits, self.transform, tensors.live).saved
        top, sumexp_m1, _ = saved.view(3, *ids.shape[:-1], 1).to(wide)
        z = transformed(logits.gather(-1, ids).to(wide), self.transform)
        # In a confident row the first is the top, and its depth must be exactly 0.
        depth = z - torch.where(sumexp_m1 < 1, z[..., :1], top)
        return [(depth - sumexp_m1.log1p()).to(saved.dtype), ids]

    def reference(self, tensors: MaskedLogits) -> list[Tensor]:
        logits = tensors.logits
        ids = logits.topk(self.k, largest=self.transform.logit_scale >= 0).indices
        z = transformed(logits.to(working_dtype(logits.dtype)), self.transform)
        return [softmax_of(z).log_prob.gather(-1, ids), ids]

    def empty_results(self, tensors: MaskedLogits) -> list[Tensor]:
        logits = tensors.logits
        shape = (*logits.shape[:-1], self.k)
        dtypes = (working_dtype(logits.dtype), torch.int64)
        return [logits.new_empty(shape, dtype=dtype) for dtype in dtypes]

    def gradient(self, *arguments: Any) -> Tensor:
        raise AssertionError("no output is differentiable")

    def live_rows(self, tensors: MaskedLogits) -> Tensor | None:
        return tensors.live


def _top_ids(logits: Tensor, k: int, largest: bool) -> Tensor:
    """`topk` is slow on long rows. Its results all lie in the k groups with the best members."""
    classes = logits.shape[-1]
    groups = classes // GROUP
    if groups < k * GROUP // 2:
        ids = logits.new_empty((*logits.shape[:-1], k), dtype=torch.int64)
        for box in row_boxes(logits):
            ids[box] = logits[box].topk(k, largest=largest).indices
        return ids
    grouped = logits[..., : groups * GROUP].unflatten(-1, (GROUP, groups))
    chosen = (grouped.amax(-2) if largest else grouped.amin(-2)).topk(k, largest=largest).indices
    members = chosen.unsqueeze(-1) + groups * torch.arange(GROUP, device=logits.device)
    ungrouped = torch.arange(groups * GROUP, classes, device=logits.device)
    candidates = torch.cat([members.flatten(-2), ungrouped.expand(*logits.shape[:-1], -1)], -1)
    return candidates.gather(-1, logits.gather(-1, candidates).topk(k, largest=largest).indices)
