"""Adam and the sum of squares as `contract` states them, a tensor at a time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..contract import MOMENTS, AdamBatch, AdamEntry, AdamSpec, AdamTensors, working_dtype
from ..noise import noise_bits, noise_key
from .packing import decode, encode, join_weight, split_weight
from .sums import sum_all, widest_dtype


class _Unsigned:
    """32-bit unsigned arithmetic, which torch lacks, on int64 tensors or ints."""

    def __init__(self, value: "Tensor | int") -> None:
        self.value = value & 0xFFFFFFFF

    @staticmethod
    def _of(other: "_Unsigned | int") -> "Tensor | int":
        return other.value if isinstance(other, _Unsigned) else other

    def __add__(self, other: "_Unsigned | int") -> "_Unsigned":
        return _Unsigned(self.value + self._of(other))

    def __xor__(self, other: "_Unsigned") -> "_Unsigned":
        return _Unsigned(self.value ^ other.value)

    def __mul__(self, other: int) -> "_Unsigned":
        return _Unsigned(self.value * other)

    def __and__(self, other: int) -> "_Unsigned":
        return _Unsigned(self.value & other)

    def __rshift__(self, other: int) -> "_Unsigned":
        return _Unsigned(self.value >> other)


def _noise(
    weight: Tensor, grad: Tensor, entry: AdamEntry, seed: int | None, t: Tensor
) -> list[Tensor | None]:
    if seed is None:
        return [None] * 3
    order = torch.arange(weight.numel(), device=weight.device) + entry.first_element
    parts: list[Tensor | int] = [seed, seed >> 32, entry.stream, t.long()]
    key = noise_key(*map(_Unsigned, parts))
    element = _Unsigned(order.as_strided(weight.shape, weight.stride()))
    bits = noise_bits(key, element, _Unsigned(grad.float().view(torch.int32).long()))
    return [part.value.int() for part in bits]


def _store(into: Tensor, x: Tensor, skip: Tensor | None, noise: Tensor | None = None) -> None:
    if noise is not None and into.dtype is torch.bfloat16:
        truncated = ((x.float().view(torch.int32) + noise) & -0x10000).view(torch.float32)
        x = torch.where(x.isnan(), x, truncated)
    into.copy_(x if skip is None else torch.where(skip, into, x.to(into.dtype)))


def _load_moment(tensors: AdamTensors, name: str) -> Tensor:
    stored, index = getattr(tensors, name), MOMENTS.index(name)
    if tensors.scales is None:
        return stored
    return decode(stored, tensors.scales[..., index], name)


def _store_moment(
    tensors: AdamTensors, name: str, x: Tensor, skip: Tensor | None, noise: Tensor | None
) -> None:
    if tensors.scales is not None:
        x, scales = encode(x, tensors.scales.ndim - 2, name, noise)
        _store(tensors.scales[..., MOMENTS.index(name)], scales, skip)
    _store(getattr(tensors, name), x, skip, noise)


def _one_less_power(beta: float, t: Tensor) -> Tensor:
    """1 - beta^t, accurate in float32 too."""
    return -(t * (math.log(beta) if beta else -math.inf)).expm1()


def adam(
    batch: AdamBatch,
    spec: AdamSpec,
    grad_factor: Tensor | None,
    skip: Tensor | None,
) -> None:
    dtype, wide = working_dtype(batch.dtypes.weight), widest_dtype(batch.device)
    lr = torch.as_tensor(spec.lr, dtype=wide).to(batch.device).reshape(())
    for tensors, entry in zip(batch.tensors, batch.table.tolist(), strict=True):
        grad = tensors.grad
        t = lr.new_full((), spec.step or 0) if tensors.step is None else tensors.step.to(wide) + 1
        first = _one_less_power(spec.beta1, t) if spec.bias_correction else 1.0
        second = _one_less_power(spec.beta2, t).sqrt() if spec.bias_correction else 1.0

        w = tensors.weight.to(dtype)
        if tensors.low_bits is not None:
            w = join_weight(tensors.weight, tensors.low_bits)
        if tensors.rounded is not None and spec.follow_rounded:
            w = torch.where(
                w.to(tensors.rounded.dtype) == tensors.rounded, w, tensors.rounded.to(dtype)
            )
        g = grad.to(dtype) if grad_factor is None else grad.to(dtype) * grad_factor.to(dtype)
        g = -g if spec.maximize else g
        g = g + spec.l2 * w if spec.l2 else g
        m = spec.beta1 * _load_moment(tensors, "exp_avg").to(dtype) + (1 - spec.beta1) * g
        v = spec.beta2 * _load_moment(tensors, "exp_avg_sq").to(dtype) + (1 - spec.beta2) * g * g
        peak = v
        if tensors.max_exp_avg_sq is not None:
            peak = torch.maximum(v, _load_moment(tensors, "max_exp_avg_sq").to(dtype))
        eps = spec.eps * (1.0 if spec.raw_eps else second)
        decrement = (lr * second / first * m / (peak.sqrt() + eps)).to(dtype)
        if spec.weight_decay:
            # An infinite weight does not decay: subtracting a share of it would give NaN.
            decaying = torch.where(w.isfinite(), w - decrement if spec.decay_after else w, 0)
            decrement = decrement + (lr * spec.weight_decay).to(dtype) * decaying

        w_noise, m_noise, v_noise = _noise(tensors.weight, grad, AdamEntry(*entry), spec.seed, t)
        _store_moment(tensors, "exp_avg", m, skip, m_noise)
        _store_moment(tensors, "exp_avg_sq", v, skip, v_noise)
        if tensors.max_exp_avg_sq is not None:
            _store_moment(tensors, "max_exp_avg_sq", peak, skip, v_noise)
        if spec.write_weight:
            w = w - decrement
            if tensors.low_bits is None:
                _store(tensors.weight, w, skip, w_noise)
            else:
                high, low = split_weight(w)
                _store(tensors.weight, high, skip)
                _store(tensors.low_bits, low, skip)
            if tensors.rounded is not None:
                _store(tensors.rounded, w, skip)
        if spec.write_delta:
            _store(grad, -decrement, skip)
        if tensors.step is not None:
            _store(tensors.step, t, skip)


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    wide = widest_dtype(tensors[0].device)
    total = sum_all(torch.stack([sum_all(tensor.to(wide).square()) for tensor in tensors]))
    plain = torch.empty((), dtype=wide, device=total.device)  # even if the tensors are wrappers
    plain.copy_(total)
    return plain
