"""`RowLoss`: what autograd and the chunk driver need to know of a loss on logits."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..._kernels.contract import working_dtype
from ..._kernels.transfers import to_device
from ..autograd.base import Flags, Loss, Tensors
from .weights import reduced


class Logits(NamedTuple):
    logits: Tensor


class Room(NamedTuple):
    """Where the logits' gradient may go, if not to new memory."""

    inplace: bool = False  # over the logits
    narrow: Tensor | None = None  # or into this 16-bit tensor, where a kernel can do that


class RowLoss(Loss):
    """A loss whose first tensors are logits, classes last. Only the first has a gradient.

    Outputs have the rows' axes first, and are 0 in rows that are not live. A subclass must write
    `reference` and `gradient`. To be reduced, it has a field named `reduction`.
    """

    record: ClassVar[Any] = Logits  # A NamedTuple of its tensors, of which the first is `logits`.
    heads: ClassVar[int] = 1  # How many of those are logits.
    shared: ClassVar[tuple[str, ...]] = ()  # Those that do not have the rows' axes first.
    # How many wide copies of one of `row_boxes` it may hold, beside the kernels' own.
    temporaries: ClassVar[int] = 0
    whole_temporaries: ClassVar[int] = 0  # And of all its logits, beside one that widens them.
    wide_logits: ClassVar[bool] = False  # Whether 16-bit GEMMs should give float32, where they can.

    def named(self, tensors: Tensors) -> Any:
        return self.record(*tensors)

    @property
    def reduction(self) -> str:
        """Of its first output. If that is reduced, no other is differentiable."""
        return "none"

    @property
    def covers_all_rows(self) -> bool:
        """Whether some detached output is defined in the rows that are not live."""
        return False

    def forward(self, tensors: Any) -> list[Tensor]:
        return self.reference(tensors)

    def forward_again(self, tensors: Any, upstreams: Tensors) -> list[Any]:
        """For backward. A result may be None if these upstream gradients have no use for it."""
        return self.forward(tensors)

    def empty_results(self, tensors: Any) -> list[Tensor]:
        logits = tensors.logits
        shape = logits.shape[:-1] if self.reduction == "none" else ()
        return [logits.new_empty(shape, dtype=working_dtype(logits.dtype))]

    @abstractmethod
    def gradient(self, tensors: Any, kept: Tensors, upstreams: Tensors, room: Room) -> Tensor:
        """Of the logits. `kept` and `upstreams` are as `backward` has them."""

    def backward(
        self, tensors: Any, kept: Tensors, upstreams: Tensors, wanted: Flags, inplace: bool
    ) -> list[Tensor]:
        return [self.gradient(tensors, kept, upstreams, Room(inplace))]

    def for_chunks(self) -> "RowLoss":
        """The same loss unreduced, for logits that have one axis of rows, and are only scratch."""
        loss: Any = self
        return self if self.reduction == "none" else replace(loss, reduction="none")

    def reduce(self, losses: Tensor, tensors: Any) -> Tensor:
        """The first output, from each row's loss."""
        divisor = self.divisor(tensors) if self.reduction == "mean" else None
        return reduced(losses, self.reduction, divisor)

    def upstream_of_rows(self, upstream: Tensor, tensors: Any) -> Tensor:
        """The gradient of each row's loss, from that of the first output."""
        if self.reduction == "mean":
            upstream = upstream / self.divisor(tensors)
        return upstream.expand(tensors.logits.shape[:-1])

    def take_rows(self, tensors: Any, rows: Any) -> Any:
        """`rows` is an index of the rows' axes."""
        return self.named(
            [
                tensor if tensor is None or name in self.shared else tensor[rows]
                for name, tensor in zip(tensors._fields, tensors, strict=True)
            ]
        )

    def found_bound(self, results: Tensors, upstreams: Tensors) -> Tensor | None:
        """As `gradient_bound`, for a gradient that may exceed that. It has forward's results."""
        return None

    # The rest may get logits that have a shape and a dtype, but no values.

    def check_rows(self, tensors: Any) -> None:
        """Raise for bad values, where that is cheap, while their positions are the caller's."""

    def live_rows(self, tensors: Any) -> Tensor | None:
        """Which rows count. None if all do."""
        return None

    def rows_known_on_host(self, tensors: Any) -> Tensor | None:
        """Where `live_rows` is on a device: a mask on the host that rules out some of the rest."""
        return None

    def live_row_count(self, tensors: Any) -> Tensor:
        logits = tensors.logits
        live = self.live_rows(tensors)
        dtype = working_dtype(logits.dtype)
        if live is None:
            return logits.new_full((), math.prod(logits.shape[:-1]), dtype=dtype)
        return to_device(live.sum().to(dtype), logits.device)

    def divisor(self, tensors: Any) -> Tensor:
        """Of the mean. By default it is 1 if no row counts, so that the mean is then 0."""
        return torch.clamp(self.live_row_count(tensors), min=1)

    def gradient_bound(self, tensors: Any, upstreams: Tensors) -> Tensor | None:
        """For each row, a bound on the size of its logits' gradients, if one is known.

        With it, the chunk driver can scale them to the top of float16's range.
        """
        return None
