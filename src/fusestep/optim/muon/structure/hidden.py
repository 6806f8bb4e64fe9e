"""Which of a model's layers are known to be hidden: another layer reads what they compute."""

import contextlib
from collections.abc import Iterator
from itertools import filterfalse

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
    # A recurrent layer reads its own output, but its projection may be the model's head.
    recurrent = (module for module in model.modules() if isinstance(module, RECURRENT))
    hidden.update(module for module in recurrent if not getattr(module, "proj_size", 0))
    widths_read = {widths.inputs for widths in layers_in(model).values()}
    # A model may also return its hidden states, which does not make heads of its blocks.
    for container in model.modules():
        if isinstance(container, CONTAINERS):
            for member in container.children():
                hidden.update(_hidden_in_block(member, flows, widths_read))
    return hidden


def _hidden_in_block(block: nn.Module, flows: Flows, widths_read: set[int]) -> Iterator[nn.Module]:
    """A block adds branches to a stream, whereas a head is a chain that ends in its own width."""
    flow = flows.of(block)
    if len(flow.returned) < 2 or isinstance(block, nn.ModuleList | nn.ModuleDict):
        return
    # Without source, a norm is the sign of a block.
    if block in flows.unread and not any("Norm" in type(m).__name__ for m in block.modules()):
        return
    layers = layers_in(block)

    def may_be_a_head(module: nn.Module) -> bool:
        """The block returns its output as it is."""
        is_known = flows.unread.isdisjoint(block.modules())
        return is_known and module in flow.returned - flow.consumed - flows.summed

    yield from filterfalse(may_be_a_head, filter(expert_stacks, block.modules()))

    def is_read_here(layer: nn.Module) -> bool:
        width = layers[layer].outputs
        return any(its.inputs == width for other, its in layers.items() if other is not layer)

    for layer in layers:
        joins_a_stream = layer in flows.summed and layers[layer].outputs in widths_read
        fits = joins_a_stream or (is_read_here(layer) and not may_be_a_head(layer))
        if layer in flow.consumed or fits:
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
