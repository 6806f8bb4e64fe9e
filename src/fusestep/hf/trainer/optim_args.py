"""`TrainingArguments.optim_args`, as options of `fusestep.AdamW` or `fusestep.Muon`."""

import re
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
_MODULE_LISTS = ("adamw_modules", "muon_modules")
_MUONS = ("momentum", *_MODULE_LISTS)
KEYS = (*_CHOICES, "seed", "ema_decay", *_MUONS)


def _pairs(text: str | None) -> list[tuple[str, str]]:
    parts = (item.partition("=") for item in (text or "").split(",") if item.strip())
    return [(key.strip(), value.strip().strip("'\"")) for key, _, value in parts]


def asks_for_ours(text: str | None) -> bool:
    """Whether it has a key that no other optimizer would know."""
    ours = ("algorithm", "weight_update", "state_dtype", "step_in_backward", "ema_decay")
    return any(key in (*ours, *_MODULE_LISTS) for key, _ in _pairs(text))


def parse_optim_args(text: str | None) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in _pairs(text):
        if key not in KEYS:
            raise ValueError(f"optim_args has the key {key!r}: expected one of {', '.join(KEYS)}")
        if key in options:
            raise ValueError(f"optim_args has the key {key!r} twice")
        options[key] = _value(key, value)
    for key in _MUONS:
        if key in options and options.get("algorithm") != "muon":
            raise ValueError(f"optim_args has the key {key!r}, which needs algorithm=muon")
    return options


def _value(key: str, text: str) -> Any:
    if key == "seed":
        expected = "a whole number"
        if text.isdecimal():
            return int(text)
    elif key in ("momentum", "ema_decay"):
        expected = "a number in [0, 1), such as 0.95"
        if re.fullmatch(r"0|0?\.\d+", text):
            return float(text)
    elif key in _MODULE_LISTS:
        expected = "names of modules, joined by +"
        names = [name.strip() for name in text.split("+")]
        if all(names):
            return names
    else:
        expected = " or ".join(_CHOICES[key])
        word = text.lower().removeprefix("torch.")
        if word in _CHOICES[key]:
            return _CHOICES[key][word]
    raise ValueError(f"optim_args has {key}={text!r}: expected {expected}")
