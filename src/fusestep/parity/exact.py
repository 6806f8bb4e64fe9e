"""Paddle's CPU semantics in float64 NumPy. It shares no code with the sides that it judges."""

from typing import Any

import numpy as np


def evaluate(
    input: np.ndarray,
    label: np.ndarray,
    weight: np.ndarray | None,
    upstream: np.ndarray,
    options: dict[str, Any],
) -> dict[str, np.ndarray]:
    """The loss (in `upstream`'s shape), the gradient and the softmax, for a valid call."""
    axis = options.get("axis", -1)
    k = options.get("ignore_index", -100)
    epsilon = np.float32(options.get("label_smoothing", 0))
    soft = bool(options.get("soft_label") or epsilon > 0)
    x = input.astype(np.float64)
    w = None if weight is None else weight.astype(np.float64)
    ones = np.ones_like(x.sum(axis, keepdims=True))

    if soft:
        t = label
        if epsilon > 0:
            if label.ndim < x.ndim:
                t = (label[..., None] == np.arange(x.shape[-1])).astype(np.float32)
            t = t * (np.float32(1) - epsilon) + epsilon / np.float32(x.shape[-1])
        t = t.astype(input.dtype).astype(np.float64)
        r = ones if w is None else (t @ w).reshape(ones.shape)
        divisor = (r * (t != k)).sum() if k >= 0 else r.sum()
    else:
        y = label.reshape(ones.shape)
        t = (np.indices(x.shape, sparse=True)[axis] == y) & (y != k)
        r = (ones if w is None else w[np.where(y == k, 0, y)]) * (y != k)
        divisor = ones.sum() if w is None and k < 0 else r.sum()

    if options.get("use_softmax", True):
        s = np.maximum(x - x.max(axis, keepdims=True), -64)
        log_prob = s - np.log(np.exp(s).sum(axis, keepdims=True))
        slope = np.exp(log_prob) - t
    else:
        log_prob = np.log(x)
        slope = -(t / x)
    losses = -r * (t * log_prob).sum(axis, keepdims=True)

    reduction = options.get("reduction", "mean")
    factor = 1 / divisor if reduction == "mean" and divisor != 0 else 1
    loss = losses.reshape(upstream.shape) if reduction == "none" else losses.sum() * factor
    each = upstream.reshape(ones.shape) if reduction == "none" else upstream
    return {"loss": loss, "gradient": each * factor * r * slope, "softmax": np.exp(log_prob)}
