"""Any row loss on the logits of a linear head, without building them whole.

chunked      the loss as autograd sees it: what forward keeps, and what backward makes of that
plan         every choice, from shapes and options
driver       one pass over the chunks, which follows a plan
projection   a head's GEMMs and their memory
"""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """Pickles of 0.1 look for the public function and its module here."""
    if name not in ("LinearCrossEntropyLoss", "linear_cross_entropy"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("fusestep"), name)
