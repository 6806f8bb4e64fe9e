"""Which keys each of the two algorithms takes. A group holds no option that it would ignore."""

from collections.abc import Mapping
from typing import Any

from ..options import Group

ADAMW_DEFAULTS = {
    "betas": (0.9, 0.999),
    "eps": 1e-8,
    "amsgrad": False,
    "maximize": False,
    "differentiable": False,
    "decoupled_weight_decay": True,
}
ADAMW_ONLY = ("betas", "amsgrad")
# An AdamW group may have a "momentum" of its own, which is its beta1. It never inherits Muon's.
MUON_ONLY = (
    "momentum",
    "nesterov",
    "ns_coefficients",
    "ns_steps",
    "adjust_lr_fn",
    "cautious_decay",
    "gemm_dtype",
    "flatten",
    "transposed",
    "parts",
)
# The optimizer's arguments that set a key in every AdamW group.
FOR_ADAMW_GROUPS = {"adamw_betas": "betas", "adamw_eps": "eps"}


def stated_algorithm(group: Mapping[str, Any]) -> str | None:
    """By "algorithm", or by the original Muon's "use_muon"."""
    algorithm = group.get("algorithm")
    if algorithm not in (None, "muon", "adamw"):
        raise ValueError(f"algorithm is {algorithm!r}: expected 'muon' or 'adamw'")
    if "use_muon" not in group:
        return algorithm
    if group["use_muon"] not in (True, False):
        raise ValueError(f"use_muon is {group['use_muon']!r}: expected True or False")
    meant = "muon" if group["use_muon"] else "adamw"
    if algorithm not in (None, meant):
        raise ValueError(f"use_muon is {group['use_muon']}, but algorithm is {algorithm!r}")
    return meant


def _is_on(value: Any) -> bool:
    return value is not None and value is not False


def refuse_muons_arguments(group: Group) -> None:
    """They are read only as a group is added, so in a group they would have no effect."""
    for name, key in FOR_ADAMW_GROUPS.items():
        if name in group:
            raise ValueError(f'{name} is an argument of Muon: an AdamW group takes "{key}"')


def check_muon_keys(group: Group) -> None:
    for key in (*ADAMW_ONLY, "maximize"):
        if _is_on(group.get(key)):
            raise ValueError(f'{key} is for a group whose "algorithm" is "adamw", not for Muon')
    if group.get("differentiable"):
        raise ValueError("differentiable=True is not supported: the fused step has no derivative")
    if not group.get("decoupled_weight_decay", True):
        raise ValueError("decoupled_weight_decay is False, but Muon's decay is always decoupled")


def check_adamw_keys(group: Group) -> None:
    for key in MUON_ONLY:
        if key != "momentum" and _is_on(group.get(key)):
            raise ValueError(f'{key} is for a group whose "algorithm" is "muon", not for AdamW')


def as_adamw_reads_it(group: Group) -> Group:
    """Schedulers that cycle the momentum write one key into every group."""
    if group.get("momentum") is None:
        return group
    return group | {"betas": (group["momentum"], *group["betas"][1:])}


def has_inherited_muons_keys(group: Group) -> bool:
    """As torch leaves a new AdamW group, and as release 0.3 saved them."""
    inherited = set(MUON_ONLY) - {"transposed", "parts"}
    return group["algorithm"] == "adamw" and inherited <= group.keys()


def drop_muons_keys(group: Group) -> None:
    """A momentum that a scheduler cycles is the group's own."""
    for key in MUON_ONLY:
        if key != "momentum" or "max_momentum" not in group:
            group.pop(key, None)
