"""The scores of the classes in `ids`. There are few a row, so plain torch operations suffice."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels.contract import LossInputs, LossSpec, working_dtype
from ..._kernels.labels import check_ids
from ..._kernels.reference.softmax import times, transform_slope, transformed
from ..._kernels.reference.sums import widest_dtype
from .weights import live_rows


class Kept(NamedTuple):
    """What the scores' forward keeps for their backward."""

    saved: Tensor
    mean_depth: Any = None  # sum(p * (z - top))
    top_logit: Any = None  # before the transform


class Upstreams(NamedTuple):
    """The gradient of each score, or None for one that was not used."""

    log_prob: Any
    entropy: Any = None
    logsumexp: Any = None
    selected: Any = None


class Selection:
    def __init__(self, inputs: LossInputs, ids: Tensor, spec: LossSpec) -> None:
        self.logits = inputs.logits
        self.target = inputs.target
        self.ids = ids.contiguous()
        self.spec = spec
        self.live = live_rows(self.target, spec)
        self.wide = widest_dtype(self.logits.device)
        self.temperature = inputs.temperature

    def _over_temperature(self, values: Tensor) -> Tensor:
        return values if self.temperature is None else values / self.temperature.unsqueeze(-1)

    def padded(self, values: Tensor) -> Tensor:
        return torch.where((self.ids >= 0) & self.live.unsqueeze(-1), values, 0)

    def _columns(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Among these logits, and whether each is there at all. Column 0 stands in for the rest."""
        columns = ids - self.spec.first_class
        here = (columns >= 0) & (columns < self.logits.shape[-1])
        return torch.where(here, columns, 0), here

    def _log_prob(self, x: Tensor, top_logit: Tensor, sumexp_m1: Tensor) -> tuple[Tensor, Tensor]:
        """And z - top. Both logits take one transform, so that is exactly 0 at the top."""
        z, top = (transformed(y.to(self.wide), self.spec) for y in (x, top_logit.unsqueeze(-1)))
        depth = self._over_temperature(z - top)
        return depth - sumexp_m1.to(self.wide).log1p().unsqueeze(-1), depth

    def forward(
        self, argmax: Tensor, sumexp_m1: Tensor, add_other_shards: Callable[[Tensor], None]
    ) -> tuple[Tensor, Tensor]:
        """`selected`, and the top's logit."""
        classes = self.logits.shape[-1]
        real = working_dtype(self.logits.dtype)
        check_ids(self.ids, self.live, self.spec.total_classes or classes)
        columns, here = self._columns(torch.cat([argmax.unsqueeze(-1), self.ids], -1))
        x = torch.where(here, self.logits.gather(-1, columns) if classes else 0, 0).to(real)
        add_other_shards(x)
        top_logit = x[..., 0].clone(memory_format=torch.contiguous_format)
        return self.padded(self._log_prob(x[..., 1:], top_logit, sumexp_m1)[0]).to(real), top_logit

    def backward(self, given: Upstreams, kept: Kept) -> tuple[Tensor, Tensor] | None:
        """Some columns, and the logits' whole gradient in them.

        Adding a correction to the kernel's rounded result would cancel in a confident row.
        """
        if self.logits.shape[-1] == 0:
            return None
        at_target, entropy, logsumexp = (
            0.0 if upstream is None else upstream.to(self.wide).unsqueeze(-1)
            for upstream in given[:3]
        )
        columns, here = self._columns(self.ids)
        at_ids = self.padded(given.selected).to(self.wide)
        is_target = columns + self.spec.first_class == self.target.unsqueeze(-1)
        own = _sums_by_column(columns, at_ids.where(here, 0)) + torch.where(is_target, at_target, 0)
        others = (at_ids.sum(-1, keepdim=True) + at_target) - own

        x = self.logits.gather(-1, columns)
        sumexp_m1 = kept.saved[1].view(self.target.shape)
        log_prob, depth = self._log_prob(x, kept.top_logit, sumexp_m1)
        p = log_prob.exp()
        grad = p * (logsumexp - others) - own * log_prob.expm1()
        if given.entropy is not None:
            grad -= entropy * times(p, depth - kept.mean_depth.unsqueeze(-1))
        grad = self._over_temperature(grad * transform_slope(x.to(self.wide), self.spec))
        return columns, torch.where(self.live.unsqueeze(-1), grad, 0).to(self.logits.dtype)


def _sums_by_column(columns: Tensor, values: Tensor) -> Tensor:
    """For each element: the sum of its row's values that have the same column."""
    ranks = torch.searchsorted(columns.sort().values, columns)
    return torch.zeros_like(values).scatter_add_(-1, ranks, values).gather(-1, ranks)
