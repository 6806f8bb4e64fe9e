"""What is known about one parameter from step to step. A slot keeps no tensor alive."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._dtensor import first_element, is_dtensor, local_part, placed_like
from .._kernels.tensors.lists import gradient_facts, written_facts
from .._kernels.tensors.memory import is_wrapper, readable
from .._kernels.updates import Kind, Updates, describe

State = dict[str, Any]


class Format(Hashable, Protocol):
    """How a group's parameters keep their state. Equal formats keep it alike."""

    def check_parameter(self, name: str, param: Tensor) -> None: ...

    def stand_in(self, param: Tensor) -> Tensor:
        """`param`; or, if its shards cannot be updated apart, a gathered copy to update."""

    def complete(self, name: str, param: Tensor, found: State, *, copy: bool = False) -> State:
        """`found`, with the tensors that the format calls for, in the right dtypes and place.

        `found` is left as it is, and tensors that are already right are shared with it. With
        `copy` it is a checkpoint's: nothing is shared, and it must be this optimizer's kind.
        """

    def roles(self, state: State) -> tuple[str, dict[str, str]]:
        """What the kernel takes the parameter for, and each entry of a complete state."""


@dataclass(frozen=True, eq=False)
class _Reader:
    """Finds the tensors that a kernel writes. Slots share these, so they stay in cache."""

    format: Format
    entries: Callable[[State], Any]
    viewed: bool  # the kernel gets shards or real views, not the tensors themselves


@functools.cache
def _reader(format: Format, keys: tuple[str, ...], viewed: bool) -> _Reader:
    return _Reader(format, itemgetter(*keys), viewed)


class Slot(NamedTuple):
    """The result of the full checks, and the facts that it rests on."""

    kind: Kind
    footprint: bytes
    reader: _Reader
    written_facts: bytes
    gradient_facts: bytes


def known_updates(
    format: Format, slots: list[Any], params: list[Tensor], grads: list[Any], states: list[Any]
) -> Updates | None:
    """None unless every parameter has a slot, whose facts still hold."""
    if not all(slots):
        return None
    kinds, footprints, readers, of_written, of_grads = (
        list(map(itemgetter(field), slots)) for field in range(len(Slot._fields))
    )
    distinct, columns = set(readers), zip(params, readers, states, strict=True)
    try:
        written: list[Any] = [(param, *reader.entries(state)) for param, reader, state in columns]
        if any(reader.viewed for reader in distinct):
            grads = [kernel_grad("", *pair) for pair in zip(params, grads, strict=True)]
            written = [tuple(map(_kernel_view, tensors)) for tensors in written]
        hold = (
            all(reader.format == format for reader in distinct)
            and gradient_facts(grads) == b"".join(of_grads)
            and written_facts(chain.from_iterable(written)) == b"".join(of_written)
        )
    except (LookupError, AttributeError, RuntimeError, TypeError, ValueError):
        return None  # the full checks will say why
    return Updates(kinds, footprints, grads, written) if hold else None


def checked_update(
    name: str, format: Format, param: Tensor, grad: Tensor, state: State, stream: int
) -> tuple[Updates, Slot | None]:
    """For a complete state. There is no slot if a tensor has no address to know it by."""
    own_role, roles = format.roles(state)
    tensors = {"grad": kernel_grad(name, param, grad), own_role: _kernel_view(param)}
    names = {"grad": f"the gradient of {name}", own_role: name}
    for key, role in roles.items():
        tensors[role], names[role] = _kernel_view(state[key]), f"{key} of {name}"
    update = describe(tensors, names, stream, first_element(param))
    (kind,), (footprint,), grads, (written,) = update
    if kind.wrapped:
        return update, None
    reader = _reader(format, tuple(roles), is_dtensor(param) or param.is_complex())
    return update, Slot(kind, footprint, reader, written_facts(written), gradient_facts(grads))


def kernel_grad(name: str, param: Tensor, grad: Any) -> Tensor:
    """This rank's part of the gradient, in real memory."""
    if grad.layout is not torch.strided or grad.is_nested:
        raise RuntimeError(
            f"the gradient of {name} is sparse or nested: expected a dense one "
            "(see torch.optim.SparseAdam)"
        )
    grad = local_part(placed_like(param, grad))
    if not is_wrapper(grad):
        grad = readable(f"the gradient of {name}", grad, strided=True)
    return _kernel_view(grad.resolve_conj())


def _kernel_view(tensor: Tensor) -> Tensor:
    local = local_part(tensor)
    return torch.view_as_real(local) if local.is_complex() else local
