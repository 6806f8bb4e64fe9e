"""`Logits`: what comes of a model's head while the loss is fused.

It acts as the tensor would, but computes nothing for as long as the result is still a `Product`.
Any other operation gets the real values, so a model can lose the saving, but not its result.
It works on copies of what a model could change in the meantime, and checks the head's weight.
"""

import gc
import operator
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers.utils import ModelOutput

from .._torch import compile_only_inlined, in_autograd_function, saved_tensor_hooks
from .logits_tensor import LogitsTensor
from .product import Product, after

_SIZES = ("shape", "size", "ndim", "dim", "numel")
_OUTLINE = (*_SIZES, "dtype", "is_floating_point", "device", "is_cuda", "is_cpu", "layout")
_WATCH_A_GRADIENT = ("register_hook", "retain_grad", "grad", "backward")


class Recorder:
    """The `Logits` of one forward."""

    def __init__(self, follows_values: bool, as_tensors: bool = True) -> None:
        self.follows_values = follows_values  # to the loss, once they are real
        self.as_tensors = as_tensors  # see `for_the_model`
        self.with_grad = torch.is_grad_enabled()
        self.hooks = None if is_compiling() else saved_tensor_hooks()
        self.in_function = not is_compiling() and in_autograd_function()
        self.pending: list[Logits] = []
        self.handed_out: list[weakref.ref[LogitsTensor]] = []
        self.computing = self.fused_a_loss = self.is_over = False
        self.needed_by: str | None = None  # the first operation that needed values

    def cross_entropy(self, logits: "Logits", target: Tensor, **options: Any) -> Tensor:
        raise NotImplementedError

    def defer(self, product: Product | None, compute: Callable[[], Tensor]) -> "Logits":
        self.pending.append(Logits(self, product, compute, None))
        return self.pending[-1]

    def follow(self, value: Any) -> Any:
        follows = self.follows_values and not self.is_over and not self.is_checkpointed()
        if follows and type(value) is Tensor and value.ndim > 1 and value.is_floating_point():
            return Logits(self, None, None, value)
        return value

    def for_the_model(self, value: Any) -> Any:
        """A model may ask whether its logits are a tensor. torch.compile cannot make that one."""
        if not isinstance(value, Logits) or is_compiling() or not self.as_tensors:
            return value
        tensor = LogitsTensor.of(value)
        if value.compute is not None:
            self.handed_out.append(weakref.ref(tensor))
        return tensor

    def is_checkpointed(self) -> bool:
        """Whether a checkpoint has begun inside the call.

        Backward runs that code again, after the call, so it must do just what it does unpatched.
        """
        if is_compiling():
            return False
        return saved_tensor_hooks() != self.hooks or in_autograd_function() != self.in_function

    def is_as_at_the_start(self) -> bool:
        """Whether autograd would treat an operation here as it would at the start of the call."""
        same_mode = torch.is_grad_enabled() == self.with_grad
        return same_mode and not self.is_over and not self.is_checkpointed()

    def compute_pending(self, needed_by: str) -> None:
        """All of them, and in order, since what comes next may change one of them in place."""
        pending = self.pending
        self.pending = []
        if any(logits.product is not None for logits in pending):
            self.needed_by = self.needed_by or needed_by
        for logits in pending:
            logits.values()

    def compute(self, function: Callable[[], Tensor]) -> Tensor:
        """As it would have been when it was deferred, outside any checkpoint that has begun."""
        hooks: Any = nullcontext()
        if self.is_checkpointed():
            pack, unpack = self.hooks or (Tensor.detach, lambda tensor: tensor)
            hooks = torch.autograd.graph.saved_tensors_hooks(pack, unpack)
        outer = self.computing
        self.computing = True
        with torch.set_grad_enabled(self.with_grad), hooks:
            value = function()
        self.computing = outer
        return value

    def shortfall(self, head_calls: Any) -> str | None:
        """Why there were real logits, although the head's calls were to be deferred."""
        if head_calls.failure is not None:
            return head_calls.failure
        if not head_calls.called:
            return "the model does not call its head"
        if self.needed_by is not None:
            return (
                f"the model needs the logits for `{self.needed_by}`, between its head and its "
                "loss or after that"
            )
        if not self.still_held():
            return None
        # An exception that some layer caught may hold the forward's frame, as mere garbage.
        gc.collect()
        return "the model keeps its logits after the call" if self.still_held() else None

    def still_held(self) -> bool:
        """Whether something other than the recorder has logits that were never computed."""
        tensors = [reference() for reference in self.handed_out]
        return any(tensor is not None and tensor.logits.compute for tensor in tensors)

    def finish(self) -> None:
        """What was never computed now cannot be, since the weights are about to change."""
        for logits in self.pending:
            if logits.compute is not None:
                logits.product = None
                logits.compute = _raise_expired
        self.pending = []
        self.is_over = True


def _raise_expired() -> Tensor:
    raise RuntimeError(
        "fusestep fused this call's loss, so its logits were never computed, and cannot be read. "
        "To get logits, call the model without labels, or undo the patch with fusestep.hf.unpatch"
    )


class Logits:
    """Being no tensor, it cannot reach a kernel without its values, and torch.compile traces it."""

    def __init__(self, recorder: Recorder, product: Any, compute: Any, value: Any) -> None:
        self.recorder = recorder
        self.product: Product | None = product
        self.compute: Callable[[], Tensor] | None = compute
        self.value: Tensor = value
        self.before_log_softmax: Logits | None = None

    def values(self) -> Tensor:
        if self.compute is not None:
            if self.product is not None:
                self.product.require_unchanged()
            self.value = self.recorder.compute(self.compute)
            self.product = self.compute = None
        return self.value

    def real_tensor(self, needed_by: str) -> Tensor:
        """For fusestep's own losses, which read memory."""
        self.recorder.compute_pending(needed_by)
        return self.values()

    def answer(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What a `LogitsTensor` gives for a function of torch's, among whose arguments it is."""
        args, kwargs = replaced((args, kwargs), lambda logits: logits)
        name = function.__name__.strip("_")
        is_first = bool(args) and args[0] is self
        if name == "get":  # of a property
            result = getattr(self, function.__self__.__name__)
        elif is_first and name in (*_OUTLINE, "is_contiguous", "len") and not _found_in(args[1:]):
            result = getattr(self, function.__name__)(*args[1:], **kwargs)
        elif is_first and function is Tensor.add_ and len(args) == 2 and not kwargs:
            result = self.__iadd__(args[1])
        else:
            name = function.__name__ if function.__name__[:2] != "__" else name
            result = _apply(name, function, args, kwargs)
        return self.recorder.for_the_model(result)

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
        if name in _OUTLINE:
            return getattr(self._outline(), name)
        if name == "is_contiguous" and self.product is not None:
            return self.product.hidden.is_contiguous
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
        recorder = self.recorder
        product = self.product
        alone = len(recorder.pending) == 1  # so there is no view that should change too
        if (
            alone
            and product is not None
            and isinstance(other, Tensor)
            and recorder.is_as_at_the_start()
        ):
            before = Logits(recorder, product, self.compute, None)
            addend = _snapshot(other, product)
            if result := after("add", operator.add, (product, addend), {}):
                self.product = replace(result, like=product.like)
                self.compute = lambda: before.values().add_(addend)
                return self
        return _apply("add_", operator.iadd, (self, other), {})


compile_only_inlined(Logits.__torch_function__)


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
    if isinstance(value, (Logits, LogitsTensor)):
        return change(value if isinstance(value, Logits) else value.logits)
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
    if isinstance(value, LogitsTensor):
        return [value.logits]
    return [value] if isinstance(value, Logits) else []


def _snapshot(value: Any, product: Product) -> Any:
    """An operand as it is now. One too large to be a bias or an index is never deferred."""
    if isinstance(value, tuple):
        return tuple(_snapshot(item, product) for item in value)
    if not isinstance(value, Tensor):
        return value
    is_large = value.is_floating_point() and value.numel() != product.classes
    return value if is_large else value.clone()


def _computed(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*replaced(args, Logits.values), **replaced(kwargs, Logits.values))


def _apply(name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = replaced((args, kwargs), lambda logits: logits)
    operands = _found_in((args, kwargs))
    recorder = operands[0].recorder
    first = operands[0].product

    def compute() -> Any:
        return _computed(function, args, kwargs)

    if name in _WATCH_A_GRADIENT and recorder.fused_a_loss:
        raise RuntimeError(
            f"fusestep has fused a loss of these logits, so `{name}` would miss their gradient"
        )
    if recorder.is_as_at_the_start():
        if name in _LOSSES and len(operands) == 1 and args and args[0] is operands[0]:
            if (result := _LOSSES[name](compute, *args, **kwargs)) is not None:
                return result
        elif first is not None and not _found_in(kwargs) and all(each.product for each in operands):
            copies = _snapshot(args, first)
            products = replaced(copies, lambda logits: logits.product)
            if (product := after(name, function, products, kwargs)) is not None:
                return recorder.defer(product, lambda: _computed(function, copies, kwargs))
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
