"""A sharded head beside an ordinary input, as FSDP2 leaves it outside the model's forward."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..._dtensor import any_dtensor, is_dtensor
from ..._torch import fsdp_reduction, not_compiled


def gathered_for(input: Any, *arguments: Any) -> Sequence[Any]:
    """The other arguments of a linear loss. Unless `input` is a DTensor, none of them stays one.

    An ordinary input may be this rank's own batch, or the same on every rank. A whole head whose
    gradient is reduced over the ranks as FSDP2 reduces the others is right in both cases.
    """
    if is_dtensor(input) or not any_dtensor(*_leaves(arguments)):
        return arguments
    return _gathered(arguments)


def _leaves(value: Any) -> list[Any]:
    """A `Head` is a tuple, and so may its weight be."""
    if not isinstance(value, (tuple, list)):
        return [value]
    return [leaf for item in value for leaf in _leaves(item)]


@not_compiled
def _gathered(value: Any) -> Any:
    from torch.distributed.tensor import Partial

    if isinstance(value, (tuple, list)):
        items = map(_gathered, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if not is_dtensor(value):
        return value
    whole = value.full_tensor(grad_placements=[Partial("avg")] * value.device_mesh.ndim)
    if whole.requires_grad:
        # A loop may set the factor after forward, once it has counted the tokens.
        whole.register_hook(partial(_as_fsdp_divides, _parameters_behind(value), value.device_mesh))
    return whole


def _parameters_behind(tensor: Tensor) -> list[Tensor]:
    """The head may be a cast or a slice of a parameter."""
    if tensor.grad_fn is None:
        return [tensor]
    parameters = []
    pending: list[Any] = [tensor.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                parameters.append(node.variable)
    return parameters


def _as_fsdp_divides(parameters: list[Tensor], mesh: Any, grad: Tensor | None) -> Tensor | None:
    """It is about to be averaged over the mesh."""
    reductions = {fsdp_reduction(parameter) for parameter in parameters}
    if any(has_hook for _, has_hook in reductions):
        raise RuntimeError(
            "the head's FSDP2 module has an all-reduce hook, which a loss outside its forward "
            "cannot run: compute the loss inside that forward"
        )
    factors = {factor or mesh.size() for factor, _ in reductions}
    if len(factors) > 1:
        raise RuntimeError(
            f"the head is made of parameters whose gradients FSDP2 divides by {sorted(factors)}: "
            "expected one factor. Give them as a Head in parts, or compute the loss inside forward"
        )
    ratio = mesh.size() / factors.pop()
    return grad if grad is None or ratio == 1 else grad * ratio
