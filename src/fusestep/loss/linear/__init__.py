"""The chunk driver: any row loss on the logits of a linear head, without building them whole."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Pickles of 0.1 look for the public function and its module here."""
    if name not in ("LinearCrossEntropyLoss", "linear_cross_entropy"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ... import loss

    return getattr(loss, name)
