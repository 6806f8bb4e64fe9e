"""What the autograd graph shows about a backward pass, before it runs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._torch import saved_factor

# The operations that carry a loss scale from `GradScaler.scale` to the loss that is differentiated.
_ARITHMETIC = ("Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sum", "Nansum", "Mean", "Dot", "Where")
_COPIES = ("Clone", "ToCopy", "Stack", "Cat", "Index", "torch::autograd::Copy")
_VIEWS = ("Alias", "View", "UnsafeView", "Squeeze", "Unsqueeze", "Expand", "Select", "Slice")
_LINEAR_OPERATIONS = frozenset((*_ARITHMETIC, *_COPIES, *_VIEWS))


def roots_of(losses: Any) -> list[Any]:
    """`losses` is the first argument of `backward`: a tensor or a gradient edge, or several."""
    several = isinstance(losses, list | tuple) and not hasattr(losses, "node")
    return [
        loss.grad_fn if isinstance(loss, Tensor) else loss.node
        for loss in (losses if several else [losses])
    ]


def _operation(node: Any) -> str:
    return node.name().partition("Backward")[0]


def nodes_before(roots: list[Any], enter: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    """The roots and what they came from, as far as the nodes that `enter` accepts."""
    waiting = list(roots)
    seen = {None}
    while waiting:
        node = waiting.pop()
        if node not in seen and enter(node):
            seen.add(node)
            waiting.extend(before for before, _ in node.next_functions)
            yield node


def may_be_scaled(roots: list[Any]) -> bool:
    """Whether the loss was multiplied as a `GradScaler` does it: by one constant float32 tensor."""
    for node in nodes_before(roots, lambda node: _operation(node) in _LINEAR_OPERATIONS):
        if node.name() == "MulBackward0" and node.next_functions[1][0] is None:
            factor = saved_factor(node)
            if factor is None or (factor.ndim == 0 and factor.dtype is torch.float32):
                return True
    return False


def has_reentrant_checkpoint(nodes: Iterable[Any]) -> bool:
    """Its parameters are not in the graph yet, and may each get any number of gradients."""
    return any("Checkpoint" in node.name() for node in nodes)


def gathered_leaves(nodes: Iterable[Any]) -> Iterator[Tensor]:
    """The DTensors that were gathered outside FSDP2's forward, as a linear loss does its head."""
    for node in nodes:
        if _operation(node) == "Redistribute":
            # The parameter may have been cast or sliced first, but nothing else feeds into it.
            while len(node.next_functions) == 1:
                node = node.next_functions[0][0]
            if hasattr(node, "variable"):
                yield node.variable
