"""Tells whether earlier checks of tensors still hold, far more quickly than making them again."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from .contract import LossInputs
from .cpu.survey import Survey
from .memory import span
from .tensor_list import Located


def _form_guard(tensors: Sequence[Tensor]) -> Any:
    """Compares type, layout, dtype, device, shape, strides and `requires_grad`, in C."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


class InputsWatch:
    """For a loss. Later inputs must lack the same weights as the checked ones."""

    def __init__(self, checked: LossInputs) -> None:
        places = [index for index, tensor in enumerate(checked) if tensor is not None]
        self._present = operator.itemgetter(*places)
        tensors = self._present(checked)
        self._guard = _form_guard(tensors)
        self._extents = [(i, span(t), t.itemsize) for i, t in zip(places, tensors, strict=True)]

    def admits(self, inputs: Sequence[Any]) -> bool:
        """Whether only the values and addresses differ, and none of the memory has been freed."""
        if not self._guard.check(*self._present(inputs)):
            return False
        for place, elements, itemsize in self._extents:
            tensor = inputs[place]
            if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + elements) * itemsize:
                return False
        return True


class PlanWatch:
    """For an `AdamPlan`, whose tensors may number thousands."""

    def __init__(self, written: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        self._survey = Survey(written)
        self._checked = self._survey.facts().tobytes()
        self._grad_guard = _form_guard(grads)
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
