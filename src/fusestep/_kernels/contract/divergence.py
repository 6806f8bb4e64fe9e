"""The divergence between a student's softmax and a teacher's."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class LogitTransform(NamedTuple):
    """y = softcap * tanh(logit_scale * x / softcap)"""

    logit_scale: float = 1.0
    softcap: float | None = None


class Mixture(NamedTuple):
    """The numbers with which a kernel finds a class's mixed term from one logarithm, of 1 + z.

    Let w be the lesser share of the mixture M. A class is measured in units of its base, which is
    the side with the greater share until M is twice that side. The other side is e = exp(u). So
    M = 1 + z, and the term is w (e u - expm1(u)) - (M log(M) - z). Both parts are of second order,
    and near agreement the first is at least twice the second.

    Farther out, the base is the side with the lesser share, and M = w (1 + z).
    """

    lesser_share: Any
    log_lesser_share: Any
    odds: Any  # the greater share over the lesser
    crossover: Any  # the u at which the base changes sides


class DivergenceSpec(NamedTuple):
    """With S and T the student's and the teacher's softmax(y / temperature), a row's divergence is

        KL(T, S) if beta is 0            KL(S, T) if beta is 1
        beta * KL(T, M) + (1 - beta) * KL(S, M) otherwise, where M = beta * T + (1 - beta) * S

    Its `LossInputs` have the classes last. The target is the teacher's logits, and a row whose
    weight is 0 is ignored; other weights are 1.

    So that nothing cancels when S is close to T, it is summed from terms that are never negative.
    Each is S or T times a function of log(S / T), and that comes from the logits' difference.
    The log ratios of a row share a rounding error, which sum(S - T) measures and removes.

    The student's y has the gradient gradient_scale * (grad_term - S * sum(grad_term)). A class's
    grad_term is S - T if beta is 0, S * log(S / T) if beta is 1, and otherwise S * log(S / M).
    """

    beta: float
    temperature: float = 1.0
    student: LogitTransform = LogitTransform()
    teacher: LogitTransform = LogitTransform()

    @property
    def kind(self) -> str:
        return "forward" if self.beta == 0 else "reverse" if self.beta == 1 else "mixed"

    def mixture(self, working_dtype: torch.dtype) -> Mixture:
        # The kernels' numbers reach -log(share) / share, which must not overflow.
        share = max(min(self.beta, 1 - self.beta), 1024 * torch.finfo(working_dtype).tiny)
        return Mixture(share, math.log(share), (1 - share) / share, math.log1p(1 / share))

    @property
    def curvature(self) -> float:
        """Close to agreement, a row's divergence is this times var(log(S / T)) / 2."""
        return self.beta * (1 - self.beta) or 1.0

    @property
    def gradient_scale(self) -> float:
        return (1 - self.beta or 1.0) / self.temperature


class DivergenceRow(NamedTuple):
    """What forward saves, as the rows of one tensor. `LossOutputs` explains the first four."""

    student_top: Any  # of y
    teacher_top: Any
    student_sumexp_m1: Any
    teacher_sumexp_m1: Any
    shift: Any  # log(1 + student_sumexp_m1) - log(1 + teacher_sumexp_m1)
    grad_term: Any  # its sum
    grad_term_below: Any  # the same without the student's top classes, which a confident row needs


class DivergenceOutputs(NamedTuple):
    """In the working dtype. The first two have the rows' shape, and are 0 in ignored rows."""

    divergence: Tensor
    entropy: Tensor  # of S
    saved: Tensor
