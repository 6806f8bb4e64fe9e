"""Builds a tiny model of each architecture in transformers, and compares it patched with stock.

python -m tests.hf.architectures            # all of them
python -m tests.hf.architectures t5 bert    # those of these model types
"""

import argparse
import collections
import re
import sys
import warnings
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

import fusestep

KINDS = {
    "Causal": [auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES],
    "Image and text": [auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES],
    "Sequence to sequence, and speech": [
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    ],
    "Masked": [auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES],
}
VOCABULARY, TOKENS, MOST_PARAMETERS = 301, 8, 120_000_000

# The most that a setting may be, by the pattern of its name.
SHALLOW = {
    r"(num_|n_)?((en|de)coder_|hidden_|text_|speech_encoder_|t2u_..coder_)*layers?": 2,
    r"depth|num_blocks": 2,
    r".*vocab_size(_per_layer_input)?|n_words": VOCABULARY,
    r".*(intermediate|ffn|feed_forward|mlp|ffn_hidden)_(size|dim)(_mlp)?|d_ff|d_inner|dff": 48,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"num_self_attends_per_block|n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
WIDTH = r"(out_|text_)?hidden_size|d_model|d_latents|n_embd|emb(ed)?_dim|dim"
WIDTH += r"|(.*put_)?embedding_(size|dim)"
HEADS = r"(n|num)_(attention_|key_value_|kv_)?heads?|(num_)?(en|de)coder_attention_heads"
# Settings depend on each other in many ways, so these are tried in turn.
SIZES = [
    SHALLOW | {WIDTH: 32, HEADS: 2, "head_dim|d_kv|d_head|rotary_dim": 16},
    SHALLOW | {WIDTH: 256, HEADS: 2, "mamba_n_heads": 8, ".*lora_rank": 32},
    SHALLOW | {WIDTH: 64, HEADS: 2, "mamba_n_heads": 2, "n_groups": 1},
    SHALLOW,
]
# For settings whose default is None.
BLANKS = {"pad_token_id": 0, "decoder_start_token_id": 0, "vocabulary_map": {"<image>": 7}}
BLANKS |= {"num_key_value_heads": 2, "head_dim": 16, "default_language": "en_XX"}
BLANKS |= {"vocab_size": VOCABULARY, "image_token_index": 7, "image_token_id": 7}
SETTINGS = {
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local", "local"],
        "hidden_dropout_prob": 0.0,  # it seeds its dropout afresh at each call
        "local_attention_probs_dropout_prob": 0.0,
    },
    "perceiver": {"max_position_embeddings": TOKENS, "num_latents": 4},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
}
# These have no default configuration.
PAIRS = {
    "encoder-decoder": ("bert", "bert"),
    "speech-encoder-decoder": ("wav2vec2", "bert"),
    "vision-encoder-decoder": ("vit", "gpt2"),
}


def shrink(config, limits):
    before = dict(vars(config))
    depths = [v for k, v in before.items() if k.endswith(("layers", "layer")) and type(v) is int]
    for name, value in before.items():
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value, limits)
        elif type(value) is int and re.search(r"token_(id|index)$", name) and value >= VOCABULARY:
            vars(config)[name] = VOCABULARY - 1 - value % 97
        elif type(value) is int:
            limit = [most for pattern, most in limits.items() if re.fullmatch(pattern, name)]
            vars(config)[name] = min([value, *limit])
        elif isinstance(value, (list, tuple)) and len(value) in depths and "layer" in name:
            vars(config)[name] = [value[0], value[-1]]  # the last is often of another kind
        elif value is None and name in BLANKS:
            vars(config)[name] = BLANKS[name]
    for name in ("pad_token_id", "decoder_start_token_id"):
        vars(config).setdefault(name, 0)
    return config


def configuration(model_type, kind, limits):
    if model_type not in PAIRS:
        return shrink(kind.config_class(**SETTINGS.get(model_type, {})), limits)
    parts = map(transformers.AutoConfig.for_model, PAIRS[model_type])
    return shrink(kind.config_class.from_encoder_decoder_configs(*parts), limits)


def inputs_for(model):
    """Text alone, wherever that will do."""
    tokens = torch.randint(3, 30, (2, TOKENS), generator=torch.Generator().manual_seed(1))
    labels = tokens.roll(1, 0).masked_fill(torch.arange(TOKENS) < torch.tensor([[1], [4]]), -100)
    config = model.config
    text = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}
    yield text | {"use_cache": False}
    yield text
    yield text | {"decoder_input_ids": tokens}
    images = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    if type(side := getattr(images, "image_size", None)) is int:
        picture = {"pixel_values": torch.randn(2, 3, side, side), "labels": labels}
        yield from (text | picture, picture, text | picture | {"qformer_input_ids": tokens})
    yield text | {"mm_token_type_ids": torch.zeros_like(tokens)}
    yield text | {"bbox": torch.zeros(2, TOKENS, 4)}
    yield {"inputs": tokens, "labels": labels}
    yield {"flattened_patches": torch.ones(2, 5, 770), "labels": labels}
    yield {"input_values": torch.randn(2, 4000), "labels": labels}
    for bins in (80, 128, 160):
        yield {"input_features": torch.randn(2, 64, bins), "labels": labels}
    if frames := getattr(config, "max_source_positions", None):
        yield {"input_features": torch.randn(2, 80, 2 * frames), "labels": labels}


def loss_and_grads(model, inputs):
    transformers.set_seed(2)  # for dropout, and the masking of speech
    model.zero_grad()
    outputs = model(**inputs)
    outputs.loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return outputs.logits, outputs.loss.detach(), grads


def sharpen(model):
    """Biases start at 0, and logits near it: either would hide a dropped term."""
    for name, tensor in model.state_dict().items():
        if VOCABULARY in tensor.shape and tensor.is_floating_point():
            is_bias = "bias" in name
            tensor.normal_(0, 1 if is_bias else 2 / (tensor.numel() / VOCABULARY) ** 0.5)


def build(model_type, class_name):
    """A model, inputs that it can train on, and what it gives for them."""
    problem = None
    for limits in SIZES:
        try:
            kind = getattr(transformers, class_name)
            config = configuration(model_type, kind, limits)
            if class_name in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
                vars(config)["is_decoder"] = True
            with torch.device("meta"):
                if (size := kind(config).num_parameters()) > MOST_PARAMETERS:
                    raise ValueError(f"it still has {size} parameters")
            torch.manual_seed(0)
            model = kind(config).float().train()
            sharpen(model)
        except Exception as error:
            problem = problem or error
            continue
        for inputs in inputs_for(model):
            try:
                model(**inputs)  # some rebuild their layers in the first call
                stock = loss_and_grads(model, inputs)
                if all(t.isfinite().all() for t in (stock[1], *stock[2].values())):
                    return model, inputs, stock
            except Exception as error:
                problem = problem or error
    raise LookupError(f"{type(problem).__name__}: {problem}")


class Result(NamedTuple):
    outcome: str  # fused, unfused, unbuilt or WRONG
    detail: str = ""


def _check_option(model, inputs, plain_loss):
    """It must apply, or `patch` must refuse it."""
    try:
        fusestep.hf.patch(model, z_loss=0.01)
    except ValueError:
        return
    for training in (True, False):
        transformers.set_seed(2)
        loss = model.train(training)(**inputs).loss
        if not training:
            plain_loss = fusestep.hf.unpatch(model)(**inputs).loss
        assert loss > plain_loss + 0.01, "z_loss has no effect"


def _check_before_head(model, inputs, is_fused):
    """It must give the model's own logits, or refuse."""
    inputs = {name: value for name, value in inputs.items() if name != "labels"}
    if model.config.is_encoder_decoder:
        inputs.setdefault("decoder_input_ids", torch.arange(3, 8).expand(2, -1))
    with torch.no_grad():
        try:
            transformers.set_seed(2)
            expected = model(**inputs).logits.log_softmax(-1)
        except Exception:
            return "it needs labels"
        try:
            transformers.set_seed(2)
            hidden, head, *_ = fusestep.hf.before_head(model, **inputs)
        except RuntimeError as error:
            if "cannot stop this model" not in str(error):
                raise
            return str(error) if is_fused else ""
        found = fusestep.linear_log_probs(hidden, head, expected.argmax(-1)).log_prob
    torch.testing.assert_close(found, expected.amax(-1), atol=1e-4, rtol=1e-4)
    return ""


def compare(model_type, class_name):
    try:
        model, inputs, (_, expected_loss, expected_grads) = build(model_type, class_name)
    except LookupError as error:
        return Result("unbuilt", str(error))
    try:
        foreseen = fusestep.hf.status(fusestep.hf.patch(model))
    except TypeError as error:
        return Result("unfused", str(error))
    logits, loss, grads = loss_and_grads(model, inputs)
    torch.testing.assert_close(loss, expected_loss, atol=0, rtol=1e-5)
    assert grads.keys() == expected_grads.keys(), "other parameters have gradients"
    largest = max(grad.norm() for grad in expected_grads.values())
    for name, expected in expected_grads.items():  # some are 0 but for rounding
        error = (grads[name] - expected).norm()
        assert error <= 2e-4 * expected.norm() + 1e-6 * largest, f"{name} is off by {error:.2g}"
    status = fusestep.hf.status(model)
    assert status.fused == (logits is None), f"{status} is not true"
    assert foreseen.fused in (None, status.fused), f"{foreseen} turned into {status}"
    refusal = _check_before_head(model, inputs, status.fused)
    _check_option(model, inputs, loss)
    if not status:
        return Result("unfused", status.reason)
    return Result("fused", foreseen.reason or refusal)


def architectures(kind):
    pairs = (pair for mapping in KINDS[kind] for pair in mapping.items())
    return {name: model_type for model_type, name in reversed(list(pairs))}  # the first of aliases


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*")
    wanted = parser.parse_args().model_types
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    results, counts = {}, {kind: collections.Counter() for kind in KINDS}
    for kind in KINDS:
        for name, model_type in sorted(architectures(kind).items()):
            if wanted and model_type not in wanted:
                continue
            if name not in results:
                try:
                    results[name] = compare(model_type, name)
                except Exception as error:
                    results[name] = Result("WRONG", f"{type(error).__name__}: {error}")
                outcome, detail = results[name]
                print(
                    f"{outcome:8}{name} ({model_type})  {' '.join(detail.split())[:200]}",
                    flush=True,
                )
            counts[kind][results[name].outcome] += 1
    for kind, count in counts.items():
        built = count.total() - count["unbuilt"]
        print(f"{kind}: {count['fused']} of {built} fused, and {count['unbuilt']} not built")
    return any(result.outcome == "WRONG" for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
