"""Checks of a parameter group's options."""

import itertools
import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._kernels.transfers import refuse_host_read_in_capture

Group = dict[str, Any]
# A schedule that runs past its end leaves a rate a little below 0, and torch steps with it.
LOWEST_SCHEDULED = math.nextafter(-1, 0)
# A checkpoint holds these only if they are set. torch.distributed.checkpoint would otherwise ask
# for them in the checkpoints that have none.
SAVED_IF_SET = ("ema_decay", "skip_above")
_own_seeds = itertools.count(2**62)  # far from those that people type


def require_number(name: str, value: Any, low: float, high: float, expected: str) -> None:
    """In [low, high)."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} has shape {list(value.shape)}: expected one element")
        if name != "lr":
            refuse_host_read_in_capture(name, value)
        elif value.is_cpu:  # The kernels read only a rate that is on their device.
            refuse_host_read_in_capture(name, value, "put it on the parameters' device")
        else:  # The host reads every other option anyway.
            return
    try:
        valid = low <= value < high
    except TypeError:
        raise TypeError(f"{name} is {value!r}: expected {expected}") from None
    if not valid:
        raise ValueError(f"{name} is {value!r}: expected {expected}")


def check_rates(group: Group, *, new: bool) -> None:
    """Those of a `new` group have met no scheduler."""
    scheduled = 0 if new else LOWEST_SCHEDULED
    for name, lowest in (("lr", scheduled), ("weight_decay", scheduled), ("eps", 0)):
        require_number(name, group[name], lowest, math.inf, "a finite number, at least 0")


class NormLimits(NamedTuple):
    """The options that go by the norm of all the gradients."""

    max_grad_norm: float | None
    skip_above: float | None

    def names(self) -> list[str]:
        """Of those that are set."""
        return [name for name, limit in self._asdict().items() if limit is not None]


def norm_limits(groups: list[Group]) -> NormLimits:
    return NormLimits._make(_shared_limit(groups, name) for name in NormLimits._fields)


def _shared_limit(groups: list[Group], name: str) -> float | None:
    limits = {group.get(name) for group in groups}
    for limit in limits - {None, math.inf}:
        require_number(name, limit, math.ulp(0), math.inf, "a number above 0, inf or None")
    if len(limits) > 1:
        raise ValueError(
            f"{name} differs between parameter groups ({limits}): "
            "one norm covers them all, so expected one value"
        )
    return limits.pop() if limits else None


def next_own_seed() -> int:
    return next(_own_seeds)


def check_seed(seed: Any) -> None:
    if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**64):
        raise ValueError(f"seed is {seed!r}: expected an integer in [0, 2**64), or None")


def signed_seed(seed: int) -> int:
    """The same 64 bits as an int64, which is what a kernel takes."""
    return (seed + 2**63) % 2**64 - 2**63


def plain_options(group: Group) -> Group:
    """A copy in Python's own types, which `torch.load(weights_only=True)` reads."""
    return {key: value if key == "params" else _plain(value) for key, value in group.items()}


def saved_options(group: Group) -> Group:
    options = plain_options(group).items()
    return {key: value for key, value in options if value is not None or key not in SAVED_IF_SET}


def _plain(value: Any) -> Any:
    """Configuration libraries and NumPy have their own numbers, strings and containers."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, str):
        return str.__str__(value)  # `str` would give the name of an enumeration's member
    if isinstance(value, Integral):
        return value if isinstance(value, bool) else int(value)
    if isinstance(value, Real | Decimal):
        return float(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    return value
