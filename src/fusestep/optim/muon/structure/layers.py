"""The modules that multiply by a matrix, and how each stores it."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *TRANSPOSED_CONVOLUTIONS)
RECURRENT = (nn.RNNBase, nn.RNNCellBase)
# The names of a layer's input and output widths. `nx` and `nf` are those of GPT-2's `Conv1D`.
_LINEAR_WIDTHS = (("in_features", "out_features"), ("nx", "nf"))
_EXPERT_COUNTS = ("num_experts", "n_experts", "num_local_experts")


class Widths(NamedTuple):
    inputs: int
    outputs: int


def is_vector(param: Tensor) -> bool:
    """In effect, whatever its rank."""
    return param.ndim < 2 or param.numel() in param.shape


def weights(module: nn.Module) -> Iterator[Tensor]:
    """Its own parameters, and those that its weight is computed from, as under weight norm."""
    yield from module.parameters(recurse=False)
    if parametrize.is_parametrized(module):
        for computed in module.get_submodule("parametrizations").children():
            yield from computed.parameters(recurse=False)


def is_depthwise(module: nn.Module) -> bool:
    return isinstance(module, CONVOLUTIONS) and module.groups == module.in_channels > 1


def widths(module: nn.Module) -> Widths | None:
    """None unless it is a layer: one that mixes its input's features through a matrix."""
    if isinstance(module, CONVOLUTIONS):
        return None if is_depthwise(module) else Widths(module.in_channels, module.out_channels)
    if isinstance(module, nn.MultiheadAttention):
        return Widths(module.embed_dim, module.embed_dim)
    if isinstance(module, RECURRENT):
        return Widths(module.input_size, module.hidden_size)
    if isinstance(wrapped := getattr(module, "base_layer", None), nn.Module):  # PEFT's adapters
        return widths(wrapped)
    if any(param.ndim == 2 for param in weights(module)):
        for inputs, outputs in _LINEAR_WIDTHS:
            if hasattr(module, inputs) and hasattr(module, outputs):
                return Widths(getattr(module, inputs), getattr(module, outputs))
    return None


def is_layer(module: nn.Module) -> bool:
    return widths(module) is not None


def layers_in(module: nn.Module) -> dict[nn.Module, Widths]:
    """In the order of their declaration. Whatever is inside a layer counts as part of it."""
    if own := widths(module):
        return {module: own}
    return {layer: its for child in module.children() for layer, its in layers_in(child).items()}


def expert_stacks(module: nn.Module) -> list[Tensor]:
    """Its own parameters of three axes, if it says that they are experts."""
    counts = [getattr(module, name, None) for name in _EXPERT_COUNTS]
    return [
        param
        for name, param in module.named_parameters(recurse=False)
        if param.ndim == 3 and min(param.shape) > 1
        if param.shape[0] in counts or "expert" in f"{type(module).__name__}.{name}".lower()
    ]


def stores_inputs_first(module: nn.Module) -> bool:
    """`nn.Linear` stores its outputs first. Only the libraries' own marks say otherwise."""
    if isinstance(module, TRANSPOSED_CONVOLUTIONS):
        # Where its windows overlap, their places are summed, and are no outputs of their own.
        return all(map(operator.ge, module.stride, module.kernel_size))
    if hasattr(module, "nf"):
        return True
    if hasattr(module, "is_transposed"):  # transformers' experts
        return bool(module.is_transposed)
    # Llama 4's are not marked, but a fused gate and up has twice the outputs that down has inputs.
    own = dict(module.named_parameters(recurse=False))
    if "gate_up_proj" in own and "down_proj" in own:
        inner, width = own["down_proj"].shape[-2:]
        return own["gate_up_proj"].shape[-2:] == (width, 2 * inner)
    return False
