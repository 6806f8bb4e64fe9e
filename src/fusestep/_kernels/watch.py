"""Tells whether an `AdamPlan`'s checks still hold, far more quickly than making them again."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from .cpu.survey import Survey
from .memory import span
from .tensor_list import Located


class PlanWatch:
    def __init__(self, written: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        self._survey = Survey(written)
        self._checked = self._survey.facts().tobytes()
        # Compares type, layout, dtype, device, shape, strides and dispatch modes, in C.
        self._grad_guard = TensorGuards(*grads, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._grad_spans = np.array(list(map(span, grads)), dtype=np.int64)
        self._empty = self._grad_spans == 0
        self._grad_itemsizes = np.array(list(map(Tensor.element_size, grads)), dtype=np.int64)

    def admit(self, grads: Sequence[Tensor]) -> Located | None:
        """None if a written tensor has moved, or a gradient has changed in more than its place."""
        if not (
            len(grads) == len(self._grad_spans)
            and self._grad_guard.check(*grads)
            and self._survey.facts().tobytes() == self._checked
        ):
            return None
        facts = Survey(grads).facts()
        needed = (facts["storage_offset"] + self._grad_spans) * self._grad_itemsizes
        allocated = (facts["storage_bytes"] >= needed) & (facts["address"] != 0)
        return Located(grads, facts["address"]) if (allocated | self._empty).all() else None
