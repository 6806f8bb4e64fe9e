"""What autograd needs to know of any loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

Tensors = Sequence[Any]  # None for one that is absent
Flags = Sequence[bool]


class Loss(ABC):
    """A dataclass of options. Its methods take the call's tensors, always in one order."""

    operands = 1  # how many of the tensors, from the first, `backward` can differentiate
    # For each operand: whether forward computes its gradient, but for one factor. If any is set,
    # what forward keeps is that factor, followed by those gradients.
    early: Flags = ()

    @property
    def outputs(self) -> tuple[bool, ...]:
        """For each result that the caller gets: whether it is differentiable. Those come first."""
        return (True,)

    @property
    def keeps_under_hooks(self) -> bool:
        """Whether what forward keeps is still of use if saved-tensor hooks change the tensors."""
        return False

    @abstractmethod
    def reference(self, tensors: Tensors) -> list[Tensor]:
        """The outputs, from torch operations that autograd can differentiate in any way."""

    @abstractmethod
    def forward(self, tensors: Tensors) -> list[Tensor]:
        """The outputs, followed by what is kept for the first backward pass."""

    @abstractmethod
    def empty_results(self, tensors: Tensors) -> list[Tensor]:
        """The shapes and dtypes of forward's results, from tensors that need hold no data."""

    @abstractmethod
    def backward(
        self, tensors: Tensors, kept: Tensors, upstreams: Tensors, wanted: Flags, inplace: bool
    ) -> list[Tensor]:
        """The wanted gradients. An output that was not used has an upstream gradient of None.

        `kept` may be used up, and may be empty. The tensors are the caller's: only with `inplace`
        may the gradient be written over the first of them, which is then what is returned.
        """
