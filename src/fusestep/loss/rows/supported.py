"""What scores over a support need of the whole logits, in one pass over them.

A row with a support needs only a few of its logits. A row whose support is all padding needs its
scores over every class. Only the device may know which rows are which.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from ..._kernels.contract import working_dtype
from ..autograd.base import Tensors
from .base import Room, RowLoss
from .scores import ScoreTensors, TokenScores


class SupportedTensors(NamedTuple):
    logits: Tensor
    support: Tensor  # Each class at most once in a row, and -1 as padding.
    live: Tensor
    target: Tensor  # It ignores the rows that have a support.
    ids: Any
    temperature: Tensor | None


def _of_whole_rows(tensors: SupportedTensors) -> ScoreTensors:
    return ScoreTensors(tensors.logits, tensors.target, tensors.ids, tensors.temperature)


@dataclass
class Supported(RowLoss):
    """Gives the logits at the support, with 0 at its padding; and then what `scores` gives."""

    scores: TokenScores

    record = SupportedTensors

    @property
    def outputs(self) -> tuple[bool, ...]:
        return True, *self.scores.outputs

    def for_chunks(self) -> "Supported":
        scores: Any = self.scores.for_chunks()
        return replace(self, scores=scores)

    def _gathered(self, tensors: SupportedTensors) -> Tensor:
        logits = tensors.logits
        support = tensors.support
        found = logits.gather(-1, support.clamp(min=0)).to(working_dtype(logits.dtype))
        return found.where(support >= 0, 0).contiguous()

    def forward(self, tensors: SupportedTensors) -> list[Tensor]:
        return [self._gathered(tensors), *self.scores.forward(_of_whole_rows(tensors))]

    def forward_again(self, tensors: SupportedTensors, upstreams: Tensors) -> list[Any]:
        return [None, *self.scores.forward_again(_of_whole_rows(tensors), upstreams[1:])]

    def reference(self, tensors: SupportedTensors) -> list[Tensor]:
        return [self._gathered(tensors), *self.scores.reference(_of_whole_rows(tensors))]

    def empty_results(self, tensors: SupportedTensors) -> list[Tensor]:
        scores = self.scores.empty_results(_of_whole_rows(tensors))
        return [scores[0].new_empty(tensors.support.shape), *scores]

    def gradient(
        self, tensors: SupportedTensors, kept: Tensors, upstreams: Tensors, room: Room
    ) -> Tensor:
        of_gathered, *of_scores = upstreams
        grad = self.scores.gradient(_of_whole_rows(tensors), kept, of_scores, room)
        if of_gathered is None:
            return grad
        # Only rows with a support get anything here, and they are 0 so far.
        values = of_gathered.where(tensors.support >= 0, 0).to(grad.dtype)
        return grad.scatter_add_(-1, tensors.support.clamp(min=0), values)

    def check_rows(self, tensors: SupportedTensors) -> None:
        self.scores.check_rows(_of_whole_rows(tensors))

    def live_rows(self, tensors: SupportedTensors) -> Tensor:
        return tensors.live

    def gradient_bound(self, tensors: SupportedTensors, upstreams: Tensors) -> Tensor:
        of_gathered, *of_scores = upstreams
        bounds = [] if of_gathered is None else [of_gathered.abs().amax(-1)]
        if any(upstream is not None for upstream in of_scores):
            bounds.append(self.scores.gradient_bound(_of_whole_rows(tensors), of_scores))
        return sum(bounds[1:], bounds[0])
