"""A sample of what `python -m tests.hf.architectures` checks: one for each way to a loss."""

import pytest

import fusestep
from tests.hf.architectures import compare, transformers

FUSED = {
    "BertForMaskedLM": "bert",  # torch's loss, and a head inside other modules
    "DistilBertForMaskedLM": "distilbert",  # the loss is a submodule
    "EsmForMaskedLM": "esm",  # a bias beside the head
    "MobileBertForMaskedLM": "mobilebert",  # never calls its head, and adds in place
    "ModernBertForMaskedLM": "modernbert",  # the masked loss_function
    "XLMWithLMHeadModel": "xlm",  # the loss is inside the head's parent
    "ProphetNetForConditionalGeneration": "prophetnet",  # log_softmax, over several streams
    "FSMTForConditionalGeneration": "fsmt",  # the head is inside the decoder
    "WhisperForConditionalGeneration": "whisper",
    "EncoderDecoderModel": "encoder-decoder",  # logits pass through another model's output
    "GitForCausalLM": "git",  # slices the logits for its loss_function
    "Inkling2ForCausalLM": "inkling2_text",  # a module applies the softcap
    "LlavaForConditionalGeneration": "llava",
    "BlipForConditionalGeneration": "blip",  # names no head, and the loss is its decoder's
}


@pytest.mark.parametrize("name", FUSED)
def test_fused(name):
    if not hasattr(transformers, name):
        pytest.skip("it is newer than this transformers")
    assert compare(FUSED[name], name).outcome == "fused"


def test_one_that_writes_into_its_logits_says_so():
    result = compare("chameleon", "ChameleonForConditionalGeneration")
    assert result.outcome == "unfused" and "`setitem`" in result.detail


def test_a_list_of_heads_takes_no_options():
    config = transformers.MusicgenDecoderConfig(num_hidden_layers=1, hidden_size=32, ffn_dim=32)
    with pytest.raises(ValueError, match="a list of heads"):
        fusestep.hf.patch(transformers.MusicgenForCausalLM(config), z_loss=0.1)
