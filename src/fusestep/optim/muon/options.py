"""The options of a Muon group, and the parameters that it can take."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor

from ..._kernels.contract import FLOAT_DTYPES
from ..._torch import flattened_by_fsdp
from ..options import Group, check_rates, require_number
from .newton_schulz import Iteration, Triple
from .waves import matrix_shape

MOST_STEPS = 99
# The factor of the rate, for a matrix of so many rows and columns.
ADJUSTMENTS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


def check_options(group: Group, *, new: bool) -> None:
    if missing := [name for name in ("momentum", "ns_steps") if name not in group]:
        raise ValueError(f"a group has become 'muon', but lacks {missing}: add it anew")
    check_rates(group, new=new)
    require_number("momentum", group["momentum"], 0, math.inf, "a finite number, at least 0")
    if group["adjust_lr_fn"] not in tuple(ADJUSTMENTS):
        expected = ", ".join(map(repr, ADJUSTMENTS))
        raise ValueError(f"adjust_lr_fn is {group['adjust_lr_fn']!r}: expected one of {expected}")
    for name in ("nesterov", "cautious_decay", "flatten", "transposed"):
        if group.get(name) not in (True, False, None):
            raise ValueError(f"{name} is {group[name]!r}: expected True or False")
    if group["gemm_dtype"] not in (None, *FLOAT_DTYPES):
        raise ValueError(
            f"gemm_dtype is {group['gemm_dtype']!r}: expected None, or torch's float32, float64, "
            "bfloat16 or float16"
        )
    parts = group.get("parts")
    sizes = parts if isinstance(parts, tuple | list) and parts else [parts]
    if parts is not None and not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"parts is {parts!r}: expected a count above 0, or a list of such sizes")
    _steps(group)


def _is_triple(value: Any) -> bool:
    is_three = isinstance(value, tuple | list) and len(value) == 3
    return is_three and all(isinstance(x, Real) and math.isfinite(x) for x in value)


def _steps(group: Group) -> list[Triple]:
    count = group["ns_steps"]
    coefficients = group["ns_coefficients"]
    if not isinstance(count, int) or not 0 <= count <= MOST_STEPS:
        raise ValueError(f"ns_steps is {count!r}: expected a whole number from 0 to {MOST_STEPS}")
    if _is_triple(coefficients):
        return [coefficients] * count
    if not isinstance(coefficients, tuple | list) or not all(map(_is_triple, coefficients)):
        raise ValueError(
            f"ns_coefficients is {coefficients!r}: expected three numbers, or three for each step"
        )
    if len(coefficients) != count:
        raise ValueError(
            f"ns_coefficients has {len(coefficients)} triples: expected ns_steps ({count})"
        )
    return list(coefficients)


def iteration(group: Group) -> Iteration:
    return Iteration(
        steps=_steps(group),
        eps=float(group["eps"]),
        dtype=group["gemm_dtype"],
        scale=ADJUSTMENTS[group["adjust_lr_fn"]],
        transposed=bool(group.get("transposed")),
        parts=group.get("parts") or 1,
    )


def require_unflattened(name: str, param: Tensor) -> None:
    if flattened_by_fsdp(param):
        raise RuntimeError(
            f"{name} is flattened by FullyShardedDataParallel, but Muon needs whole matrices: "
            "use fully_shard"
        )


def check_parameter(group: Group, name: str, param: Tensor) -> None:
    require_unflattened(name, param)
    if param.ndim < 2:
        raise ValueError(
            f"{name} has shape {list(param.shape)}, but Muon takes matrices: put it in a group "
            'with "algorithm": "adamw", as fusestep.muon_groups does'
        )
    if param.ndim > 2 and group["flatten"] is None:
        raise ValueError(
            f'{name} has shape {list(param.shape)}: give its group "flatten": True, for the first '
            "axis against the rest, as in a convolution; or False, for a stack of matrices"
        )
    if param.is_complex():
        raise TypeError(f"{name} has dtype {param.dtype}, but Muon takes real matrices")
    if (parts := group.get("parts")) is not None:
        rows, columns = matrix_shape(param.shape, bool(group["flatten"]))
        outputs = columns if group.get("transposed") else rows
        fits = outputs % parts == 0 if isinstance(parts, int) else outputs == sum(parts)
        if not fits:
            raise ValueError(
                f"{name} has shape {list(param.shape)}, but parts is {parts}: expected a count "
                f"that divides its {outputs} outputs, or sizes that add up to them"
            )
