"""Finds a model's vocabulary head, and calls it so that it gives a formula instead of logits."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from .._dtensor import any_dtensor
from .._kernels.tensors.memory import PLAIN_TYPES
from .._torch import (
    MODULE_CALL,
    compile_only_inlined,
    has_global_module_hooks,
    module_hooks,
    version,
)
from ..loss.linear.gemms import default_gemm_dtype
from .deferred import Logits, Recorder, replaced
from .logits_tensor import LogitsTensor
from .per_thread import overridden, own_attribute
from .product import Product


class Site(NamedTuple):
    """Where the head is. An adapter that replaces it later will be in the same place."""

    path: tuple[str, ...]
    classes: int  # for a head that does not say

    def modules(self, model: Any) -> list[Any]:
        """From the model down to the head."""
        found = [model]
        for name in self.path:
            found.append(getattr(found[-1], name))
        return found


def is_backbone(module: nn.Module) -> bool:
    stacks = (PreTrainedModel, nn.ModuleList)
    return any(isinstance(inner, stacks) for inner in module.modules())


def sites(model: Any) -> list[Site]:
    """The output embeddings first. Some models name none, or only borrow their weight."""
    head = model.get_output_embeddings()
    config = decoder_config(model)
    classes = getattr(config, "vocab_size", None) or 0
    named = []
    likely = []
    inside_head = set(head.modules() if isinstance(head, nn.Module) else ())
    width = getattr(config, "hidden_size", None)
    for name, module in model.named_modules():
        path = tuple(name.split("."))
        if not name or isinstance(module, nn.Embedding):
            continue
        if module is head:
            named.append(path)
        elif module in inside_head or any(part.isdigit() for part in path):
            continue
        elif len(path) == 1 and not is_backbone(module):
            if any(p.shape[:1] == (classes,) for p in module.parameters()):
                likely.append(path)
        elif isinstance(module, nn.Linear) and module.out_features == classes != width:
            likely.append(path)
    return [Site(path, classes) for path in named + likely[::-1]]


def decoder_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def _is_fsdps(thing: Any) -> bool:
    return getattr(thing, "__module__", "").startswith("torch.distributed.fsdp")


def _is_sharded_linear(head: nn.Module) -> bool:
    hooks = module_hooks(head)
    plain = getattr(type(head), "forward", None) is nn.Linear.forward
    plain = plain and own_attribute(head, "forward") is None
    return plain and len(hooks) > 0 and all(_is_fsdps(hook) for hook in hooks)


def _is_tensor_parallel(head: nn.Module) -> bool:
    """torch's kind hooks the head. transformers' has hooked it, or replaced its forward."""
    for module in head.modules():
        for thing in (own_attribute(module, "forward"), *module_hooks(module)):
            owner = getattr(thing, "__module__", None) or ""
            if owner.startswith("torch.distributed.tensor") or owner.endswith("tensor_parallel"):
                return True
    return False


def obstacle(modules: list[Any]) -> str | None:
    """Why the head, which is the last of these, must give real logits."""
    head = modules[-1]
    if any(hasattr(weight, "ds_id") for weight in head.parameters()):
        return "DeepSpeed ZeRO-3 frees the head's weight before the loss"
    if _is_tensor_parallel(head):
        return "tensor parallelism splits the head between the ranks"
    if has_global_module_hooks():
        return "a global module hook expects real logits"
    for module in (*modules[1:-1], *(() if _is_sharded_linear(head) else head.modules())):
        subject = "the head" if module is head else f"a {type(module).__name__} at the head"
        hooks = module_hooks(module)
        if any(_is_fsdps(thing) for thing in (type(module).forward, *hooks)):
            return f"FSDP shards {subject} by itself, and frees its weights before the loss"
        if hooks:
            return f"{subject} has a hook that expects real logits"
    for weight in head.parameters():  # FSDP's will be plain by the time that they are used
        if type(weight) not in PLAIN_TYPES and not any_dtensor(weight):
            return f"the head's weight is a {type(weight).__name__}"
    return None


def _product(hidden: Tensor, weight: Tensor, bias: Tensor | None, sharded: Any = None) -> Product:
    device = hidden.device.type
    casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    casts = casts and hidden.dtype is not torch.float64
    like = hidden.new_empty(0, dtype=torch.get_autocast_dtype(device) if casts else hidden.dtype)
    dtype = None
    if sharded is None:
        dtype = default_gemm_dtype(hidden.dtype, weight.dtype, hidden.device)
    is_watched = sharded is None and not torch.compiler.is_compiling()
    sources = ((weight, version(weight)),) if is_watched else ()
    return Product(hidden, (weight,), bias, like, dtype, sharded=sharded, sources=sources)


def _as_now(device: str, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Under the present autocast, whenever it is called."""
    if not torch.amp.is_autocast_available(device):
        return compute
    dtype = torch.get_autocast_dtype(device)
    enabled = torch.is_autocast_enabled(device)

    def later() -> Tensor:
        with torch.autocast(device, dtype, enabled):
            return compute()

    return later


class _DeferProducts(TorchFunctionMode):
    """Catches the products that have a column for each class, however the head is built."""

    def __init__(self, recorder: Recorder, classes: int) -> None:
        super().__init__()
        self.recorder = recorder
        self.classes = classes

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = None
        if not self.recorder.computing and self.recorder.is_as_at_the_start():
            if function is F.linear:
                operands = self._operands(*args, **kwargs)
            elif function in (torch.matmul, Tensor.matmul) and not kwargs and args[1].ndim == 2:
                operands = self._operands(args[0], args[1].T)
        if operands is None:
            return function(*args, **kwargs)
        compute = _as_now(operands[0].device.type, lambda: F.linear(*operands))
        return self.recorder.for_the_model(self.recorder.defer(_product(*operands), compute))

    def _operands(self, input: Any, weight: Any, bias: Any = None) -> Any:
        """With copies of the small ones, which the model is free to change afterwards."""
        if not all(type(t) in PLAIN_TYPES for t in (input, weight, bias) if t is not None):
            return None
        if weight.shape != (self.classes, input.shape[-1]) or not weight.is_floating_point():
            return None
        # Whether the weight learns is settled now, as it would be by the product.
        weight = weight.view_as(weight) if weight.requires_grad else weight.detach()
        return input.clone(), weight, None if bias is None else bias.clone()


compile_only_inlined(_DeferProducts.__torch_function__)


class HeadCalls:
    """Catches one forward's calls of the head. The head stays the same object, of the same type."""

    def __init__(self, head: Any, classes: int, recorder: Recorder, defers: bool) -> None:
        self.head = head
        self.recorder = recorder
        self.defers = defers
        self.classes = getattr(head, "out_features", None) or classes
        self.is_sharded = defers and _is_sharded_linear(head)
        self.called = False
        self.failure: str | None = None

    def catching(self) -> AbstractContextManager[None]:
        # FSDP's hooks must wait too, or they would gather the head twice.
        return overridden(self.head, MODULE_CALL if self.is_sharded else "forward", self._call)

    def _call(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.called = True
        recorder = self.recorder
        if self.defers and not recorder.is_as_at_the_start():
            self.failure = "the head is checkpointed, or is called without gradients"
        if not self.defers or self.failure:
            result = recorder.follow(original(*args, **kwargs))
        elif self.is_sharded:
            result = self._deferred_whole(original, *args, **kwargs)
        else:
            result = self._deferred_inside(lambda: original(*args, **kwargs))
        return recorder.for_the_model(result)

    def _deferred_whole(self, call_head: Any, input: Any) -> Logits:
        hidden = replaced(input, Logits.values).clone()
        sharded = ShardedHead(self.head, call_head, _learning(self.head))
        compute = _as_now(hidden.device.type, lambda: sharded.logits(hidden))
        return self.recorder.defer(_product(hidden, self.head.weight, None, sharded), compute)

    def _deferred_inside(self, run_head: Callable[[], Any]) -> Any:
        recorder = self.recorder
        needed_by = recorder.needed_by
        follows_values = recorder.follows_values
        recorder.follows_values = False
        with _DeferProducts(recorder, self.classes):
            result = run_head()
        recorder.follows_values = follows_values
        if isinstance(result, LogitsTensor):
            result = result.logits
        if isinstance(result, Logits) and result.product is not None:
            recorder.needed_by = needed_by  # an inner layer may happen to be as wide
            return result
        if recorder.needed_by:
            problem = f"applies `{recorder.needed_by}` to its product"
        else:
            problem = "is not a product with a plain floating-point weight"
        self.failure = f"the head ({type(self.head).__name__}) {problem}"
        return recorder.follow(result)


def _learning(module: nn.Module) -> list[bool]:
    return [parameter.requires_grad for parameter in module.parameters()]


class ShardedHead(NamedTuple):
    """A Linear that FSDP gathers only while it is called."""

    module: Any
    call: Callable[[Tensor], Tensor]
    learning: list[bool]  # which of its parameters did when the model called it

    def logits(self, hidden: Tensor) -> Tensor:
        if _learning(self.module) != self.learning:
            raise RuntimeError(
                "the head's requires_grad was changed after the head ran, and fusestep had "
                "deferred the logits: use fusestep.hf.unpatch"
            )
        return self.call(hidden)

    def run(
        self, function: Callable[[Tensor, Tensor, Tensor | None], Tensor], hidden: Tensor
    ) -> Tensor:
        """`function(hidden, weight, bias)`, in place of its forward."""
        results = []

        def forward(_: Any, hidden: Tensor) -> Tensor:
            results.append(function(hidden, self.module.weight, self.module.bias))
            return results[0]

        # FSDP hooks its backward on the very tensor that this gives, and may then cast a copy.
        with overridden(self.module, "forward", forward):
            self.logits(hidden)
        return results[0].clone()
