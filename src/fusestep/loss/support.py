"""Scores over the classes that a sampler kept: their logits are scored as a short row."""

import math
from typing import Any

import torch
from torch import Tensor

from .._kernels.contract import LossSpec
from .._kernels.labels import check_ids, require
from .._kernels.reference.softmax import transformed
from .._kernels.transfers import to_device
from .class_lists import sorted_set
from .entry_points import SCORES
from .rows.scores import TokenScores
from .rows.tempered import over_temperature
from .rows.weights import live_rows

_IGNORED = -1


class Support:
    def __init__(
        self, support: Tensor, target: Tensor | None, logits: Tensor, spec: LossSpec
    ) -> None:
        """Without a target, the rows that count are those that list a class."""
        self.live = (support != -1).any(-1) if target is None else live_rows(target, spec)
        # Any of these may be on the host, where the rows that count can be found at no cost.
        support, live = to_device(support, logits.device), to_device(self.live, logits.device)
        classes = logits.shape[-1]
        self.ids = sorted_set("support", support, live, classes).contiguous()
        target = self.ids[..., -1] if target is None else to_device(target, logits.device)
        place, is_member = (found.squeeze(-1) for found in self._places(target.unsqueeze(-1)))
        require(is_member | ~live, ValueError, "target", target, "is not in that row's support")
        self._target, self._classes = place.where(live, _IGNORED), classes

    def _places(self, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Of these in their row's support, and whether each is there at all."""
        places = torch.searchsorted(self.ids, classes.contiguous()).clamp(
            max=self.ids.shape[-1] - 1
        )
        return places, (self.ids.gather(-1, places) == classes) & (classes >= 0)

    def scores(self, logits: Tensor, loss: TokenScores, ids: Any, temperature: Any) -> list[Any]:
        """What `loss` would give, from the logits at `self.ids`."""
        listed, live = self.ids >= 0, self._target != _IGNORED
        z = transformed(logits, loss.spec)
        z = z if temperature is None else over_temperature(z, temperature)
        z, places = z.where(listed, -math.inf), None
        if ids is not None:
            ids = to_device(ids, z.device)
            check_ids(ids, live, self._classes)
            places, are_members = self._places(ids)
            places = places.where(are_members, -1)

        short = TokenScores(LossSpec(z.ndim - 1, "none", _IGNORED), ids is not None, loss.moments)
        outputs = SCORES.on_logits(short, (z, self._target, places), False)
        results, (argmax, *moments) = [*outputs[:3]], outputs[sum(short.outputs) :]
        if ids is not None:
            outside = (ids >= 0) & ~are_members & live.unsqueeze(-1)
            results.append(outputs[3].masked_fill(outside, -math.inf))
        results.append(self.ids.gather(-1, argmax.unsqueeze(-1)).squeeze(-1).where(live, 0))
        if loss.moments:  # the kernel's mean takes in the padding
            mean = z.detach().where(listed, 0).sum(-1) / listed.sum(-1).clamp(min=1)
            results += [mean, moments[1]]
        return results
