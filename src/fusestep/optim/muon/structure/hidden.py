"""Which of a model's layers are known to be hidden: another layer reads what they compute."""

import contextlib
from collections.abc import Iterator

from torch import nn

from .flow import CONTAINERS, Flows
from .layers import RECURRENT, expert_stacks, layers_in


def hidden_layers(model: nn.Module) -> set[nn.Module]:
    """With the modules whose stacks of experts are hidden."""
    flows = Flows()
    returned = flows.of(model).returned
    hidden: set[nn.Module] = set()
    for flow in map(flows.of, model.modules()):
        feeding = flow.consumed - flow.returned - returned
        hidden.update(layer for layer in feeding if isinstance(layer, nn.Module))
    hidden.update(module for module in model.modules() if isinstance(module, RECURRENT))
    # A model may also return its hidden states, which does not make heads of its blocks.
    for container in model.modules():
        if isinstance(container, CONTAINERS):
            for member in container.children():
                hidden.update(_hidden_in_block(member, flows))
    return hidden


def _hidden_in_block(block: nn.Module, flows: Flows) -> Iterator[nn.Module]:
    """A block adds branches to a stream, whereas a head is a chain that ends in its own width."""
    flow = flows.of(block)
    if len(flow.returned) < 2 or isinstance(block, nn.ModuleList | nn.ModuleDict):
        return
    # Without source, a norm is the sign of a block.
    if block in flows.unread and not any("Norm" in type(m).__name__ for m in block.modules()):
        return
    layers = layers_in(block)
    yield from filter(expert_stacks, block.modules())

    def is_read_here(layer: nn.Module) -> bool:
        width = layers[layer].outputs
        return any(its.inputs == width for other, its in layers.items() if other is not layer)

    for layer in layers:
        if layer in flow.consumed or is_read_here(layer):
            yield layer
    # Where there is no source to read, a fused projection is known by the layer that follows it.
    for module in flows.unread.intersection(block.modules()):
        siblings = [child for child in module.children() if child in layers]
        if siblings and is_read_here(siblings[-1]) and not isinstance(module, CONTAINERS):
            yield from siblings


def declared(model: nn.Module, method: str) -> list[nn.Module]:
    """What such a method as `get_output_embeddings` gives. A wrapper may hide its owner."""
    found = []
    for module in model.modules():
        if hasattr(type(module), method):
            with contextlib.suppress(NotImplementedError):  # transformers' way to say it has none
                found.append(getattr(module, method)())
    own = set(model.modules())
    return [module for module in found if isinstance(module, nn.Module) and module in own]
