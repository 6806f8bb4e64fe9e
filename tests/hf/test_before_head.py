"""`before_head` gives what the model's own logits are made of, or raises."""

import pytest
import torch

import fusestep
from tests.hf.models import batch, patched, tiny, with_lora

TOKENS = batch()["input_ids"]
UPSTREAM = torch.randn(TOKENS.shape, generator=torch.Generator().manual_seed(3))
MODELS = {
    "a scale": lambda: tiny("granite"),
    "a softcap": lambda: tiny("gemma2"),
    "a bias": lambda: tiny("phi"),
    "layers in the head": lambda: tiny("bert"),
    "LoRA on the head": lambda: with_lora(tiny("cohere"), "lm_head", "q_proj"),
    "a patch": lambda: patched(tiny(), strict=True),
}


def with_gradients(model, scores):
    learning = [p for p in model.parameters() if p.requires_grad]
    return scores, torch.autograd.grad(scores, learning, UPSTREAM, allow_unused=True)


def stock_scores(model):
    logits = model(input_ids=TOKENS).logits.float()
    return with_gradients(model, logits.log_softmax(-1).gather(-1, TOKENS[..., None])[..., 0])


def our_scores(model):
    parts = fusestep.hf.before_head(model, input_ids=TOKENS)
    assert parts.outputs.logits is None
    scores = fusestep.linear_log_probs(parts.hidden, parts.head, TOKENS)
    return with_gradients(model, scores.log_prob)


@pytest.mark.filterwarnings("error:fusestep")
@pytest.mark.parametrize("name", MODELS)
def test_scores_and_gradients_are_those_of_the_models_logits(name):
    model = MODELS[name]()
    found = our_scores(model)
    torch.testing.assert_close(
        found, stock_scores(fusestep.hf.unpatch(model)), atol=2e-5, rtol=1e-4
    )


def test_under_autocast_it_is_as_accurate_as_stock():
    def gradient(scores, autocast):
        with torch.autocast("cpu", enabled=autocast):
            return torch.cat([grad.flatten() for grad in scores(tiny("gemma2"))[1]])

    exact = gradient(stock_scores, False)
    error = (gradient(our_scores, True) - exact).norm()
    assert error <= 1.2 * (gradient(stock_scores, True) - exact).norm()


def test_the_other_outputs_are_kept():
    model = tiny("mixtral")
    outputs = fusestep.hf.before_head(model, TOKENS).outputs
    torch.testing.assert_close(outputs.aux_loss, model(TOKENS).aux_loss)


def test_a_patchs_options_are_not_dropped_in_silence():
    with pytest.warns(UserWarning, match=r"\['z_loss'\] of hf.patch have no effect"):
        fusestep.hf.before_head(patched(tiny(), z_loss=0.1), TOKENS)


def test_what_a_head_cannot_state_is_refused():
    with pytest.raises(RuntimeError, match="cannot stop this model before its head"):
        fusestep.hf.before_head(with_lora(tiny(), "lm_head", use_dora=True), input_ids=TOKENS)
    model = tiny()
    with pytest.raises(ValueError, match="labels is given"):
        fusestep.hf.before_head(model, **batch())
    with (
        model.register_forward_hook(lambda module, inputs, outputs: outputs),
        pytest.raises(RuntimeError, match="a hook on the LlamaForCausalLM"),
    ):
        fusestep.hf.before_head(model, TOKENS)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 2)
    with pytest.raises(RuntimeError, match="hook"):
        fusestep.hf.before_head(model, TOKENS)
    with pytest.raises(TypeError, match="has a vocabulary head"):
        fusestep.hf.before_head(model.model, TOKENS)
