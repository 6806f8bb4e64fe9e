"""`muon_groups`: which of a model's parameters are hidden matrices."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from .options import require_unflattened

_MATRICES = (nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
_NEVER_STACKS = (nn.LayerNorm, nn.RMSNorm, nn.Bilinear, ParametrizationList)

# The options of each group, by what printing calls it.
KINDS: dict[str, dict[str, Any]] = {
    "Muon": {"algorithm": "muon"},
    "Muon, flattened": {"algorithm": "muon", "flatten": True},
    "Muon, as stacks of matrices": {"algorithm": "muon", "flatten": False},
    "AdamW": {"algorithm": "adamw"},
}
_MATRIX, _FLATTENED, _STACK, ADAMW = KINDS


class Groups(list[dict[str, Any]]):
    """A list of parameter groups, which prints who got what."""

    def __repr__(self) -> str:
        lines = []
        for group in self:
            params, names = group["params"], group.get("param_names")
            title = [k for k, options in KINDS.items() if options.items() <= group.items()]
            lines.append(f"{(title or [_MATRIX])[-1]}: {sum(map(Tensor.numel, params)):,} elements")
            for name, param in zip(names or range(len(params)), params, strict=True):
                lines.append(f"  {name} {list(param.shape)}")
        return "\n".join(lines)


def muon_groups(model: nn.Module, adamw: Iterable[nn.Module | Tensor] = ()) -> Groups:
    """Parameter groups for `Muon`: the model's hidden matrices, and the rest for AdamW.

    Muon gets the weights of linear, attention, recurrent and convolutional layers, and any other
    layer's three-axis stacks of experts. AdamW gets the embeddings, the output head, whatever is
    tied to those, vectors, and matrices of layers that it does not know. Print the result to check.

    The head is what a `get_output_embeddings` method gives. Without one, it is the last linear or
    convolutional layer outside any `ModuleList`, or the last that has an output for each token.

    Args:
        adamw: More modules or parameters to leave to AdamW.

    Examples:
        >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
        >>> muon_groups(model)
        Muon: 16 elements
          1.weight [4, 4]
        AdamW: 85 elements
          0.weight [9, 4]
          1.bias [4]
          2.weight [9, 4]
          2.bias [9]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: expected a torch.nn.Module")
    kind_of, groups = kinds(model, adamw), Groups()
    for kind, options in KINDS.items():
        if named := {name: p for name, p in model.named_parameters() if kind_of[p] == kind}:
            groups.append({"params": [*named.values()], "param_names": [*named], **options})
    return groups


def kinds(model: nn.Module, adamw: Iterable[nn.Module | Tensor] = ()) -> dict[Tensor, str]:
    """The key in `KINDS` of each parameter."""
    found: dict[Tensor, str] = {}
    param: Tensor
    for module in model.modules():
        for param in module.parameters(recurse=False):
            require_unflattened("the model", param)  # or it would pass for a vector
            kind = _kind(module, param)
            found[param] = kind if found.get(param, kind) == kind else ADAMW
    chosen = [adamw] if isinstance(adamw, nn.Module | Tensor) else list(adamw)
    for item in (*_ends(model), *chosen):
        if not isinstance(item, nn.Module | Tensor):
            raise TypeError(f"adamw holds a {type(item).__name__}: expected modules or parameters")
        for param in item.parameters() if isinstance(item, nn.Module) else [item]:
            if param not in found:
                raise ValueError(
                    f"adamw has a tensor of shape {list(param.shape)} that is not the model's"
                )
            found[param] = ADAMW
    return found


def _is_linear(module: nn.Module) -> bool:
    """Other libraries' too. transformers' Conv1D, of GPT-2, is one despite its name."""
    sizes = ("in_features", "out_features"), ("nx", "nf")
    return any(all(hasattr(module, size) for size in pair) for pair in sizes)


def _kind(module: nn.Module, param: Tensor) -> str:
    if param.ndim < 2 or param.numel() in param.shape or param.is_complex():  # a vector, in effect
        return ADAMW
    if isinstance(module, _CONVOLUTIONS):
        return _FLATTENED
    if param.ndim == 2:
        return _MATRIX if isinstance(module, _MATRICES) or _is_linear(module) else ADAMW
    is_stack = param.ndim == 3 and min(param.shape) > 1 and not isinstance(module, _NEVER_STACKS)
    return _STACK if is_stack else ADAMW


def _ends(model: nn.Module) -> list[nn.Module]:
    """The head, and the modules that the model itself calls embeddings, adapters and all."""
    heads = _declared(model, "get_output_embeddings")
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    if not heads:
        layers = list(_layers_outside_lists(model))
        tokens = max((table.num_embeddings for table in tables), default=0)
        heads = ([m for m in layers if getattr(m, "out_features", None) == tokens] or layers)[-1:]
    return heads + _declared(model, "get_input_embeddings")


def _declared(model: nn.Module, method: str) -> list[nn.Module]:
    """A wrapper, such as DDP, may hide the model that has the method."""
    found = []
    for module in model.modules():
        if hasattr(type(module), method):
            with contextlib.suppress(NotImplementedError):  # transformers' way to say it has none
                found.append(getattr(module, method)())
    own = set(model.modules())
    return [module for module in found if isinstance(module, nn.Module) and module in own]


def _layers_outside_lists(module: nn.Module) -> Iterator[nn.Module]:
    if _is_linear(module) or isinstance(module, _CONVOLUTIONS):
        yield module
    elif not isinstance(module, nn.ModuleList):
        for child in module.children():
            yield from _layers_outside_lists(child)
