"""Checks an Adam update's tensors once, and runs it for as long as they stay as they were."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import backend_for
from .contract import FLOAT_DTYPES, AdamSlot, AdamSpec
from .memory import is_dense, may_overlap, require_disjoint, require_memory, same_order
from .tensor_list import AdamBatch, AdamDtypes, Located

_ELEMENTWISE = ("weight", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "mirror")


def _elementwise(slot: AdamSlot) -> Iterator[tuple[str, Tensor]]:
    return ((name, t) for name in _ELEMENTWISE if (t := getattr(slot, name)) is not None)


def _check(name: str, tensor: Tensor, like: Tensor) -> None:
    require_memory(name, tensor)
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}: expected float32, float64, bfloat16 or float16"
        )
    if tensor.shape != like.shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}: expected {list(like.shape)}")
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}: expected {like.device}")


def _laid_out_as(model: Tensor, tensor: Tensor) -> Tensor:
    if same_order(model, tensor) and not tensor.is_neg():
        return tensor
    return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)


class AdamPlan:
    """Raises, having written nothing, unless the update is safe. Run it under `no_grad`."""

    def __init__(
        self,
        slots: Sequence[AdamSlot],
        grads: Sequence[Tensor],
        names: Sequence[dict[str, str]],
        writes_grads: bool = False,
    ) -> None:
        """`names` has, for each slot, what errors should call its fields and its "grad"."""
        written: list[tuple[str, Tensor]] = []
        batches: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        self._staged: list[int] = []  # slots whose layout the kernels cannot take as it is
        for index, (slot, grad, name) in enumerate(zip(slots, grads, names, strict=True)):
            state = dict(_elementwise(slot))
            tensors = {**state, "grad": grad}
            for field, tensor in tensors.items():
                _check(name[field], tensor, slot.weight)
            written += [(name[f], t) for f, t in (tensors if writes_grads else state).items()]
            if slot.step is not None:
                require_memory(name["step"], slot.step)
                written.append((name["step"], slot.step))
            if is_dense(slot.weight) and all(
                same_order(slot.weight, t) and not t.is_neg() for t in tensors.values()
            ):
                batches[slot.weight.device, AdamDtypes.of(slot, grad)].append(index)
            else:
                self._staged.append(index)
        for label, tensor in written:
            if may_overlap(tensor):
                raise ValueError(
                    f"{label} has elements that share memory (strides {tensor.stride()}), "
                    "so it cannot be updated in place: clone it first"
                )
            if tensor.is_inference() and not torch.is_inference_mode_enabled():
                raise RuntimeError(f"{label} was made in inference mode: it cannot be updated")
        require_disjoint(written)

        self._slots = slots
        self._batches = [
            (indices, AdamBatch([slots[i] for i in indices], dtypes))
            for (_, dtypes), indices in batches.items()
        ]
        self.written = [tensor for _, tensor in written]

    def run(
        self,
        grads: Located,
        spec: AdamSpec,
        grad_factor: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> None:
        def launch(batch: AdamBatch, its_grads: Located) -> None:
            factor, flag = (None if t is None else t.to(batch.device) for t in (grad_factor, skip))
            backend_for(batch.device).adam(batch, its_grads, spec, factor, flag)

        # First, while the tensors' records are still in cache from the checks.
        torch.autograd.graph.increment_version(self.written)
        for indices, batch in self._batches:
            launch(batch, grads.take(indices))
        for index in self._staged:
            slot, grad = self._slots[index], grads.tensors[index]
            model = slot.weight if is_dense(slot.weight) else slot.weight.contiguous()
            copies: dict[str, Any] = {f: _laid_out_as(model, t) for f, t in _elementwise(slot)}
            staged_grad = _laid_out_as(model, grad)
            batch = AdamBatch([slot._replace(**copies)], AdamDtypes.of(slot, grad))
            launch(batch, Located.of([staged_grad]))
            for field, tensor in _elementwise(slot):
                if copies[field] is not tensor:
                    tensor.copy_(copies[field])
            if spec.write_delta and staged_grad is not grad:
                grad.copy_(staged_grad)


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """Over checked tensors of any layout, dtypes and devices; on the first one's device."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        kinds[tensor.device, tensor.dtype].append(
            tensor if is_dense(tensor) else tensor.contiguous()
        )
    first, *others = (
        backend_for(device).sum_of_squares(kind) for (device, _), kind in kinds.items()
    )
    return sum((other.to(first.device) for other in others), first)
