"""The functions that run each row loss under autograd, on logits and on linear heads."""

from typing import Any, NamedTuple

from .autograd import Run, with_autograd
from .linear.driver import Chunked
from .rows.cross_entropy import CrossEntropy
from .rows.divergence import Divergence
from .rows.gathered import Gathered
from .rows.scores import TokenScores
from .rows.tempered import TemperedScores
from .rows.top_k import TopClasses, TopKDivergence

_HEAD = ("hidden", "head", "bias")


class EntryPoints(NamedTuple):
    on_logits: Run  # takes the row loss
    on_heads: Run  # takes it inside a `Chunked`


def register(name: str, kind: Any) -> EntryPoints:
    """For a kind of `RowLoss`. It registers the ops `fusestep::<name>` and `linear_<name>`."""
    logits, others = kind.tensor_names[: kind.heads], kind.tensor_names[kind.heads :]
    operands = [f"{owner}_{operand}" for owner in logits for operand in _HEAD]
    return EntryPoints(
        with_autograd(name, kind, kind.tensor_names),
        with_autograd(f"linear_{name}", Chunked[kind], (*operands, *others)),
    )


CROSS_ENTROPY = register("cross_entropy", CrossEntropy)
SCORES = register("log_probs", TokenScores)
DIVERGENCE = register("divergence", Divergence)
TEMPERED_SCORES = register("tempered_log_probs", TemperedScores)
GATHERED = register("gathered_logits", Gathered)
TOP_K = register("top_k", TopClasses)
TOP_K_DIVERGENCE = register("top_k_divergence", TopKDivergence)
