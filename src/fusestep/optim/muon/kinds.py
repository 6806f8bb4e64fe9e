"""Which algorithm each of a model's parameters gets, and how Muon is to see it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from .options import require_unflattened
from .structure import layers
from .structure.hidden import declared, hidden_layers

Listed = Iterable[nn.Module | Tensor] | nn.Module
_NOT_MATRICES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


class Kind(NamedTuple):
    """A group's keys of the same names."""

    algorithm: str
    flatten: bool | None = None
    transposed: bool = False

    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"algorithm": self.algorithm}
        if self.flatten is not None:
            options["flatten"] = self.flatten
        if self.transposed:
            options["transposed"] = True
        return options


ADAMW = Kind("adamw")
# In the order of their groups.
KINDS = (
    *(Kind("muon", flatten, way) for flatten in (None, True, False) for way in (False, True)),
    ADAMW,
)


def kinds(model: nn.Module, adamw: Listed = (), muon: Listed = ()) -> dict[Tensor, Kind]:
    for param in model.parameters():
        require_unflattened("the model", param)  # or it would pass for a vector
    found = _by_structure(model)
    listings = [("adamw", item) for item in _items("adamw", adamw, found)]
    listings += [("muon", item) for item in _items("muon", muon, found)]
    # The narrower of two listings has the last word.
    listings.sort(key=lambda listing: -len(_parameters(listing[1])))
    for_adamw = [set(_parameters(item)) for name, item in listings if name == "adamw"]
    for name, item in listings:
        if name == "adamw":
            found.update(dict.fromkeys(_parameters(item), ADAMW))
        elif set(_parameters(item)) in for_adamw:
            raise ValueError(f"adamw and muon both have {_described(item)}: expected it in one")
        else:
            found.update(_listed_for_muon(model, item))
    return found


def _by_structure(model: nn.Module) -> dict[Tensor, Kind]:
    # An adapter is as hidden as the layer that holds it.
    hidden = hidden_layers(model)
    hidden.update(*(layer.modules() for layer in list(hidden) if layers.is_layer(layer)))
    found: dict[Tensor, Kind] = {}
    for module in _owners(model):
        stacks = set(layers.expert_stacks(module))
        for param in layers.weights(module):
            is_hidden = module in hidden or _is_attentions_input(module)
            is_known = param in stacks or _is_layers_matrix(module, param)
            kind = _as_matrix(module, param) if is_hidden and is_known else ADAMW
            found[param] = kind if found.get(param, kind) == kind else ADAMW  # it may be tied
    for method in ("get_input_embeddings", "get_output_embeddings"):
        for module in declared(model, method):
            found.update(dict.fromkeys(module.parameters(), ADAMW))
    return found


def _owners(model: nn.Module) -> list[nn.Module]:
    """Every module, but for those that only hold a parametrized layer's weights for it."""
    holder = nn.utils.parametrize.ParametrizationList
    return [module for module in model.modules() if not isinstance(module, holder)]


def _is_attentions_input(module: nn.Module) -> bool:
    """Its own parameters make the queries, keys and values. `out_proj` is a child."""
    return isinstance(module, nn.MultiheadAttention)


def _is_layers_matrix(module: nn.Module, param: Tensor) -> bool:
    is_filter = isinstance(module, layers.CONVOLUTIONS) and param.ndim > 2
    return layers.is_layer(module) and (is_filter or param.ndim == 2)


def _as_matrix(module: nn.Module, param: Tensor) -> Kind:
    """How Muon would take it, or `ADAMW` if it cannot."""
    if layers.is_vector(param) or param.is_complex():
        return ADAMW
    flatten = None
    if param.ndim > 2:
        flatten = isinstance(module, layers.CONVOLUTIONS) or param.ndim > 3
    return Kind("muon", flatten, layers.stores_inputs_first(module))


def _listed_for_muon(model: nn.Module, item: nn.Module | Tensor) -> dict[Tensor, Kind]:
    """A module stands for its matrices. Anything else has to be listed by itself."""
    if isinstance(item, nn.Module):
        owners = [m for m in _owners(item) if not isinstance(m, _NOT_MATRICES)]
        owners = [m for m in owners if not layers.is_depthwise(m)]
        pairs = [(m, p) for m in owners for p in layers.weights(m) if _is_weight(m, p)]
    else:
        pairs = [(m, p) for m in _owners(model) for p in layers.weights(m) if p is item]
    found = {param: _as_matrix(module, param) for module, param in pairs}
    found = {param: kind for param, kind in found.items() if kind != ADAMW}
    if not found:
        raise ValueError(
            f"muon has {_described(item)}: expected a real matrix, or a module with one"
        )
    return found


def _is_weight(module: nn.Module, param: Tensor) -> bool:
    """Beside stacks of experts, two axes are a stack of biases."""
    return param.ndim > 2 or not layers.expert_stacks(module)


def _items(name: str, listed: Listed, own: dict[Tensor, Kind]) -> list[nn.Module | Tensor]:
    items = [listed] if isinstance(listed, nn.Module | Tensor) else list(listed)
    for item in items:
        if not isinstance(item, nn.Module | Tensor):
            raise TypeError(f"{name} holds a {type(item).__name__}: expected modules or parameters")
        for param in _parameters(item):
            if param not in own:
                raise ValueError(f"{name} has {_described(param)} that is not the model's")
    return items


def _parameters(item: nn.Module | Tensor) -> list[Tensor]:
    return list(item.parameters()) if isinstance(item, nn.Module) else [item]


def _described(item: nn.Module | Tensor) -> str:
    if isinstance(item, nn.Module):
        return f"a module of type {type(item).__name__}"
    return f"a tensor of shape {list(item.shape)}"
