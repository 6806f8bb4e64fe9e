"""The dtypes that kernels take, and those in which they compute."""

import torch

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)


def working_dtype(stored: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic on values stored as `stored`."""
    return torch.float64 if stored is torch.float64 else torch.float32
