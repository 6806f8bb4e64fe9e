"""The options of a parameter group: their checks, and their meaning for the kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from .._kernels.contract import AdamSpec

Group = dict[str, Any]


def _require(name: str, value: Any, low: float, high: float, expected: str) -> None:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} has shape {list(value.shape)}: expected one element")
        if not value.is_cpu:  # reading it would stall the device
            return
    try:
        valid = low <= value < high
    except TypeError:
        raise TypeError(f"{name} is {value!r}: expected {expected}") from None
    if not valid:
        raise ValueError(f"{name} is {value!r}: expected {expected}")


def check_options(group: Group) -> None:
    for name in ("lr", "eps", "weight_decay"):
        _require(name, group[name], 0, math.inf, "a finite number, at least 0")
    if len(group["betas"]) != 2:
        raise ValueError(f"betas is {group['betas']!r}: expected two numbers")
    for index, beta in enumerate(group["betas"]):
        _require(f"betas[{index}]", beta, 0, 1, "a number in [0, 1)")
    if group["max_grad_norm"] not in (None, math.inf):
        expected = "a number above 0, inf or None"
        _require("max_grad_norm", group["max_grad_norm"], math.ulp(0), math.inf, expected)
    if group["weight_update"] not in ("master", "stochastic"):
        raise ValueError(
            f"weight_update is {group['weight_update']!r}: expected 'master' or 'stochastic'"
        )
    if group["state_dtype"] not in (None, torch.float32, torch.bfloat16):
        raise ValueError(
            f"state_dtype is {group['state_dtype']!r}: expected None, torch.float32 or "
            "torch.bfloat16 (float16 is too narrow for squared gradients)"
        )
    if not isinstance(group["seed"], int) or not 0 <= group["seed"] < 2**64:
        raise ValueError(f"seed is {group['seed']!r}: expected an integer in [0, 2**64)")
    if group["differentiable"]:
        raise ValueError("differentiable=True is not supported: the fused step has no derivative")


def shared_max_grad_norm(groups: list[Group]) -> float | None:
    limits = {group["max_grad_norm"] for group in groups}
    if len(limits) > 1:
        raise ValueError(
            f"max_grad_norm differs between parameter groups ({limits}): "
            "one norm covers them all, so expected one value"
        )
    return limits.pop() if limits else None


def adam_spec(group: Group) -> AdamSpec:
    decay, decoupled = float(group["weight_decay"]), group["decoupled_weight_decay"]
    random = group["weight_update"] == "stochastic" or group["state_dtype"] is torch.bfloat16
    signed_seed = (group["seed"] + 2**63) % 2**64 - 2**63
    return AdamSpec(
        lr=group["lr"] if isinstance(group["lr"], Tensor) else float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        eps=float(group["eps"]),
        weight_decay=decay if decoupled else 0.0,
        l2=0.0 if decoupled else decay,
        maximize=bool(group["maximize"]),
        seed=signed_seed if random else None,
        mirror_wins=True,
    )
