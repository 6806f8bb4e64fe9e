"""What a checkpoint holds."""

from dataclasses import dataclass, field

import numpy as np

DEFAULT_RATE = float(np.float32(0.001))


@dataclass
class Group:
    """An optimizer's state. Only the initial rate is saved."""

    step: int = 0
    initial_rate: float = DEFAULT_RATE
    rate: float = DEFAULT_RATE
    moments: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)  # by parameter


@dataclass
class Contents:
    weights: dict[str, np.ndarray]
    trainable: set[str]
    is_nominal: bool  # the weights have names, but no values yet
    groups: dict[str, Group]
    properties: dict[str, int | float | str]
    grads: dict[str, np.ndarray] = field(default_factory=dict)  # a `Module` makes them
