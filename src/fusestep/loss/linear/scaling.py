"""Keeps the logits' gradient in float16's range.

Small probabilities would underflow before a loss scale could reach them. So a power of two lifts
the gradient near the top of the range, and is taken out of the GEMMs' float32 results.
"""

import math

import torch
from torch import Tensor

TOP_EXPONENT = 13  # which leaves room for 8 times the bound
WIDEST_EXPONENT = 100


def lift_for(bounds: Tensor, live: Tensor | None) -> Tensor:
    """From a bound for each row, or one for all. A row that is lost anyway is left out."""
    if live is not None:
        bounds = torch.where(live, bounds, 0)
    bounds = bounds.where(bounds < math.inf, 0)
    largest = bounds.max() if bounds.numel() else bounds.sum()
    return (TOP_EXPONENT - largest.log2().ceil().clamp(-WIDEST_EXPONENT, WIDEST_EXPONENT)).exp2()
