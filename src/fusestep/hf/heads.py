"""Finds a model's vocabulary head, and calls it so that it gives a formula instead of logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from .._dtensor import any_dtensor
from .._kernels.tensors.memory import PLAIN_TYPES
from .._torch import module_hooks
from ..loss.linear.gemms import default_gemm_dtype
from .deferred import Logits, Recorder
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
    head, config = model.get_output_embeddings(), decoder_config(model)
    classes = getattr(config, "vocab_size", None) or 0
    named, likely, inside_head = [], [], set(head.modules() if isinstance(head, nn.Module) else ())
    for name, module in model.named_modules():
        path = tuple(name.split("."))
        if not name or isinstance(module, nn.Embedding):
            continue
        if module is head:
            named.append(path)
        elif module in inside_head or any(part.isdigit() for part in path):
            continue
        elif len(path) == 1 and not is_backbone(module):
            likely += [path] * any(p.shape[:1] == (classes,) for p in module.parameters())
        elif isinstance(module, nn.Linear) and module.out_features == classes:
            likely += [path] * (classes != getattr(config, "hidden_size", None))
    return [Site(path, classes) for path in named + likely[::-1]]


def decoder_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


@contextmanager
def overridden(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An instance's attribute hides a submodule too, but not from what walks the module tree."""
    attributes = owner.__dict__
    previous = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if previous is None:
            del attributes[name]
        else:
            attributes[name] = previous


def _is_fsdps(thing: Any) -> bool:
    return getattr(thing, "__module__", "").startswith("torch.distributed.fsdp")


def _is_sharded_linear(head: nn.Module) -> bool:
    hooks = module_hooks(head)
    plain = getattr(type(head), "forward", None) is nn.Linear.forward
    plain = plain and "forward" not in vars(head)
    return plain and len(hooks) > 0 and all(_is_fsdps(hook) for hook in hooks)


def obstacle(modules: list[Any]) -> str | None:
    """Why the head, which is the last of these, must give real logits."""
    head = modules[-1]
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
    dtype = default_gemm_dtype(hidden.dtype, weight.dtype, device) if sharded is None else None
    return Product(hidden, weight, bias, like, dtype, sharded=sharded)


def _as_now(device: str, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Under the present autocast, whenever it is called."""
    if not torch.amp.is_autocast_available(device):
        return compute
    dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def later() -> Tensor:
        with torch.autocast(device, dtype, enabled):
            return compute()

    return later


class _DeferProducts(TorchFunctionMode):
    """Catches the products that have a column for each class, however the head is built."""

    def __init__(self, recorder: Recorder, classes: int) -> None:
        super().__init__()
        self.recorder, self.classes = recorder, classes

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        product = None
        if not self.recorder.computing and torch.is_grad_enabled() == self.recorder.with_grad:
            if function is F.linear:
                product = self._linear(*args, **kwargs)
            elif function in (torch.matmul, Tensor.matmul) and not kwargs and args[1].ndim == 2:
                product = self._linear(args[0], args[1].T)
        if product is None:
            return function(*args, **kwargs)
        compute = _as_now(product.hidden.device.type, lambda: function(*args, **kwargs))
        return self.recorder.defer(product, compute)

    def _linear(self, input: Any, weight: Any, bias: Any = None) -> Product | None:
        if not all(type(t) in PLAIN_TYPES for t in (input, weight, bias) if t is not None):
            return None
        fits = weight.shape == (self.classes, input.shape[-1]) and weight.is_floating_point()
        return _product(input, weight, bias) if fits else None


class StandIn:
    """Takes the head's place for one forward."""

    def __init__(self, head: Any, classes: int, recorder: Recorder, defers: bool) -> None:
        self.head, self.recorder, self.defers = head, recorder, defers
        self.classes = getattr(head, "out_features", None) or classes
        self.called = False
        self.failure: str | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.called, recorder = True, self.recorder
        if self.defers and torch.is_grad_enabled() != recorder.with_grad:
            self.failure = "the head is called without gradients, as under reentrant checkpointing"
        if not self.defers or self.failure:
            return recorder.follow(self.head(*args, **kwargs))
        if _is_sharded_linear(self.head):  # calling it now would gather it twice
            (hidden,) = args
            compute = _as_now(hidden.device.type, lambda: self.head(hidden))
            return recorder.defer(_product(hidden, self.head.weight, None, self.head), compute)
        before = recorder.needed_by
        with overridden(recorder, "follows_values", False), _DeferProducts(recorder, self.classes):
            result = self.head(*args, **kwargs)
        if isinstance(result, Logits) and result.product is not None:
            recorder.needed_by = before  # an inner layer may happen to be as wide
            return result
        self.failure = f"the head ({type(self.head).__name__}) " + (
            f"applies `{recorder.needed_by}` to its product"
            if recorder.needed_by
            else "is not a product with a plain floating-point weight"
        )
        return recorder.follow(result)
