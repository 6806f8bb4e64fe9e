"""What the row losses on the cross-entropy kernels have in common."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..._kernels import backend_for
from ..._kernels.contract import LossInputs, LossOutputs, LossSpec
from ..._kernels.labels import label_error
from .base import RowLoss
from .weights import live_rows


@dataclass
class LabelledLoss(RowLoss):
    """Its tensors have a `target`."""

    spec: LossSpec

    @property
    def reduction(self) -> str:
        return self.spec.reduction

    # A loss over a sharded vocabulary replaces these two.

    def softmax(
        self, inputs: LossInputs, spec: LossSpec, normalizer: Tensor | None, stats: bool
    ) -> LossOutputs:
        return backend_for(inputs.logits.device).loss_forward(inputs, spec, normalizer, stats=stats)

    def add_other_shards(self, values: Tensor) -> None:
        """In place, for values that are 0 but for the classes that these logits hold."""

    def for_chunks(self) -> "LabelledLoss":
        return replace(self, spec=self.spec._replace(dim=1, reduction="none"))

    def live_rows(self, tensors: Any) -> Tensor | None:
        target = tensors.target
        return None if target.is_floating_point() else live_rows(target, self.spec)

    def check_rows(self, tensors: Any) -> None:
        target = tensors.target
        if target.is_cpu and not target.is_floating_point():
            classes = self.spec.total_classes or tensors.logits.shape[-1]
            if error := label_error(target, classes, self.spec.ignore_index):
                raise error
