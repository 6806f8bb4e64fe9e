"""`fusestep estimate`, against models that are really built and run."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fusestep
from fusestep.bench.timing import Contender, peak_bytes
from fusestep.cli import main
from tests.hf.models import batch, tiny, transformers, with_lora


@pytest.fixture
def estimate(tmp_path, capsys):
    def run(config, *arguments):
        config.save_pretrained(tmp_path)
        capsys.readouterr()
        assert main(["estimate", str(tmp_path), "--json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def loss_bytes(model, tokens, ignored):
    """Of the model's own code from the last hidden state on."""
    hidden = torch.randn(1, tokens, model.config.hidden_size, dtype=model.dtype, requires_grad=True)
    outputs = transformers.modeling_outputs.BaseModelOutputWithPast(hidden)
    model.model.forward = lambda *args, **kwargs: outputs
    labels = torch.randint(100, (1, tokens))
    labels[:, : round(tokens * ignored)] = -100
    leaves = [hidden, *(p for p in model.lm_head.parameters() if p.requires_grad)]
    return peak_bytes(
        Contender(lambda: torch.autograd.grad(model(labels=labels).loss, leaves)), "cpu"
    )


@pytest.mark.parametrize(
    ("family", "tokens", "ignored", "lora"),
    [("llama", 40, 0, False), ("gemma2", 700, 0.5, False), ("llama", 1500, 0, True)],
)
def test_the_losss_memory_is_within_a_tenth(estimate, family, tokens, ignored, lora):
    model = tiny(family, vocab_size=20011, hidden_size=64).requires_grad_(not lora)
    adapters = ["--lora", 4] * lora
    found = estimate(
        model.config, "--tokens", tokens, "--ignored", ignored, "--device=cpu", *adapters
    )
    expected = {
        "stock": loss_bytes(model, tokens, ignored),
        "fusestep": loss_bytes(fusestep.hf.patch(model), tokens, ignored),
    }
    assert found["loss_bytes"] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("family", ["qwen3", "mixtral", "albert"])
def test_the_heads_share_is_that_of_the_counted_products(estimate, family):
    model = tiny(family, num_hidden_layers=3)
    if family == "mixtral":
        model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(batch()["input_ids"])
    head = 2 * 27 * model.get_output_embeddings().weight.numel()
    counts = counter.get_flop_counts()["Global"]
    share = head / (counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0))
    assert estimate(model.config, "--tokens", 27)["head_share"] == pytest.approx(share)


@pytest.mark.parametrize("lora", [False, True])
def test_the_optimizers_memory_is_that_of_real_ones(estimate, lora):
    model = tiny(vocab_size=1001, hidden_size=32).bfloat16()
    sizes = estimate(model.config, "--tokens", 9, "--dtype=bfloat16", *["--lora", 2] * lora)
    if lora:
        linear = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
        model = with_lora(model, *linear)
    learning = [p for p in model.parameters() if p.requires_grad]
    lean = {"state_dtype": "8bit"} if lora else {"weight_update": "split", "state_dtype": "8bit"}
    for name, optimizer in {
        "torch": torch.optim.AdamW(learning),
        "default": fusestep.AdamW(learning),
        ",".join(map("=".join, lean.items())): fusestep.AdamW(learning, **lean),
    }.items():
        for parameter in learning:
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        state = [tensor for each in optimizer.state.values() for tensor in each.values()]
        held = sum(tensor.nbytes for tensor in (*model.parameters(), *learning, *state))
        assert sizes["optimizer_bytes"][name] == pytest.approx(held, rel=1e-3)


def test_a_large_model_needs_no_weights_and_may_gain_little(estimate):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128256, dtype="bfloat16", **sizes, **heads)
    found = estimate(config, "--tokens", 4096, "--device=cuda")
    assert found["parameters"] == 70_553_706_496
    assert "little to gain in the loss" in found["advice"][0]


def test_it_measures_and_refuses_in_words(tmp_path, capsys):
    tiny().config.save_pretrained(tmp_path)
    assert (
        main(
            ["estimate", str(tmp_path / "config.json"), "--tokens=64", "--measure", "--device=cpu"]
        )
        == 0
    )
    assert "measured" in capsys.readouterr().out
    assert main(["estimate", str(tmp_path), "--tokens=64", "--ignored=50"]) == 2
    assert "expected a share" in capsys.readouterr().err
    transformers.ResNetConfig().save_pretrained(tmp_path)
    assert main(["estimate", str(tmp_path), "--tokens=64"]) == 2
    assert "has a vocabulary head" in capsys.readouterr().err
