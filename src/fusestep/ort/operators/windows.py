"""Convolution and pooling, and their gradients."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import ONNX, Node, Tape, operator, stand_in

aten = torch.ops.aten


class _Window(NamedTuple):
    """How a kernel slides over its input. Each list has an entry for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]
    overhang: list[int]  # the further padding that `ceil_mode` amounts to

    @property
    def is_even(self) -> bool:
        return self.before == self.after and not any(self.overhang)

    def padded(self, x: Tensor, value: float = 0, beyond: float | None = None) -> Tensor:
        x = F.pad(x, _last_axis_first(self.before, self.after), value=value)
        overhang = _last_axis_first([0] * len(self.kernel), self.overhang)
        return F.pad(x, overhang, value=value if beyond is None else beyond) if any(overhang) else x


def _last_axis_first(before: list[int], after: list[int]) -> list[int]:
    return [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair]


def _window(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> _Window:
    rank = len(sizes)
    window = _Window([*kernel_shape], strides or [1] * rank, dilations or [1] * rank, [], [], [])
    for axis, (size, stride) in enumerate(zip(sizes, window.strides, strict=True)):
        reach = (kernel_shape[axis] - 1) * window.dilations[axis] + 1
        before, after = pads[axis::rank] if pads and auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):
            total = max(0, (size - 1) // stride * stride + reach - size)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        last_start = size + before + after - reach
        overhang = -last_start % stride if ceil_mode else 0
        window.before.append(before)
        window.after.append(after)
        window.overhang.append(overhang if last_start + overhang < size + before else 0)
    return window


def _convolution(x: Tensor, w: Tensor, group: int, attributes: Any) -> tuple[Tensor, _Window, Any]:
    """The input, its window, and the arguments that torch's forward and backward share."""
    window = _window(x.shape[2:], **{"kernel_shape": w.shape[2:], **attributes})
    none = [0] * (x.ndim - 2)
    x, padding = (x, window.before) if window.is_even else (window.padded(x), none)
    return x, window, (window.strides, padding, window.dilations, False, none, group)


@stand_in("Conv")
def _conv(node: Node, x: Tensor, w: Tensor, b: Any = None, *, group: int = 1, **rest: Any) -> Any:
    x, _, arguments = _convolution(x, w, group, rest)
    return torch.convolution(x, w, b, *arguments)


@operator("ConvGrad")
def _conv_grad(node: Node, dY: Tensor, X: Tensor, W: Tensor, *, group: int = 1, **rest: Any) -> Any:
    x, window, arguments = _convolution(X, W, group, rest)
    wanted = [node.wants(output) for output in range(3)]
    dX, dW, dB = aten.convolution_backward(dY, x, W, [len(W)], *arguments, wanted)
    if wanted[0] and not window.is_even:
        dX = F.pad(dX, [-n for n in _last_axis_first(window.before, window.after)])
    return dX, dW, dB


@stand_in("ConvTranspose")
def _conv_transpose(
    node: Node,
    x: Tensor,
    w: Tensor,
    b: Any = None,
    *,
    group: int = 1,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    auto_pad: str = "NOTSET",
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    kernel_shape: list[int] | None = None,
) -> Any:
    """Its padding crops the whole result, and may differ between an axis's two ends."""
    rank = x.ndim - 2
    strides = strides or [1] * rank
    zeros = [0] * rank
    whole = torch.convolution(
        x,
        w,
        bias=None,
        stride=strides,
        padding=zeros,
        dilation=dilations or [1] * rank,
        transposed=True,
        output_padding=zeros,
        groups=group,
    )
    before, after = [], []
    for axis, extra in enumerate(output_padding or zeros):
        first, last = pads[axis::rank] if pads and auto_pad == "NOTSET" else (0, 0)
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis - rank] if output_shape else x.shape[2 + axis] * strides[axis]
            total = whole.shape[2 + axis] + extra - size
            total = total if output_shape else max(0, total)
            first = max(0, total + (auto_pad != "SAME_UPPER")) // 2
            last = total - first
        before.append(-first)
        after.append(extra - last)
    y = F.pad(whole, _last_axis_first(before, after))
    return y if b is None else y + b.view(-1, *[1] * rank)


@operator("ConvTransposeGrad")
def _conv_transpose_grad(node: Node, dY: Tensor, X: Tensor, W: Tensor, **rest: Any) -> Any:
    dX, dW = Tape(lambda x, w: _conv_transpose(node, x, w, **rest), [X, W]).gradients([dY])
    return dX, dW, dY.sum([0, *range(2, dY.ndim)])


# The pooling gradients also get the input of their forward node: see `links.py`.


@operator("MaxPoolGrad", ONNX)
def _max_pool_grad(node: Node, dY: Tensor, indices: Tensor, X: Tensor, **unused: Any) -> Any:
    return dY.new_zeros(X.numel()).scatter_add_(0, indices.flatten(), dY.flatten()).view(X.shape)


@stand_in("AveragePool")
def _average_pool(node: Node, x: Tensor, *, count_include_pad: int = 0, **rest: Any) -> Any:
    window = _window(x.shape[2:], **rest)

    def means(source: Tensor) -> Tensor:
        if max(window.dilations) == 1:
            return getattr(F, f"avg_pool{x.ndim - 2}d")(source, window.kernel, window.strides)
        channels = source.shape[1]
        convolve = getattr(F, f"conv{x.ndim - 2}d")
        box = x.new_full((channels, 1, *window.kernel), 1 / math.prod(window.kernel))
        return convolve(source, box, None, window.strides, 0, window.dilations, channels)

    if not any(window.before + window.after + window.overhang):
        return means(x)
    counted = window.padded(x.new_ones(1, 1, *x.shape[2:]), count_include_pad, beyond=0)
    return means(window.padded(x)) / means(counted)


@operator("AveragePoolGrad", ONNX)
def _average_pool_grad(node: Node, dY: Tensor, X: Tensor, **rest: Any) -> Any:
    return Tape(lambda x: _average_pool(node, x, **rest), [X]).gradients([dY])
