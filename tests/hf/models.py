"""Tiny models with random weights."""

import copy

import pytest
import torch

import fusestep

transformers = pytest.importorskip("transformers")

VOCABULARY = 101
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "llama": {},
    "mistral": {"final_logit_softcapping": 2.0, "logit_scale": 9.0},  # names that it ignores
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 2.0, "head_dim": 8},
    "gemma3_text": {"final_logit_softcapping": None, "head_dim": 8},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "phi": {},  # a head with a bias
    "gpt_neox": {},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16, "dropout": 0.0},
    "mixtral": {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "bart": {"dropout": 0.0, "decoder_layers": 1, "decoder_attention_heads": 2},
    "t5": {"dropout_rate": 0.0, "d_ff": 24, "num_decoder_layers": 1, "decoder_start_token_id": 0},
}
_TASKS = {"bert": "MaskedLM", "albert": "MaskedLM", "bart": "Seq2SeqLM", "t5": "Seq2SeqLM"}


def tiny(family="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **{**_SIZES, **FAMILIES.get(family, {}), **changes}
    )
    model = getattr(transformers, f"AutoModelFor{_TASKS.get(family, 'CausalLM')}").from_config(
        config
    )
    if family == "bart":
        model.final_logits_bias.normal_()
    for parameter in model.get_output_embeddings().parameters():
        parameter.data.normal_(0, 0.7)  # sharp logits, which a softcap bends
    return model.train()


def batch(rows=3, length=9):
    tokens = torch.randint(
        3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(1)
    )
    prompt = torch.arange(length) < (torch.arange(rows) % 5 + 1)[:, None]
    return {"input_ids": tokens, "labels": tokens.masked_fill(prompt, -100)}


def loss_and_grads(model, inputs):
    model.zero_grad()
    outputs = model(**inputs)
    outputs.loss.backward()
    grads = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return outputs.loss.detach(), grads


def patched(model, **options):
    return fusestep.hf.patch(copy.deepcopy(model), **options)


def assert_same(a, b, inputs):
    torch.testing.assert_close(
        loss_and_grads(a, inputs), loss_and_grads(b, inputs), atol=1e-5, rtol=1e-4
    )


def with_lora(model, *targets, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    options = {"r": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM", **options}
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=list(targets), **options))
