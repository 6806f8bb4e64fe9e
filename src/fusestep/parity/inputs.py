"""Draws valid inputs for a call, including the kinds that expose a wrong port."""

import hashlib
from typing import Any

import numpy as np

from .configs import Call


def generator_for(call: Call, seed: int) -> np.random.Generator:
    """Keyed on the call, so that a line draws the same alone, in any file, and however typed."""
    identity = repr((call.function, call.tensors, sorted(call.options.items()), seed))
    return np.random.default_rng(list(hashlib.sha256(identity.encode()).digest()))


def _option(call: Call, name: str, default: Any) -> Any:
    """A value of the wrong type is for the three sides to refuse, not for this module."""
    value = call.options.get(name, default)
    return value if isinstance(value, int | type(default)) else default


def _in_turn(random: np.random.Generator, choices: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Every choice appears once there is room for all, even in a tiny case."""
    return random.permutation(
        np.resize(random.permutation(choices), np.prod(shape, dtype=int))
    ).reshape(shape)


def _one_a_row(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return tuple(1 if index == axis else size for index, size in enumerate(shape))


def _distribution(random: np.random.Generator, shape: tuple[int, ...], axis: int) -> np.ndarray:
    values = random.uniform(0.01, 1, shape)
    return values / values.sum(axis if axis < len(shape) else None, keepdims=True)


def draw(
    call: Call, random: np.random.Generator, logit_ranges: tuple[float, ...]
) -> dict[str, np.ndarray]:
    shape = call.tensors["input"].shape
    label = call.tensors["label"]
    axis = _option(call, "axis", -1) % max(len(shape), 1)
    smooths = _option(call, "label_smoothing", 0.0) > 0
    if _option(call, "use_softmax", default=True):
        widths = _in_turn(random, logit_ranges, _one_a_row(shape, axis))
        arrays = {"input": random.uniform(-1, 1, shape) * widths}
    else:
        arrays = {"input": _distribution(random, shape, axis)}

    if label.dtype.startswith("float") and (smooths or _option(call, "soft_label", default=False)):
        # Exact zeros, and rows that do not sum to 1: Paddle treats both in its own way.
        totals = _in_turn(random, (1.0, 1.0, 0.5), _one_a_row(label.shape, axis))
        kept = _in_turn(random, (1, 1, 1, 0), label.shape)
        arrays["label"] = _distribution(random, label.shape, axis) * totals * kept
    else:
        classes = shape[-1 if smooths else axis] if shape else 1
        arrays["label"] = random.integers(max(classes, 1), size=label.shape)
        ignored_label = _option(call, "ignore_index", -100)
        if not smooths and abs(ignored_label) < 2**31 and np.prod(label.shape) > 1:
            ignored = _in_turn(random, (True, False, False, False), label.shape)
            arrays["label"] = np.where(ignored, ignored_label, arrays["label"])
    if "weight" in call.tensors:
        arrays["weight"] = random.uniform(0.1, 2, call.tensors["weight"].shape)
    return {name: np.asarray(a).astype(call.tensors[name].dtype) for name, a in arrays.items()}
