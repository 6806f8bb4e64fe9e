"""The functions that run each row loss under autograd, on logits and on linear heads."""

from typing import Any

from torch import Tensor

from ..autograd.function import with_autograd
from ..linear.chunked import Chunked, chunked
from ..linear.driver import Options
from ..linear.operands import LinearTensors
from ..rows.base import RowLoss
from ..rows.cross_entropy import CrossEntropy
from ..rows.divergence import Divergence
from ..rows.mixed import Mixed, MixedTopK
from ..rows.scores import TokenScores
from ..rows.supported import Supported
from ..rows.top_k import TopClasses
from ..rows.top_k_divergence import TopKDivergence


class EntryPoints:
    """For a kind of `RowLoss`. It registers the ops `fusestep::<name>` and `linear_<name>`."""

    def __init__(self, name: str, kind: Any) -> None:
        self.on_logits = with_autograd(name, kind)
        self._in_chunks = with_autograd(f"linear_{name}", Chunked[kind])

    def on_heads(
        self, loss: RowLoss, tensors: LinearTensors, options: Options, upstream: str = "rows"
    ) -> list[Tensor]:
        """`upstream` is the gradient that an unreduced loss expects: see `what_to_keep`."""
        return self._in_chunks(*chunked(loss, tensors, options, upstream))


CROSS_ENTROPY = EntryPoints("cross_entropy", CrossEntropy)
SCORES = EntryPoints("log_probs", TokenScores)
SUPPORTED_SCORES = EntryPoints("supported_log_probs", Supported)
DIVERGENCE = EntryPoints("divergence", Divergence)
MIXED = EntryPoints("mixed_divergence", Mixed)
MIXED_TOP_K = EntryPoints("mixed_top_k_divergence", MixedTopK)
TOP_K = EntryPoints("top_k", TopClasses)
TOP_K_DIVERGENCE = EntryPoints("top_k_divergence", TopKDivergence)
