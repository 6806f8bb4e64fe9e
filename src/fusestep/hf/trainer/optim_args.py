"""`TrainingArguments.optim_args`, as options of `fusestep.AdamW` or `fusestep.Muon`."""

from typing import Any

import torch

from ...optim.weights import WEIGHT_UPDATES

_FLAG = {"true": True, "false": False, "1": True, "0": False}
_CHOICES: dict[str, dict[str, Any]] = {
    "algorithm": {name: name for name in ("adamw", "muon")},
    "weight_update": {name: name for name in WEIGHT_UPDATES},
    "state_dtype": {
        "none": None,
        "float32": torch.float32,
        "bfloat16": torch.bfloat16,
        "8bit": "8bit",
    },
    "step_in_backward": _FLAG,
    "amsgrad": _FLAG,
}
KEYS = (*_CHOICES, "seed")


def _pairs(text: str | None) -> list[tuple[str, str]]:
    parts = (item.partition("=") for item in (text or "").split(",") if item.strip())
    return [(key.strip(), value.strip().strip("'\"")) for key, _, value in parts]


def asks_for_ours(text: str | None) -> bool:
    """Whether it has a key that no other optimizer would know."""
    return any(
        key in ("algorithm", "weight_update", "state_dtype", "step_in_backward")
        for key, _ in _pairs(text)
    )


def parse_optim_args(text: str | None) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in _pairs(text):
        if key not in KEYS:
            raise ValueError(f"optim_args has the key {key!r}: expected one of {', '.join(KEYS)}")
        if key in options:
            raise ValueError(f"optim_args has the key {key!r} twice")
        word = value.lower().removeprefix("torch.")
        if word in _CHOICES.get(key, ()):
            options[key] = _CHOICES[key][word]
        elif key == "seed" and value.isdecimal():
            options[key] = int(value)
        else:
            expected = " or ".join(_CHOICES.get(key, ["a whole number"]))
            raise ValueError(f"optim_args has {key}={value!r}: expected {expected}")
    return options
