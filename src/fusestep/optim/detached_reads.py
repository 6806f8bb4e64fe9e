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


def _storage_of(tensor: Tensor) -> int | None:
    local = local_part(tensor)
    if is_wrapper(local) or local.layout is not torch.strided or local.is_nested:
        return None
    return local.untyped_storage().data_ptr()


def memory_of(tensor: Tensor) -> Memory | None:
    storage = _storage_of(tensor)
    return None if storage is None else Memory(storage, *extent(local_part(tensor)))


def rows_read_detached(
    params: Sequence[Tensor], nodes: Iterable[Any], seen_in_forward: Iterable[Memory | None]
) -> set[int]:
    """`seen_in_forward` is what was detached where the graph cannot show it."""
    own = set(map(id, params))
    rows_in = defaultdict(list)
    for row, storage in enumerate(map(_storage_of, params)):
        rows_in[storage].append(row)
    reads: list[tuple[Memory | None, Any]] = [(memory, None) for memory in seen_in_forward]
    for node in nodes:
        for tensor in _without_history(node, own):
            if _storage_of(tensor) in rows_in:
                reads.append((memory_of(tensor), node))
    found = set()
    for read, node in reads:
        if read is None:
            continue
        for row in rows_in.get(read.storage, ()):
            start, stop = extent(local_part(params[row]))
            if read.start < stop and start < read.stop and not _feeds(node, params[row]):
                found.add(row)
    return found


def _without_history(node: Any, own: set[int]) -> Iterator[Tensor]:
    """What a node holds that is not known to lead back to its parameter."""
    if hasattr(node, "variable"):
        if id(node.variable) not in own:
            yield node.variable  # it may be a second leaf on a parameter's memory
        return
    for tensor in tensors_saved_by(node):
        if tensor.grad_fn is None and not (id(tensor) in own and _feeds(node, tensor)):
            yield tensor


def _feeds(node: Any, param: Tensor) -> bool:
    """If it does, the parameter's gradient is not complete until the node has run."""
    edges = () if node is None else node.next_functions
    return any(getattr(before, "variable", None) is param for before, _ in edges)
