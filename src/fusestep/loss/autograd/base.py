"""What autograd needs to know of any loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

Tensors = Sequence[Any]  # None for one that is absent
Flags = Sequence[bool]


class Loss(ABC):
    """A dataclass of options. Its methods take the call's tensors, as `named` gives them."""

    @property
    def operands(self) -> int:
        """How many of the tensors, from the first, `backward` can differentiate."""
        return 1

    @property
    def outputs(self) -> tuple[bool, ...]:
        """For each result that the caller gets: whether it is differentiable. Those come first."""
        return (True,)

    @property
    def keeps_under_hooks(self) -> bool:
        """Whether what forward keeps is still of use if saved-tensor hooks change the tensors."""
        return False

    @abstractmethod
    def named(self, tensors: Tensors) -> Any:
        """A record of the tensors, which autograd and the ops hold as a plain list."""

    @abstractmethod
    def reference(self, tensors: Any) -> list[Tensor]:
        """The outputs, from torch operations that autograd can differentiate in any way."""

    @abstractmethod
    def forward(self, tensors: Any) -> list[Tensor]:
        """The outputs, followed by what is kept for the first backward pass."""

    @abstractmethod
    def empty_results(self, tensors: Any) -> list[Tensor]:
        """The shapes and dtypes of forward's results, from tensors that need hold no data."""

    @property
    def keeps_gradients(self) -> bool:
        """Whether what forward keeps is for `finish_gradients`, and not for `backward`."""
        return False

    def finish_gradients(
        self, tensors: Any, kept: Tensors, upstreams: Tensors, wanted: Flags, is_traced: bool
    ) -> list[Tensor] | None:
        """The wanted gradients, if what forward kept gives them. Untraced, it may use that up."""
        return None

    @abstractmethod
    def backward(
        self, tensors: Any, kept: Tensors, upstreams: Tensors, wanted: Flags, inplace: bool
    ) -> list[Tensor]:
        """The wanted gradients. An output that was not used has an upstream gradient of None.

        `kept` may be used up, and may be empty. The tensors are the caller's: only with `inplace`
        may the gradient be written over the first of them, which is then what is returned.
        """
