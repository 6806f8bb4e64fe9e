"""Scores over the classes that a sampler kept: their logits are scored as a short row."""

import math

import torch
from torch import Tensor

from ..._kernels.contract import LossSpec
from ..._kernels.labels import check_ids, require
from ..._kernels.reference.softmax import transformed
from ..._kernels.transfers import to_device
from ..autograd.base import Tensors
from ..rows.scores import ScoreTensors, TokenScores
from ..rows.supported import SupportedTensors
from ..rows.weights import live_rows
from .class_lists import checked_list, first_places
from .entry_points import SCORES

_IGNORED = -1


class Support:
    def __init__(
        self, support: Tensor, target: Tensor | None, logits: Tensor, spec: LossSpec
    ) -> None:
        """Without a target, the rows that count are those that list a class."""
        self.live = (support != -1).any(-1) if target is None else live_rows(target, spec)
        self._classes = logits.shape[-1]
        # Any of these may be on the host, where the rows that count can be found at no cost.
        device = logits.device
        live = to_device(self.live, device)
        ids = checked_list("support", to_device(support, device), live, self._classes)
        _, is_first = first_places(ids)
        self.ids = ids.where(is_first, -1).sort().values
        self._is_short = self.ids[..., -1] >= 0

        target = self.ids[..., -1] if target is None else to_device(target, device)
        place, is_member = (found.squeeze(-1) for found in self._places(target.unsqueeze(-1)))
        problem = "is not in that row's support"
        require(is_member | ~self._is_short, ValueError, "target", target, problem)
        self._short_target = place.where(self._is_short, _IGNORED)
        assert spec.ignore_index is not None
        self._whole_target = target.where(live & ~self._is_short, spec.ignore_index)

    def _places(self, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Of these in their row's support, and whether each is there at all."""
        places = torch.searchsorted(self.ids, classes.contiguous())
        places = places.clamp(max=self.ids.shape[-1] - 1)
        return places, (self.ids.gather(-1, places) == classes) & (classes >= 0)

    def tensors(self, call: ScoreTensors) -> SupportedTensors:
        return SupportedTensors(
            call.logits, self.ids, self.live, self._whole_target, call.ids, call.temperature
        )

    def scores(self, loss: TokenScores, call: ScoreTensors, outputs: Tensors) -> list[Tensor]:
        """What `loss` would give over the support, from the outputs of `Supported`."""
        logits, *of_whole_rows = outputs
        of_short_rows = self._short_scores(loss, call, logits)
        return [
            short.where(
                self._is_short[..., None] if short.ndim == logits.ndim else self._is_short, whole
            )
            for short, whole in zip(of_short_rows, of_whole_rows, strict=True)
        ]

    def _short_scores(self, loss: TokenScores, call: ScoreTensors, logits: Tensor) -> list[Tensor]:
        listed = self.ids >= 0
        z = transformed(logits, loss.spec).where(listed, -math.inf)
        places = None
        if loss.selects:
            ids = to_device(call.ids, z.device)
            check_ids(ids, self._is_short, self._classes)
            places, are_members = self._places(ids)
            places = places.where(are_members, -1)

        short = TokenScores(LossSpec(z.ndim - 1, "none", _IGNORED), loss.selects, loss.moments)
        outputs = SCORES.on_logits(
            short, ScoreTensors(z, self._short_target, places, call.temperature)
        )
        results = [*outputs[:3]]
        argmax, *moments = outputs[sum(short.outputs) :]
        if loss.selects:
            selected = outputs[3]
            results.append(selected.masked_fill((ids >= 0) & ~are_members, -math.inf))
        results.append(self.ids.gather(-1, argmax.unsqueeze(-1)).squeeze(-1))
        if loss.moments:  # The kernel's mean takes in the padding.
            mean = z.detach().where(listed, 0).sum(-1) / listed.sum(-1).clamp(min=1)
            mean = mean if call.temperature is None else mean / call.temperature.detach()
            _, log_sum_squares = moments
            results += [mean, log_sum_squares]
        return results
