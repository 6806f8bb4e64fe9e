"""Real models at a tiny size, and their output layers as the autograd graph shows them."""

import inspect

import torch
from torch import nn

SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "embed_dim", "emb_dim", "dim"], 32),
    **dict.fromkeys(["embedding_size", "word_embed_proj_dim", "pooler_hidden_size"], 32),
    **dict.fromkeys(["intermediate_size", "d_ff", "d_inner", "ffn_dim", "hidden_dim"], 48),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 24),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "d_head", "rotary_dim"], 8),
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": 99,
    "pad_token_id": 0,
    "image_size": 64,
}
MOST_ELEMENTS = 45_000_000
# What a task model predicts, as opposed to the hidden states that it also returns.
PREDICTIONS = ("logits", "pred_", "prediction")
PRODUCTS = ("Mm", "Addmm", "Bmm", "Baddbmm", "Convolution", "GroupedMm", "Linear", "Mv")


def _detectors_sizes():
    from transformers import ResNetConfig

    stages = {"hidden_sizes": [16, 16, 32, 32], "depths": [1] * 4, "out_indices": [2, 3, 4]}
    return {
        "backbone_config": ResNetConfig(embedding_size=8, **stages),
        "num_queries": 6,
        "encoder_in_channels": [16, 32, 32],
        "encoder_hidden_dim": 32,
        "decoder_in_channels": [32] * 3,
    }


def tiny(kind, **changes):
    """A transformers model of this class."""
    usual = kind.config_class()
    accepted = inspect.signature(kind.config_class).parameters
    sizes = {k: v for k, v in SMALL.items() if k in accepted and type(getattr(usual, k, 0)) is int}
    sizes["num_labels"] = 2 if "QuestionAnswering" in kind.__name__ else 5
    if "kv_lora_rank" in accepted:
        sizes["num_key_value_heads"] = SMALL["num_attention_heads"]
    if "backbone_config" in accepted and "num_queries" in accepted:
        sizes |= {key: value for key, value in _detectors_sizes().items() if key in accepted}
    config = kind.config_class(**sizes | changes)
    with torch.device("meta"):
        if sum(param.numel() for param in kind(config).parameters()) > MOST_ELEMENTS:
            raise MemoryError("its sizes go by other names")
    return kind(config).eval()


def predictions(model):
    inputs = {
        "input_ids": torch.randint(3, 90, (2, 16)),
        "pixel_values": torch.randn(2, 3, 64, 64),
        "input_values": torch.randn(2, 2000),
    }
    arguments = {model.main_input_name: inputs[model.main_input_name]}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        arguments["decoder_input_ids"] = inputs["input_ids"]
    outputs = model(**arguments)
    named = (value for key, value in outputs.items() if any(word in key for word in PREDICTIONS))
    return [value for value in named if isinstance(value, torch.Tensor)]


def _inputs(node):
    return [parent for parent, _ in node.next_functions if parent is not None]


def _weight(node):
    """The parameter that an operand is a view, a copy or a normalised form of, if there is one."""
    while not hasattr(node, "variable"):
        parents = _inputs(node)
        if len(parents) != 1 and "WeightNorm" not in node.name():
            return None
        if not parents or node.name().startswith(("Embedding", *PRODUCTS)):
            return None
        node = parents[0]
    return node.variable


def output_matrices(outputs):
    """The parameters of the last product with a weight, on each path to an output."""
    found, seen = set(), set()
    waiting = [output.grad_fn for output in outputs if output.grad_fn is not None]
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            is_product = node.name().startswith(PRODUCTS)
            weights = {_weight(parent) for parent in _inputs(node) if is_product} - {None}
            found |= weights
            waiting += [] if weights else _inputs(node)
    return found


def used_matrices(model, outputs):
    """The names of the dense layers' weights that these outputs depend on."""
    dense = {
        f"{name}.weight": module.weight
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d) or hasattr(module, "nf")
        if getattr(module, "groups", 1) == 1 and isinstance(module.weight, nn.Parameter)
        if module.weight.requires_grad and module.weight.numel() not in module.weight.shape
    }
    total = sum(output.sum() for output in outputs)
    grads = torch.autograd.grad(total, list(dense.values()), allow_unused=True)
    return {name for name, grad in zip(dense, grads, strict=True) if grad is not None}
