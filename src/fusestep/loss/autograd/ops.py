"""A loss as two registered ops, for whatever traces or intercepts a call."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels.tensors.memory import require_memory
from .base import Flags, Loss, Tensors
from .schema import OptionsSchema, filled_in, flatten, split_off_varying


class _Twins:
    """One function as two ops, of which torch.compile keeps the second out of its CUDA graphs.

    A graph would replay a call with the values that its host tensors had when it was recorded.
    """

    def __init__(self, name: str, arguments: str, function: Any, fake: Any) -> None:
        options: Any = {"mutates_args": (), "schema": f"({arguments}) -> Tensor[]"}
        self.plain = torch.library.custom_op(f"fusestep::{name}", function, **options)
        self.reading_host = torch.library.custom_op(
            f"fusestep::{name}_reading_host", function, tags=[torch.Tag.cudagraph_unsafe], **options
        )
        self.plain.register_fake(fake)
        self.reading_host.register_fake(fake)

    def suited_to(self, tensors: Tensors) -> Any:
        reads_host = any(tensor is not None and tensor.is_cpu for tensor in tensors)
        return self.reading_host if reads_host and tensors[0].is_cuda else self.plain


class Arguments(NamedTuple):
    """Of an op."""

    tensors: Tensors
    varying: Tensor | None  # see `schema.split_off_varying`
    loss: Loss  # It has NaN in the places of the varying floats.


def packed(tensors: Tensors) -> tuple[list[Tensor], list[int]]:
    """Those that are there, and which those are. torch cannot differentiate a list with gaps."""
    present = [int(tensor is not None) for tensor in tensors]
    return [tensor for tensor in tensors if tensor is not None], present


def unpacked(values: Sequence[Any], present: Sequence[int]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if is_present else None for is_present in present]


class LossOps:
    """Both ops' arguments end with the loss's tensors, its varying floats and its flat options."""

    def __init__(self, name: str, kind: Any) -> None:
        self.schema = OptionsSchema(kind)
        tensors = "Tensor[] tensors, int[] present, Tensor? varying"
        arguments = ", ".join(filter(None, (tensors, self.schema.declaration())))
        self.forward_ops = _Twins(name, arguments, self._forward, self._empty_results)
        arguments = f"Tensor[] kept, Tensor?[] upstreams, bool[] wanted, {arguments}"
        self.backward_ops = _Twins(f"{name}_backward", arguments, self._backward, _empty_gradients)

    def forward(self, loss: Loss, tensors: Tensors) -> list[Tensor]:
        varying, options = split_off_varying(flatten(loss))
        op = self.forward_ops.suited_to([*tensors, varying])
        return op(*packed(tensors), varying, *options)[: len(loss.outputs)]

    def backward(
        self, call: Arguments, kept: Tensors, upstreams: Tensors, wanted: Flags
    ) -> list[Tensor]:
        op = self.backward_ops.suited_to([*call.tensors, call.varying])
        shared = (*packed(call.tensors), call.varying, *flatten(call.loss))
        return op(kept, list(upstreams), wanted, *shared)

    def parse(self, arguments: Sequence[Any]) -> Arguments:
        tensors, present, varying, *options = arguments
        return Arguments(unpacked(tensors, present), varying, self.schema.rebuild(iter(options)))

    def with_varying_floats(self, loss: Loss, varying: Tensor | None) -> Loss:
        return loss if varying is None else self.schema.rebuild(filled_in(flatten(loss), varying))

    def _forward(self, *arguments: Any) -> list[Tensor]:
        tensors, varying, loss = self.parse(arguments)
        return self.with_varying_floats(loss, varying).forward(loss.named(tensors))

    def _empty_results(self, *arguments: Any) -> list[Tensor]:
        tensors, _, loss = self.parse(arguments)
        return loss.empty_results(loss.named(tensors))

    def _backward(self, kept: Any, upstreams: Any, wanted: Any, *arguments: Any) -> list[Tensor]:
        tensors, varying, loss = self.parse(arguments)
        loss = self.with_varying_floats(loss, varying)
        outlines = [None if tensor is None else tensor.to("meta") for tensor in tensors]
        # A compiled graph saves what was kept, so its hooks may have changed that too.
        expected = loss.empty_results(loss.named(outlines))[len(loss.outputs) :]
        kept = list(map(_own_copy, kept)) if _forms(kept) == _forms(expected) else []
        grads = loss.backward(loss.named(tensors), kept, upstreams, wanted, inplace=False)
        promised = _empty_gradients(kept, upstreams, wanted, *packed(outlines))
        return list(map(_laid_out_as, promised, grads))


def _empty_gradients(
    kept: Any,
    upstreams: Any,
    wanted: Flags,
    tensors: Tensors,
    present: Sequence[int],
    *options: Any,
) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in compress(unpacked(tensors, present), wanted)]


def _forms(tensors: Tensors) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _own_copy(kept: Tensor) -> Tensor:
    """Backward may use it up, and an op must leave its arguments alone."""
    require_memory("a saved tensor", kept)
    return kept.clone(memory_format=torch.contiguous_format)


def _laid_out_as(model: Tensor, tensor: Tensor) -> Tensor:
    if (tensor.stride(), tensor.dtype) == (model.stride(), model.dtype):
        return tensor
    return torch.empty_like(model, device=tensor.device).copy_(tensor)
