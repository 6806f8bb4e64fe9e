"""The functions that every back end has."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from .adam import AdamSpec
from .cross_entropy import ExtraGradient, LossInputs, LossOutputs, LossSpec
from .divergence import DivergenceOutputs, DivergenceSpec
from .muon import DescentSpec, MomentumSpec
from .storage import UpdateBatch


class Backend(Protocol):
    """A package with these functions. Wide is float64, on a device that has it."""

    def loss_forward(
        self,
        inputs: LossInputs,
        spec: LossSpec,
        normalizer: Tensor | None = None,
        *,
        stats: bool = False,
        log_prob: bool = False,
    ) -> LossOutputs:
        """`normalizer` (0-D, working dtype) replaces the mean's divisor."""

    def loss_backward(
        self,
        inputs: LossInputs,
        spec: LossSpec,
        saved: Tensor | None,
        upstream: Tensor,
        divisor: Tensor | None,
        *,
        inplace: bool = False,
        narrow: Tensor | None = None,
        extra: ExtraGradient | None = None,
    ) -> Tensor:
        """The gradient of the logits. Without `saved`, `inputs.logits` holds L itself.

        `upstream` is contiguous, in the working dtype, and has one element or one a row.
        `inplace` allows the result to overwrite the logits, if they do not overlap themselves.
        `narrow` is 16-bit memory of their shape. A back end may round the result into that instead.
        """

    def divergence_forward(self, inputs: LossInputs, spec: DivergenceSpec) -> DivergenceOutputs:
        """The student's dtype sets the working one."""

    def divergence_backward(
        self,
        inputs: LossInputs,
        spec: DivergenceSpec,
        saved: Tensor,
        upstream: Tensor,
        *,
        inplace: bool = False,
        narrow: Tensor | None = None,
    ) -> Tensor:
        """The gradient of the student's logits. `upstream` has one element a row."""

    def adam(
        self, batch: UpdateBatch, spec: AdamSpec, grad_factor: Tensor | None, skip: Tensor | None
    ) -> None:
        """Update a batch, unless `skip` (0-D bool) is set. `grad_factor` is 0-D, and wide."""

    def momentum(
        self,
        batch: UpdateBatch,
        spec: MomentumSpec,
        grad_factor: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        """If `skip` is set, the directions are left undefined."""

    def descend(self, batch: UpdateBatch, spec: DescentSpec, skip: Tensor | None) -> None: ...

    def hold(self, batch: UpdateBatch, skip: Tensor | None) -> None:
        """Only the batch's `Tracking`, for weights that do not change. It may lack gradients."""

    def sum_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """0-D and wide, over dense tensors of one dtype; not finite if any element is not."""
