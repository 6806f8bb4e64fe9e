"""`Logits`: what a model gets from its head while the loss is fused.

It acts as the tensor would, but computes nothing for as long as the result is still a `Product`.
Any other operation gets the real values, so a model can lose the saving, but not its result.
Being no Tensor, it cannot reach a kernel without its values, and torch.compile can trace it.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from .._torch import in_autograd_function
from .product import Product, after


class Recorder:
    """The `Logits` of one forward."""

    def __init__(self, follows_values: bool) -> None:
        self.follows_values = follows_values  # to the loss, once they are real
        self.with_grad = torch.is_grad_enabled()
        self.pending: list[Logits] = []
        self.computing = False
        self.needed_by: str | None = None  # the first operation that needed values

    def cross_entropy(self, logits: "Logits", target: Tensor, **options: Any) -> Tensor:
        raise NotImplementedError

    def defer(self, product: Product | None, compute: Callable[[], Tensor]) -> "Logits":
        self.pending.append(Logits(self, product, compute, None))
        return self.pending[-1]

    def follow(self, value: Any) -> Any:
        if self.follows_values and isinstance(value, Tensor) and value.ndim > 1:
            return Logits(self, None, None, value) if value.is_floating_point() else value
        return value

    def compute_pending(self, needed_by: str) -> None:
        """All of them, and in order, since what comes next may change one of them in place."""
        pending, self.pending = self.pending, []
        if any(logits.product is not None for logits in pending):
            self.needed_by = self.needed_by or needed_by
        for logits in pending:
            logits.values()


class Logits:
    def __init__(self, recorder: Recorder, product: Any, compute: Any, value: Any) -> None:
        self.recorder = recorder
        self.product: Product | None = product
        self.compute: Callable[[], Tensor] | None = compute
        self.value: Tensor = value
        self.before_log_softmax: Logits | None = None

    def values(self) -> Tensor:
        if self.compute is not None:
            recorder, outer = self.recorder, self.recorder.computing
            recorder.computing = True
            with torch.set_grad_enabled(recorder.with_grad):
                self.value = self.compute()
            recorder.computing, self.product, self.compute = outer, None, None
        return self.value

    def _outline(self) -> Tensor:
        """A tensor of the same shape, dtype and device."""
        if self.product is not None:
            return self.product.like.new_empty(()).expand(self.product.shape)
        if self.compute is not None:
            self.recorder.compute_pending("log_softmax")
        return self.values()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        return _apply(function.__name__, function, tuple(args), kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "size", "ndim", "dim", "numel", "dtype", "device", "is_cuda"):
            return getattr(self._outline(), name)
        if name == "is_contiguous" and self.product is not None:
            return lambda: self.product is not None and self.product.hidden.is_contiguous()
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        if not callable(getattr(Tensor, name)):
            return _apply(name, lambda tensor: getattr(tensor, name), (self,), {})

        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            return getattr(tensor, name)(*args, **kwargs)

        return lambda *args, **kwargs: _apply(name, method, (self, *args), kwargs)

    def __len__(self) -> int:
        return len(self._outline())

    def __iadd__(self, other: Any) -> Any:
        alone = len(self.recorder.pending) == 1 and self.product is not None
        if alone and isinstance(other, Tensor):  # so there is no view that should change too
            before = Logits(self.recorder, self.product, self.compute, None)
            if product := after("add", operator.add, (self.product, other), {}):
                self.product, self.compute = product, lambda: before.values().add_(other)
                return self
        return _apply("add_", operator.iadd, (self, other), {})


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def function(*args: Any) -> Any:  # torch 2.10 cannot keep the builtin across a graph break
        return getattr(operator, name)(*args)

    return lambda *args: _apply(name, function, args[::-1] if reflected else args, {})


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    setattr(Logits, f"__{_name}__", _operator(_name))
    setattr(Logits, f"__r{_name}__", _operator(_name, reflected=True))
for _name in ("isub", "imul", "itruediv", "neg", "abs", "getitem", "setitem"):
    setattr(Logits, f"__{_name}__", _operator(_name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Logits, f"__{_name}__", _operator(_name))


def replaced(value: Any, change: Callable[[Logits], Any]) -> Any:
    """`value` with each `Logits` in it changed. A container that holds none stays the same one."""
    if isinstance(value, Logits):
        return change(value)
    if not _found_in(value):
        return value
    if isinstance(value, dict):
        items = {key: replaced(item, change) for key, item in value.items()}
        return type(value)(**items) if isinstance(value, ModelOutput) else type(value)(items)
    parts = [replaced(item, change) for item in value]
    return type(value)(*parts) if hasattr(type(value), "_fields") else type(value)(parts)


def _found_in(value: Any) -> list[Logits]:
    if isinstance(value, (tuple, list, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [logits for item in items for logits in _found_in(item)]
    return [value] if isinstance(value, Logits) else []


def _apply(name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operands = _found_in((args, kwargs))
    recorder = operands[0].recorder

    def compute() -> Any:
        return function(*replaced(args, Logits.values), **replaced(kwargs, Logits.values))

    if torch.is_grad_enabled() == recorder.with_grad:
        if name in _LOSSES and len(operands) == 1 and args and args[0] is operands[0]:
            if (result := _LOSSES[name](compute, *args, **kwargs)) is not None:
                return result
        elif not _found_in(kwargs) and all(logits.product is not None for logits in operands):
            products = replaced(args, lambda logits: logits.product)
            if (product := after(name, function, products, kwargs)) is not None:
                return recorder.defer(product, compute)
    elif recorder.with_grad and in_autograd_function():  # it would pass no gradient on
        raise RuntimeError("fusestep's deferred logits cannot enter a custom autograd function")
    recorder.compute_pending(name)
    return recorder.follow(compute())


def _cross_entropy(
    compute: Any,
    logits: Logits,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    if size_average is not None or reduce is not None or target.is_floating_point():
        return None
    return logits.recorder.cross_entropy(
        logits.movedim(1, -1) if logits.ndim > 2 else logits,
        target,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


def _log_softmax(compute: Any, logits: Logits, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Along the axis on which `nll_loss` will look for the classes."""
    if dim not in (1, 1 - logits.ndim):
        return None
    result = logits.recorder.defer(None, compute)
    result.before_log_softmax = logits
    return result


def _nll_loss(compute: Any, log_probs: Logits, *args: Any, **kwargs: Any) -> Tensor | None:
    if log_probs.compute is None or log_probs.before_log_softmax is None:
        return None
    return _cross_entropy(compute, log_probs.before_log_softmax, *args, **kwargs)


_LOSSES: dict[str, Callable[..., Any]] = {
    "cross_entropy": _cross_entropy,
    "log_softmax": _log_softmax,
    "nll_loss": _nll_loss,
}
