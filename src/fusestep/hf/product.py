"""Logits as a formula, and the operations that turn one such formula into another."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._torch import version
from ..loss.linear.gemms import default_gemm_dtype


@dataclass(frozen=True)
class Product:
    """z = scale * (hidden @ weight.T + bias); or, if there is a cap, cap * tanh(z)."""

    hidden: Tensor  # has the logits' shape, with features in place of classes
    parts: tuple[Tensor, ...]  # of the weight, side by side
    bias: Tensor | None
    like: Tensor  # empty, with the dtype and device that the model takes the logits to have
    gemm_dtype: torch.dtype | None
    scale: float = 1.0
    cap: float | None = None
    axis: int = -1  # of the classes, counted from the end
    # A `ShardedHead`, if the weight is FSDP's. Its own bias is then not in `bias`.
    sharded: Any = None
    # The weights that it was made from, which are too large to copy, and their versions then.
    sources: tuple[tuple[Tensor, int | None], ...] = ()

    @property
    def classes(self) -> int:
        return self.parts[0].shape[0]

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.hidden.shape)
        sizes[self.axis] = self.classes
        return torch.Size(sizes)

    def require_unchanged(self) -> None:
        if not torch.compiler.is_compiling():
            for weight, seen in self.sources:
                if version(weight) != seen:
                    raise RuntimeError(
                        "the head's weight was changed in place after the head ran, and fusestep "
                        "had deferred the logits: use fusestep.hf.unpatch"
                    )

    def transform(self) -> dict[str, Any]:
        """As the losses spell it."""
        if self.cap is None:
            return {"logit_scale": self.scale, "softcap": None}
        return {"logit_scale": self.scale * self.cap, "softcap": abs(self.cap)}


def scaled(z: Product, factor: Any) -> Product | None:
    if not isinstance(factor, (int, float)) or not 0 < abs(factor) < math.inf:
        return None
    if z.cap is None:
        return replace(z, scale=z.scale * factor)
    return replace(z, cap=z.cap * factor)


def capped(z: Product, cap: float) -> Product | None:
    """cap * tanh(z / cap)"""
    return replace(z, scale=z.scale / cap, cap=cap) if z.cap is None else None


def summed(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    if a is None:
        return b
    return a if b is None else a + b


def _times(tensor: Any, factor: float) -> Any:
    return tensor if tensor is None or factor == 1 else tensor * factor


def _plus(z: Product, other: Any) -> Product | None:
    if z.cap is not None or z.axis != -1:
        return None
    if isinstance(other, Product):
        return _joined(z, other)
    classes = z.classes
    if not isinstance(other, Tensor) or not 0 < other.ndim <= z.hidden.ndim:
        return None
    if other.numel() != classes or other.shape[-1] != classes:
        return None
    if other.is_complex():
        return None
    dtype = torch.promote_types(other.dtype, torch.float32)  # a mask may hold integers
    bias = _times(other.reshape(classes).to(z.hidden.device, dtype), 1 / z.scale)
    return replace(z, bias=summed(z.bias, bias), like=_promoted(z, other))


def _joined(a: Product, b: Product) -> Product | None:
    """A sum of two products is one product with the features of both. That is what LoRA makes."""
    if b.cap is not None or b.axis != -1 or a.shape != b.shape:
        return None
    if a.sharded is not None or b.sharded is not None:
        return None
    hidden = a.hidden
    # A new adapter's weights and gradients are too small for float16, so a wide one stays wide.
    if hidden.dtype is torch.float16 and b.hidden.dtype is not torch.float16:
        if default_gemm_dtype(hidden.dtype, hidden.dtype, hidden.device) is torch.float16:
            return None  # Widening the whole head would make it slower than stock.
        hidden = hidden.to(b.hidden.dtype)
    ratio = b.scale / a.scale
    return replace(
        a,
        hidden=torch.cat([hidden, _times(b.hidden, ratio).to(hidden)], -1),
        parts=a.parts + tuple(part.to(a.hidden.device) for part in b.parts),
        bias=summed(a.bias, _times(b.bias, ratio)),
        like=_promoted(a, b.like),
        sources=a.sources + b.sources,
    )


def _promoted(z: Product, other: Tensor) -> Tensor:
    return z.like.to(torch.promote_types(z.like.dtype, other.dtype))


def _converted(z: Product, operation: Callable[[Tensor], Tensor]) -> Product | None:
    like = operation(z.like)
    return replace(z, like=like) if like.is_floating_point() else None


def _reshaped(z: Product, operation: Callable[[Tensor], Tensor]) -> Product | None:
    result = operation(torch.empty(z.shape, dtype=z.like.dtype, device="meta"))
    if z.axis != -1 or result.shape[-1:] != z.shape[-1:] or result.dtype is not z.like.dtype:
        return None
    return replace(z, hidden=z.hidden.reshape(*result.shape[:-1], z.hidden.shape[-1]))


def _permuted(z: Product, operation: Callable[[Tensor], Tensor]) -> Product:
    sizes = list(range(z.hidden.ndim))  # so that each axis can be told by its size
    moved = list(operation(torch.empty(sizes, device="meta")).shape)
    return replace(z, hidden=operation(z.hidden), axis=moved.index(sizes[z.axis]) - len(sizes))


_INDEX_TYPES = (int, slice, Tensor, type(None), type(Ellipsis))


def _axes_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.ndim
    return int(item is not None and item is not Ellipsis)


def _indexed(z: Product, index: Any) -> Product | None:
    items = index if isinstance(index, tuple) else (index,)
    if z.axis != -1 or any(type(item) not in _INDEX_TYPES for item in items):
        return None
    from_the_end = any(item is Ellipsis for item in items[:-1])
    if not from_the_end and sum(_axes_taken(item) for item in items) < z.hidden.ndim:
        return replace(z, hidden=z.hidden[index])
    classes = items[-1]
    if not isinstance(classes, slice):
        return None
    z = replace(z, hidden=z.hidden[(*items[:-1], slice(None))])
    if classes == slice(None):
        return z
    if z.sharded is not None:
        return None
    parts = tuple(part[classes] for part in z.parts)
    return replace(z, parts=parts, bias=None if z.bias is None else z.bias[classes])


def _divided(z: Product, divisor: Any) -> Product | None:
    return scaled(z, 1 / divisor) if isinstance(divisor, (int, float)) and divisor else None


_WITH_AN_OPERAND = {
    "add": _plus,
    "mul": scaled,
    "div": _divided,
    "truediv": _divided,
    "getitem": _indexed,
}
_OF_THE_LAYOUT = {
    **dict.fromkeys(("contiguous", "clone", "float", "double", "to", "type_as"), _converted),
    **dict.fromkeys(("view", "reshape", "flatten", "squeeze", "unsqueeze"), _reshaped),
    **dict.fromkeys(("transpose", "permute", "movedim", "swapaxes", "mT"), _permuted),
}


def after(
    name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Product | None:
    """What a torch function makes of arguments among which is a product, if that is one too."""
    if name in ("add", "mul") and len(args) == 2 and not isinstance(args[0], Product):
        args = args[::-1]
    if not args or not isinstance(args[0], Product):
        return None
    z = args[0]
    if name in _OF_THE_LAYOUT and not any(isinstance(other, Product) for other in args[1:]):
        return _OF_THE_LAYOUT[name](z, lambda tensor: function(tensor, *args[1:], **kwargs))
    if name in _WITH_AN_OPERAND and len(args) == 2 and not kwargs:
        return _WITH_AN_OPERAND[name](z, args[1])
    return capped(z, 1.0) if name == "tanh" and not kwargs else None
