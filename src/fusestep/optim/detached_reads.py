"""Finds the parameters that backward may read after their gradients are complete.

A layer that takes `weight.data` or `weight.detach()` has no edge to that weight in the graph. So
nothing makes the weight's gradient wait for that layer's backward, which must see the old values.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dtensor import local_part
from .._kernels.tensors.memory import extent, is_wrapper
from .._torch import tensors_saved_by


class Memory(NamedTuple):
    storage: int
    start: int
    stop: int


def memory_of(tensor: Tensor) -> Memory | None:
    local = local_part(tensor)
    if is_wrapper(local) or local.layout is not torch.strided or local.is_nested:
        return None
    return Memory(local.untyped_storage().data_ptr(), *extent(local))


def rows_read_detached(
    params: Sequence[Tensor], nodes: Iterable[Any], seen_in_forward: Iterable[Memory | None]
) -> set[int]:
    """`seen_in_forward` is what was detached where the graph cannot show it."""
    own = set(map(id, params))
    reads: list[tuple[Memory | None, Any]] = [(memory, None) for memory in seen_in_forward]
    for node in nodes:
        reads += ((memory_of(tensor), node) for tensor in _without_history(node, own))
    by_storage = defaultdict(list)
    for memory, node in reads:
        if memory is not None:
            by_storage[memory.storage].append((memory, node))
    if not by_storage:
        return set()
    return {
        row
        for row, memory in enumerate(map(memory_of, params))
        if memory is not None
        for read, node in by_storage.get(memory.storage, ())
        if read.start < memory.stop and memory.start < read.stop and not _feeds(node, params[row])
    }


def _without_history(node: Any, own: set[int]) -> Iterator[Tensor]:
    """What a node holds that is not known to lead back to its parameter."""
    if hasattr(node, "variable") and id(node.variable) not in own:
        yield node.variable  # it may be a second leaf on a parameter's memory
    for tensor in tensors_saved_by(node):
        if tensor.grad_fn is None and not (id(tensor) in own and _feeds(node, tensor)):
            yield tensor


def _feeds(node: Any, param: Tensor) -> bool:
    """If it does, the parameter's gradient is not complete until the node has run."""
    edges = () if node is None else node.next_functions
    return any(getattr(before, "variable", None) is param for before, _ in edges)
