"""Checks what both divergences take, and chooses their row loss."""

from typing import Any, NamedTuple

from torch import Tensor

from ..._dtensor import any_dtensor
from ..._kernels.contract import DivergenceSpec, LossSpec
from ..._kernels.transfers import to_device
from ..rows.cross_entropy import CrossEntropy
from ..rows.divergence import Divergence, DivergenceTensors
from ..rows.mixed import Mixed, MixedTopK
from ..rows.top_k_divergence import TopKDivergence
from .arguments import (
    check_floating,
    check_reduction,
    checked_mask,
    checked_mix,
    checked_normalizer,
    tempered,
)
from .class_lists import checked_classes
from .entry_points import DIVERGENCE, MIXED, MIXED_TOP_K, TOP_K_DIVERGENCE
from .stored_teacher import top_k_tensors

IGNORED = -100


class Settings(NamedTuple):
    spec: DivergenceSpec
    reduction: str
    tail: bool
    mix: Any
    return_entropy: bool
    return_terms: bool


def refuse_dtensors(*tensors: Any) -> None:
    if any_dtensor(*tensors):
        raise NotImplementedError(
            "a divergence takes no DTensor but a head: take this rank's rows with .to_local(), "
            "or gather sharded classes with .full_tensor()"
        )


def check_pair(logits: Tensor, teacher: Tensor) -> None:
    check_floating("teacher_input", teacher, logits.device)
    if teacher.ndim != logits.ndim or teacher.shape[:-1] != logits.shape[:-1]:
        raise ValueError(
            f"input has the rows {list(logits.shape[:-1])} and teacher_input "
            f"{list(teacher.shape[:-1])}: expected the same"
        )
    if teacher.shape[-1] != logits.shape[-1]:
        raise ValueError(
            f"the student has {logits.shape[-1]} classes and the teacher {teacher.shape[-1]}: "
            "expected one vocabulary. If the larger is only padded, slice the padding off"
        )


class Distillation:
    """A call's `loss`, its `tensors`, and the `entry_points` that run it."""

    def __init__(
        self,
        logits: Tensor,
        teacher: Any,
        settings: Settings,
        mask: Tensor | None,
        normalizer: float | Tensor | None,
        target: Tensor | None,
        may_be_on_host: bool,
    ) -> None:
        """`teacher` is logits or a `TopK`. Neither side's logits need have values."""
        spec = settings.spec
        reduction = settings.reduction
        check_reduction(reduction)
        mask = checked_mask(mask, logits, may_be_on_host)
        if normalizer is not None:
            normalizer = checked_normalizer(normalizer, reduction, logits)
        self.settings = settings
        self.loss: Any
        self.tensors: Any
        soft_reduction = reduction if target is None else "none"
        is_whole = isinstance(teacher, Tensor)
        if is_whole:
            if not settings.tail:
                raise ValueError("tail is False, but the teacher has every class: expected a TopK")
            self.loss = Divergence(spec, soft_reduction)
            self.tensors = DivergenceTensors(logits, teacher, mask)
            self.entry_points = DIVERGENCE if target is None else MIXED
        else:
            refuse_dtensors(*teacher)
            tail = bool(settings.tail)
            of_student = DivergenceSpec(spec.beta, student=tempered(spec.student, spec.temperature))
            entropy = bool(settings.return_entropy)
            self.loss = TopKDivergence(of_student, soft_reduction, tail, entropy)
            self.tensors = top_k_tensors(logits, teacher.ids, teacher.log_probs, mask, tail)
            self.entry_points = TOP_K_DIVERGENCE if target is None else MIXED_TOP_K
        self.tensors = self.tensors._replace(normalizer=normalizer)

        soft_weight, hard_weight = checked_mix(settings.mix)
        if target is None:
            if settings.return_terms or soft_weight != 1 or hard_weight != 1:
                raise ValueError("mix and return_terms are for hard labels: expected a target")
            return
        target = to_device(checked_classes("target", target, logits, may_be_on_host), logits.device)
        if self.tensors.live is not None:
            target = target.where(to_device(self.tensors.live, logits.device), IGNORED)
        self.tensors = self.tensors._replace(target=target)
        scale, softcap = spec.student
        hard = LossSpec(logits.ndim - 1, "none", IGNORED, logit_scale=scale, softcap=softcap)
        kind = Mixed if is_whole else MixedTopK
        self.loss = kind(self.loss, CrossEntropy(hard), soft_weight, hard_weight, reduction)

    def reduced(self, term: Tensor) -> Tensor:
        """As the loss is."""
        return self.loss.reduce(term, self.tensors).detach()
