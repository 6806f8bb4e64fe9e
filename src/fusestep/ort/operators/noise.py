"""Operators that draw noise. They use torch's generator, so `torch.manual_seed` fixes them."""

from typing import Any

import torch
from torch import Tensor

from .registry import ONNX, TORCH_DTYPES, Node, operator


def _generator(node: Node, seed: float | None) -> torch.Generator | None:
    """A node with a seed has its own, from which each run draws the next values."""
    if seed is not None and node.generator is None:
        node.generator = torch.Generator().manual_seed(hash(seed))
    return node.generator


def _noise(name: str, fill: str, **defaults: float) -> None:
    """`defaults` are the attributes that are the arguments of torch's method."""

    @operator(name, ONNX, like=None)
    def anew(node: Node, *, shape: Any, dtype: Any = 1, seed: Any = None, **given: float) -> Any:
        dtype = TORCH_DTYPES.get(dtype, dtype)
        wide = torch.empty(shape, dtype=torch.promote_types(dtype, torch.float32))
        getattr(wide, fill)(*(defaults | given).values(), generator=_generator(node, seed))
        return wide.to(dtype)

    @operator(f"{name}Like", ONNX, like=None)
    def like(node: Node, x: Tensor, *, dtype: Any = None, **others: Any) -> Any:
        return anew(node, shape=x.shape, dtype=dtype or x.dtype, **others)


_noise("RandomNormal", "normal_", mean=0.0, scale=1.0)
_noise("RandomUniform", "uniform_", low=0.0, high=1.0)


@operator("Bernoulli", ONNX, like=None)
def _bernoulli(node: Node, p: Tensor, *, dtype: int = 0, seed: Any = None) -> Any:
    return torch.bernoulli(p, generator=_generator(node, seed)).to(TORCH_DTYPES.get(dtype, p.dtype))


@operator("Multinomial", ONNX)
def _multinomial(
    node: Node, logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: Any = None
) -> Any:
    drawn = torch.multinomial(
        logits.softmax(-1), sample_size, replacement=True, generator=_generator(node, seed)
    )
    return drawn.to(TORCH_DTYPES[dtype])


def _share(ratio: Any) -> float:
    return 0.5 if ratio is None else ratio.item()


@operator("Dropout", ONNX)
def _dropout(node: Node, x: Tensor, *others: Any, **attributes: Any) -> Any:
    """Before opset 12 it has no `training_mode`, and ONNX Runtime drops nothing."""
    ratio, training_mode, *_ = (*others, None, None)  # both are optional
    if training_mode is None or not training_mode.item():
        dtype = torch.bool if node.opset >= 10 else x.dtype
        return x.clone(), torch.ones_like(x, dtype=dtype) if node.wants(1) else None
    mask = torch.rand(x.shape, generator=_generator(node, attributes.get("seed"))) >= _share(ratio)
    return (x * mask).div_(1 - _share(ratio)), mask


@operator("DropoutGrad")
def _dropout_grad(
    node: Node,
    dy: Tensor,
    mask: Tensor,
    ratio: Any = None,
    training_mode: Any = None,
    **unused: Any,
) -> Any:
    is_off = training_mode is not None and not training_mode.item()
    return dy.clone() if is_off else (dy * mask).div_(1 - _share(ratio))
