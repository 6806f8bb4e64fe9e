"""What an estimate needs to know of a model, which is built without weights."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..hf.heads import decoder_config, sites
from ..hf.patch_state import language_model
from ..hf.probe import probe

_FAMILIES = (
    transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    transformers.MODEL_FOR_MASKED_LM_MAPPING,
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
)


class Anatomy(NamedTuple):
    architecture: str
    dtype: torch.dtype  # that of its checkpoint
    classes: int
    width: int
    has_bias: bool
    has_softcap: bool
    obstacle: str | None  # why its head does not fuse
    shapes: list[torch.Size]  # of its parameters
    linear_layers: list[torch.Size]  # but for the head
    body_weights: float  # that each token is multiplied by before the head


def _configuration(name: str) -> Any:
    if name.endswith(".json") and not Path(name).exists():
        raise ValueError(f"there is no file {name}")
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def _with_a_head(config: Any) -> Any:
    """The checkpoint's own class if that has a vocabulary head, or else another of its family."""
    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    others = [mapping[type(config)] for mapping in _FAMILIES if type(config) in mapping]
    for kind in filter(None, [*named, *others]):
        with torch.device("meta"):
            model = language_model(kind(config))
        if model is not None:
            return model
    raise ValueError(f"no {config.model_type} model takes labels and has a vocabulary head")


def _setting(config: Any, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _body_weights(model: Any, head: nn.Module) -> float:
    """Of the text's layers. A token meets only some of the experts, and no whole embedding."""
    config = decoder_config(model)
    experts = _setting(config, "num_local_experts", "n_routed_experts", "num_experts") or 1
    chosen = _setting(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    if chosen is None:  # The older routers have no setting.
        chosen = 2 if hasattr(config, "second_expert_policy") else 1
    has_one_stack = config is model.config or model.config.is_encoder_decoder
    body = model if has_one_stack else model.get_decoder()
    total = 0.0
    for name, module in body.named_modules():
        if module is head or isinstance(module, nn.Embedding):
            continue
        for weight in module.parameters(recurse=False):
            uses = float(weight.ndim > 1)
            is_stack = weight.ndim == 3 and len(weight) == experts > 1
            if is_stack or (experts > 1 and "experts" in name.split(".")):
                uses *= chosen / experts
            if "layer_groups" in name:  # ALBERT's layers share them.
                uses *= config.num_hidden_layers / config.num_hidden_groups
            total += uses * weight.numel()
    return total


def anatomy_of(name: str) -> Anatomy:
    """`name` is a model's on the Hub, a folder, or a config.json."""
    config = _configuration(name)
    model = _with_a_head(config)
    findings = probe(model, {})
    head = (findings.site if findings.doubt is None else sites(model)[0]).modules(model)[-1]
    layers = [module for module in head.modules() if isinstance(module, nn.Linear)]
    if not layers:
        raise ValueError(f"the head of {type(model).__name__} is no linear layer")
    head = layers[-1]
    return Anatomy(
        architecture=type(model).__name__,
        dtype=config.dtype or decoder_config(model).dtype or torch.float32,
        classes=head.out_features,
        width=head.in_features,
        has_bias=head.bias is not None,
        has_softcap=findings.has_softcap,
        obstacle=findings.obstacle,
        shapes=[parameter.shape for parameter in model.parameters()],
        linear_layers=[
            module.weight.shape
            for module in model.modules()
            if isinstance(module, nn.Linear | Conv1D) and module is not head
        ],
        body_weights=_body_weights(model, head),
    )
