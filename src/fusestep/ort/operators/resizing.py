"""Resize and its gradient."""

from typing import Any

import torch
from torch import Tensor

from .registry import Node, Tape, operator, stand_in

_ROUNDINGS = {
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


def _places(rule: str, old: int, new: int, scale: Tensor) -> Tensor:
    """Where along the old axis each new element lies. In float32, whose ties decide the nearest."""
    index = torch.arange(new, dtype=torch.float32)
    if rule == "asymmetric":
        return index / scale
    if rule == "align_corners":
        return index * (old - 1) / max(new - 1, 1)
    if rule == "pytorch_half_pixel" and new == 1:
        return index
    if rule not in ("half_pixel", "pytorch_half_pixel"):
        raise ValueError(f"fusestep has no gradient, and no float64, for a Resize by {rule!r}")
    return (index + 0.5) / scale - 0.5


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return near.where(distance <= 1, a * (((distance - 5) * distance + 8) * distance - 4))


@stand_in("Resize")
def _resize(
    node: Node,
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    axes: Any = None,
) -> Any:
    """One axis at a time, each new element is a weighted sum of up to four old ones."""
    is_plain = keep_aspect_ratio_policy == "stretch" and not (antialias or axes)
    if not (is_plain and x.is_floating_point() and node.opset >= 11):
        raise ValueError(
            f"fusestep has no gradient for this Resize, and cannot run it in {x.dtype}"
        )
    x = x.clone()
    if scales is None or not scales.numel():
        scales = sizes.float() / torch.tensor(x.shape)
    else:
        sizes = (scales * torch.tensor(x.shape)).long()
    for axis, (old, new, scale) in enumerate(zip(x.shape, sizes.tolist(), scales, strict=True)):
        places = _places(coordinate_transformation_mode, old, new, scale)
        if old == new and scale == 1:
            continue
        if mode == "nearest":
            x = x.index_select(axis, _ROUNDINGS[nearest_mode](places).long().clamp(0, old - 1))
            continue
        taps = places.floor() + torch.tensor([-1, 0, 1, 2] if mode == "cubic" else [0, 1])[:, None]
        distances = (taps - places).abs()
        inside = taps.clamp(0, old - 1)
        weights = _cubic(distances, cubic_coeff_a) if mode == "cubic" else 1 - distances
        if exclude_outside:
            weights = weights * (taps == inside)
            weights /= weights.sum(0)
        weights = weights.to(x.dtype).view(-1, new, *[1] * (x.ndim - axis - 1))
        terms = [x.index_select(axis, at) * w for at, w in zip(inside.long(), weights, strict=True)]
        x = sum(terms[1:], terms[0])
    return x


@operator("ResizeGrad")
def _resize_grad(
    node: Node, dY: Tensor, X: Tensor, roi: Any = None, scales: Any = None, **options: Any
) -> Any:
    sizes = torch.tensor(dY.shape)
    return Tape(lambda x: _resize(node, x, roi, scales, sizes, **options), [X]).gradients([dY])
