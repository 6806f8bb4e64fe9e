"""Compares one side's result with Paddle's."""

from typing import NamedTuple

import numpy as np


class Tolerance(NamedTuple):
    atol: float
    rtol: float


# The default atol is multiplied by the size of the terms that make up the result, since the
# gradient of a mean over a million rows would hide under any fixed one.
DEFAULT_TOLERANCES = {"float32": Tolerance(1e-6, 2e-5), "float64": Tolerance(2e-15, 1e-13)}


def _differences(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """NaN equals NaN, and is infinitely far from anything else."""
    if np.isfinite(found).all() and np.isfinite(expected).all():
        return np.abs(found - expected.astype(np.float64))
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    gaps = np.abs(found.astype(np.float64) - expected)
    return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))


def largest_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(_differences(found, expected).max(initial=0))


def compare(
    found: np.ndarray, paddle: np.ndarray, limit: Tolerance
) -> tuple[bool, dict[str, float]]:
    """Whether they agree, and the largest errors, relative to the larger of the two values."""
    gaps = _differences(found, paddle)
    magnitude = np.nan_to_num(np.abs(found), nan=0, posinf=0)
    larger = np.fmax(np.fmax(magnitude, np.abs(paddle)), np.finfo(found.dtype).tiny)
    larger = np.minimum(larger, np.finfo(found.dtype).max / 2)
    errors = {"abs": gaps, "rel": gaps / larger, "ulp": gaps / np.spacing(larger)}
    agree = bool((gaps <= limit.atol + limit.rtol * magnitude).all())
    return agree, {kind: float(values.max(initial=0)) for kind, values in errors.items()}
