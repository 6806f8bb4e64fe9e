"""A divergence plus the cross-entropy of hard labels, as one row loss on the same logits."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._kernels.contract import working_dtype
from ..autograd.base import Tensors
from .base import Room, RowLoss
from .cross_entropy import CrossEntropy, CrossEntropyTensors
from .divergence import Divergence, DivergenceTensors
from .top_k_divergence import TopKDivergence, TopKTensors


def _labelled(tensors: Any) -> CrossEntropyTensors:
    return CrossEntropyTensors(tensors.logits, tensors.target)


@dataclass
class Mixed(RowLoss):
    """Gives the loss, the entropy, and each row's two terms. It keeps what they keep.

    The terms are not reduced. A term whose weight is 0 is left out, even where it is infinite.
    """

    soft: Divergence
    hard: CrossEntropy
    soft_weight: float
    hard_weight: float
    reduction: str = "mean"

    record = DivergenceTensors
    shared = Divergence.shared
    heads = 2
    wide_logits = True
    whole_temporaries = 1

    @property
    def outputs(self) -> tuple[bool, ...]:
        return True, False, False, False

    def for_chunks(self) -> "Mixed":
        terms: Any = {"soft": self.soft.for_chunks(), "hard": self.hard.for_chunks()}
        return replace(self, reduction="none", **terms)

    def _outputs(self, tensors: Any, soft: Tensor, entropy: Tensor, hard: Tensor) -> list[Tensor]:
        losses = (soft if self.soft_weight else hard) * (self.soft_weight or self.hard_weight)
        if self.soft_weight and self.hard_weight:
            losses = losses + hard * self.hard_weight
        return [self.reduce(losses, tensors), entropy, soft.detach(), hard.detach()]

    def forward(self, tensors: Any) -> list[Tensor]:
        soft, entropy, *soft_kept = self.soft.forward(tensors)
        hard, hard_kept = self.hard.forward(_labelled(tensors))
        return [*self._outputs(tensors, soft, entropy, hard), hard_kept, *soft_kept]

    def reference(self, tensors: Any) -> list[Tensor]:
        soft, entropy = self.soft.reference(tensors)
        (hard,) = self.hard.reference(_labelled(tensors))
        return self._outputs(tensors, soft, entropy, hard)

    def empty_results(self, tensors: Any) -> list[Tensor]:
        soft, entropy, *soft_kept = self.soft.empty_results(tensors)
        hard, hard_kept = self.hard.empty_results(_labelled(tensors))
        return [*super().empty_results(tensors), entropy, soft, hard, hard_kept, *soft_kept]

    def gradient(self, tensors: Any, kept: Tensors, upstreams: Tensors, room: Room) -> Tensor:
        upstream = self.upstream_of_rows(upstreams[0], tensors)
        of_soft = (kept[1:], [upstream * self.soft_weight])
        of_hard = (kept[:1], [upstream * self.hard_weight])
        if not self.hard_weight:
            return self.soft.gradient(tensors, *of_soft, room)
        if not self.soft_weight:
            return self.hard.gradient(_labelled(tensors), *of_hard, room)

        # The two are added in float32 or wider, so that their sum is rounded just once.
        logits = tensors.logits
        wide = tensors._replace(logits=logits.to(working_dtype(logits.dtype)))
        hard = self.hard.gradient(_labelled(wide), *of_hard, Room())
        soft = self.soft.gradient(wide, *of_soft, Room(room.inplace or wide.logits is not logits))
        if room.narrow is not None and not soft.is_cpu:  # A CPU would take a wide temporary.
            return torch.add(soft, hard, out=room.narrow)
        soft += hard
        return logits.copy_(soft) if room.inplace else soft.to(logits.dtype)

    def check_rows(self, tensors: Any) -> None:
        self.hard.check_rows(_labelled(tensors))

    def live_rows(self, tensors: Any) -> Tensor | None:
        return self.soft.live_rows(tensors)

    def rows_known_on_host(self, tensors: Any) -> Tensor | None:
        return self.soft.rows_known_on_host(tensors)

    def divisor(self, tensors: Any) -> Tensor:
        return self.soft.divisor(tensors)

    def _hard_bound(self, upstreams: Tensors) -> Tensor:
        return upstreams[0].abs() * (self.hard_weight * abs(self.hard.spec.logit_scale))

    def gradient_bound(self, tensors: Any, upstreams: Tensors) -> Tensor:
        soft = self.soft.gradient_bound(tensors, upstreams)
        return soft * self.soft_weight + self._hard_bound(upstreams)

    def found_bound(self, results: Tensors, upstreams: Tensors) -> Tensor | None:
        _, _, divergences, *_ = results
        soft = self.soft.found_bound([divergences], upstreams)
        return None if soft is None else soft * self.soft_weight + self._hard_bound(upstreams)


@dataclass
class MixedTopK(Mixed):
    soft: TopKDivergence

    record = TopKTensors  # type: ignore[assignment]
    heads = 1
